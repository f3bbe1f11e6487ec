#!lua flags=allow-oom
-- Makes a consumer group, from the stream's start. Does nothing if it exists, or if the stream has gone meanwhile.
local finished = unpack(KEYS)

local reply = redis.pcall('XGROUP', 'CREATE', finished, ARGV[1], 0)
if reply.err and not string.find(reply.err, 'BUSYGROUP') and redis.call('EXISTS', finished) == 1 then return reply end
return 'joined'
