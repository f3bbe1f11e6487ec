#!lua flags=allow-oom
-- Notes a trip for an agent's breaker. `trip` names it, so that one sent twice counts once.
-- Returns: the time if `needed` trips fell within the last `within` milliseconds, which starts the count again; or 0.
local trips = unpack(KEYS)
local agent, trip, needed, within = unpack(ARGV)
-- include now

local recent, count = {}, 0
for name, at in pairs(cjson.decode(redis.call('HGET', trips, agent) or '{}')) do
  if name ~= trip and now - at <= tonumber(within) then recent[name], count = at, count + 1 end
end
recent[trip] = now
if count + 1 >= tonumber(needed) then
  redis.call('HDEL', trips, agent)
  return now
end
redis.call('HSET', trips, agent, cjson.encode(recent))
return 0
