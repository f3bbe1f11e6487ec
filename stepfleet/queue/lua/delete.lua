#!lua flags=allow-oom
-- Removes a run and every mention of it in its lane. A worker that holds it loses its lease.
local run, log, stream, backlog, arrivals, timers, scheduled, expiries, approvals, handoffs, active, ended, kept =
  unpack(KEYS)
local run_id, run_channel, channel = unpack(ARGV)
-- include steps
-- include unplace

local step, entry = unpack(redis.call('HMGET', run, 'step', 'entry'))
if step then unplace(step, false) end
if entry then remove(entry) end
redis.call('DEL', run, log)
redis.pcall('PUBLISH', run_channel, 'deleted')
return 'deleted'
