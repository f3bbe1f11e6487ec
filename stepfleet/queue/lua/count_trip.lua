#!lua flags=allow-oom
-- Notes a trip for an agent's breaker. `trip` names it, so that one sent twice counts once, and gets the same answer.
-- Returns: the time if `needed` trips fell within the last `within` milliseconds, which starts the count again; or 0.
local trips = unpack(KEYS)
local agent, trip, needed, within = unpack(ARGV)
-- include now

local record = cjson.decode(redis.call('HGET', trips, agent) or '{}')
if record.opened_by == trip then return record.opened_at end
local recent, count = { [trip] = now }, 1
for name, at in pairs(record.recent or {}) do
  if name ~= trip and now - at <= tonumber(within) then recent[name], count = at, count + 1 end
end
local opens = count >= tonumber(needed)
if opens then record = { opened_by = trip, opened_at = now } else record.recent = recent end
redis.call('HSET', trips, agent, cjson.encode(record))
return opens and now or 0
