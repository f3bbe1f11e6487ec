#!lua flags=allow-oom
-- Fixes the namespace's partition count if this is its first use, unless `read_only` is 1.
-- Returns: the count, and the time.
local layout = unpack(KEYS)
local wanted, read_only = unpack(ARGV)
-- include now

local fixed = redis.call('HGET', layout, 'partitions')
if not fixed and read_only ~= '1' then redis.call('HSETNX', layout, 'partitions', wanted) end
return { tonumber(fixed or wanted), now }
