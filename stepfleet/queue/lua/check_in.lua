#!lua flags=allow-oom
-- A worker says that it is alive until `alive_for` milliseconds from now. With `prune`, it forgets those that are not,
-- and any breaker that no run has come to probe, which would otherwise stay open, and page, for ever.
-- Returns: the partition count, the models' breakers, their rate limits and allowances, and the inbox's length.
local layout, workers, breakers, limits, buckets, inbox = unpack(KEYS)
local name, info, alive_for, partitions, prune = unpack(ARGV)
-- include now
local BREAKER_FADES = 180000

redis.call('HSETNX', layout, 'partitions', partitions) -- Redis may have come back empty.
redis.call('HSET', workers, name, string.format('%d:%s', now + alive_for, info))
if prune == '1' then
  local all = redis.call('HGETALL', workers)
  for i = 1, #all, 2 do
    if tonumber(string.match(all[i + 1], '^%d+')) < now then redis.call('HDEL', workers, all[i]) end
  end
  all = redis.call('HGETALL', breakers)
  for i = 1, #all, 2 do
    local breaker = cjson.decode(all[i + 1])
    local last_used = math.max(breaker.failed_at, breaker.closed_until or 0, breaker.probe_until or 0)
    if now - last_used > BREAKER_FADES then redis.call('HDEL', breakers, all[i]) end
  end
end
return {
  tonumber(redis.call('HGET', layout, 'partitions')),
  redis.call('HGETALL', breakers),
  redis.call('HGETALL', limits),
  redis.call('HGETALL', buckets),
  tonumber(redis.pcall('XLEN', inbox)) or 0, -- Other programs write this key, and one may have made it a list.
}
