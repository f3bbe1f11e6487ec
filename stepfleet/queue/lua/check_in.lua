#!lua flags=allow-oom
-- A worker says that it is alive until `alive_for` milliseconds from now, and forgets those that are not.
-- Returns: the partition count, the models' breakers, the models with a rate limit, and the inbox's length.
local layout, workers, breakers, limits, inbox = unpack(KEYS)
local name, info, alive_for, partitions, prune = unpack(ARGV)
-- include now

redis.call('HSETNX', layout, 'partitions', partitions) -- Redis may have come back empty.
redis.call('HSET', workers, name, string.format('%d:%s', now + alive_for, info))
if prune == '1' then
  local all = redis.call('HGETALL', workers)
  for i = 1, #all, 2 do
    if tonumber(string.match(all[i + 1], '^%d+')) < now then redis.call('HDEL', workers, all[i]) end
  end
end
return {
  tonumber(redis.call('HGET', layout, 'partitions')),
  redis.call('HGETALL', breakers),
  redis.call('HKEYS', limits),
  redis.call('XLEN', inbox),
}
