#!lua flags=allow-oom
-- A model's breaker, shared by the fleet. `event` is one of:
--   probe    ask to be the one call that may go while it is open
--   success  clears the count of failures; only a probe's success closes an open breaker
--   failure  opens it after several in a row, or at once for a Retry-After or an account fault
--   unused   the probe says nothing of the provider (it was never sent, or was cancelled), so another may go
-- `call` names the attempt, so that a report sent twice counts once.
-- Returns: the breaker as JSON, or '' when it is closed with no failures.
local breakers = unpack(KEYS)
local model, event, call, channel, cause, detail, retry_after = unpack(ARGV)
-- include now
local FAILURES_TO_OPEN, FAILURES_FADE = 5, 60000
local PROBE_TIME, LONGEST_COOL_OFF, LONGEST_HOLD = 15000, 30000, 300000

local stored = redis.call('HGET', breakers, model)
local breaker = stored and cjson.decode(stored) or { failures = 0, openings = 0, failed_at = now }
local is_open = breaker.opened_at ~= nil
local awaits_probe = is_open and now >= breaker.closed_until and now >= (breaker.probe_until or 0)
-- A probe that is slow to answer is joined by another, as its worker may be dead. Its own answer still counts:
-- otherwise a model that takes longer than PROBE_TIME could never close its breaker.
local is_probe = breaker.probes and breaker.probes[call]

if event == 'probe' then
  if not awaits_probe then return stored or '' end
  breaker.probes = breaker.probes or {}
  breaker.probes[call], breaker.probe, breaker.probe_until = true, call, now + PROBE_TIME
elseif event == 'unused' then
  if breaker.probe ~= call then return stored or '' end
  breaker.probes[call], breaker.probe, breaker.probe_until = nil, nil, nil
elseif event == 'success' then
  if is_open and not is_probe then return stored end
  redis.call('HDEL', breakers, model)
  if is_open then redis.pcall('PUBLISH', channel, 'breaker') end
  return ''
elseif breaker.reported ~= call then
  retry_after = tonumber(retry_after)
  breaker.failures = (now - breaker.failed_at > FAILURES_FADE and 0 or breaker.failures) + 1
  breaker.failed_at, breaker.reported = now, call
  local opens = not is_open and (breaker.failures >= FAILURES_TO_OPEN or retry_after > 0 or cause == 'account')
  -- A failed token count stands in for the probe that it kept from being sent.
  if opens or is_probe or awaits_probe then
    -- A wait of hours or days is a quota, which a person may raise at any time: probe it now and then.
    local is_quota = retry_after > LONGEST_HOLD
    local cool_off = math.min(1000 * 2 ^ math.min(breaker.openings, 10), is_quota and LONGEST_HOLD or LONGEST_COOL_OFF)
    breaker.closed_until = now + ((is_quota or retry_after == 0) and cool_off or retry_after)
    breaker.opened_at, breaker.openings = breaker.opened_at or now, breaker.openings + 1
    breaker.cause, breaker.detail = cause, detail
    breaker.probes, breaker.probe, breaker.probe_until = nil, nil, nil
    redis.pcall('PUBLISH', channel, 'breaker')
  elseif is_open and retry_after <= LONGEST_HOLD then
    breaker.closed_until = math.max(breaker.closed_until, now + retry_after)
  end
end
stored = cjson.encode(breaker)
redis.call('HSET', breakers, model, stored)
return stored
