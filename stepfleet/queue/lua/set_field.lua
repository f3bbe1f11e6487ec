#!lua flags=allow-oom
-- Sets one of a partition's settings, or removes it when `value` is empty. A script, so that a full server takes it.
local settings = unpack(KEYS)
local name, value = unpack(ARGV)

if value == '' then return redis.call('HDEL', settings, name) end
return redis.call('HSET', settings, name, value)
