#!lua flags=allow-oom
-- Flags a run whose step is under way or awaits takeover. Its worker learns at its next write or heartbeat.
-- Returns: 1 if it was flagged, or 0 if no step is under way any more.
local run, log = unpack(KEYS)

local lease, interrupted = unpack(redis.call('HMGET', run, 'lease', 'interrupted'))
if not lease and not interrupted then return 0 end
redis.call('HSET', run, 'cancel', 1)
return 1
