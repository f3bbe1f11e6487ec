#!lua flags=allow-oom
-- Adds to the stream of finished runs one that ended before the stream existed, unless it is there.
local run, log, finished = unpack(KEYS)
local run_id = ARGV[1]

local state, entry = unpack(redis.call('HMGET', run, 'state', 'announced'))
if state ~= 'done' or (entry and #redis.call('XRANGE', finished, entry, entry) > 0) then return 0 end
entry = redis.call('XADD', finished, 'NOMKSTREAM', '*', 'run', run_id)
if entry then redis.call('HSET', run, 'announced', entry) end
return 1
