#!lua flags=allow-oom
-- Fixes the namespace's partition count if this is its first use.
-- Returns: the count, and the time.
local layout = unpack(KEYS)
local wanted = ARGV[1]
-- include now

if not redis.call('HGET', layout, 'partitions') then redis.call('HSET', layout, 'partitions', wanted) end
return { tonumber(redis.call('HGET', layout, 'partitions')), now }
