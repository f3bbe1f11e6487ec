#!lua flags=allow-oom
-- A model's shared allowance of requests and tokens, which refills evenly and holds one minute's worth.
-- With `requests` at 1, takes one request and `tokens` if both are there. Otherwise it corrects an earlier take by
-- those amounts, whatever is there. `throttled` has each `call` from its take to its correction, so that a
-- repeat of either is applied once.
-- Returns: 0, or the milliseconds until there is enough.
local limits, buckets, throttled = unpack(KEYS)
local model, call = ARGV[1], ARGV[2]
local wanted = { requests = tonumber(ARGV[3]), tokens = tonumber(ARGV[4]) }
-- include now
local HOUR = 3600000

local is_take = wanted.requests == 1
if is_take and redis.call('ZSCORE', throttled, call) then return 0 end
if not is_take and redis.call('ZREM', throttled, call) == 0 then return 0 end

local limit = cjson.decode(redis.call('HGET', limits, model) or '{}')
local bucket = cjson.decode(redis.call('HGET', buckets, model) or '{}')
if not next(limit) then return 0 end

local wait, after = 0, { at = now }
for kind, per_minute in pairs(limit) do
  local level = math.min(per_minute, (bucket[kind] or per_minute) + (now - (bucket.at or now)) * per_minute / 60000)
  -- A call larger than a minute's worth goes when the allowance is full, and leaves it in debt.
  wait = math.max(wait, (math.min(wanted[kind], per_minute) - level) * 60000 / per_minute)
  after[kind] = level - wanted[kind]
end
if is_take then
  if wait > 0 then return math.ceil(wait) end
  redis.call('ZREMRANGEBYSCORE', throttled, '-inf', now - HOUR) -- Their workers died.
  redis.call('ZADD', throttled, now, call)
  redis.call('PEXPIRE', throttled, HOUR)
end
redis.call('HSET', buckets, model, cjson.encode(after))
return 0
