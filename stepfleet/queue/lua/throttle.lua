#!lua flags=allow-oom
-- A model's shared allowance of requests and tokens, which refills evenly and holds one minute's worth.
-- With `requests` at 1, a run takes one request and `tokens`. If there is too little it takes them on debt, and its
-- call goes once the debt up to its own take is repaid: so calls go in order, and small ones cannot starve a large one.
-- Otherwise this corrects the take by those amounts. `place` has the run's take until then, so that a run that looks
-- again keeps its turn, and a repeat of either is applied once.
-- Returns: 0, or the milliseconds until the run's turn.
local limits, buckets = unpack(KEYS)
local place, model, call = KEYS[3], ARGV[1], ARGV[2]
local wanted = { requests = tonumber(ARGV[3]), tokens = tonumber(ARGV[4]) }
-- include now
local HOUR = 3600000

local is_take = wanted.requests == 1
local own = cjson.decode(redis.call('GET', place) or '{}')
if is_take and own.call == call then return 0 end
if not is_take and (own.call ~= call or redis.call('DEL', place) == 0) then return 0 end
if own.call or own.model ~= model then own = { model = model } end -- Any take before this one was a lost call's.

local limit = cjson.decode(redis.call('HGET', limits, model) or '{}')
local bucket = cjson.decode(redis.call('HGET', buckets, model) or '{}')
if not next(limit) then return 0 end

local wait, after = 0, { at = now }
for kind, per_minute in pairs(limit) do
  local total = 'all_' .. kind -- All that was ever taken. A run's own is as it stood after its take.
  local level = math.min(per_minute, (bucket[kind] or per_minute) + (now - (bucket.at or now)) * per_minute / 60000)
  after[kind], after[total] = level - wanted[kind] + (own[kind] or 0), bucket[total] or 0
  if is_take then
    if not own[kind] then
      after[total] = after[total] + wanted[kind]
      own[total] = after[total]
    end
    own[kind] = wanted[kind]
    local taken_later = math.max(0, after[total] - own[total])
    local excess = math.max(0, wanted[kind] - per_minute) -- So that a call larger than a minute's worth can go.
    wait = math.max(wait, -(after[kind] + taken_later + excess) * 60000 / per_minute)
  end
end
redis.call('HSET', buckets, model, cjson.encode(after))
if is_take then
  own.call = wait <= 0 and call or nil
  redis.call('SET', place, cjson.encode(own), 'PX', HOUR)
end
return math.ceil(wait)
