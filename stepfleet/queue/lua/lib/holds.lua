-- Needs: spend, holds, hold_expiries.
-- Money is in billionths of a dollar. For each cap, `spend` has 'held|CAP' and 'spent|PERIOD|CAP'.
local function bump(field, amount)
  if redis.call('HINCRBY', spend, field, string.format('%d', amount)) == 0 then redis.call('HDEL', spend, field) end
end

-- Ends a run's hold, if it is this call's or `call` is nil. With no `cost`, all that was held counts as spent.
local function settle(run_id, call, cost)
  local stored = redis.call('HGET', holds, run_id)
  local hold = stored and cjson.decode(stored)
  if not hold or (call and hold.call ~= call) then return end
  for cap, period in pairs(hold.periods) do
    bump('held|' .. cap, 0 - hold.amount)
    bump('spent|' .. period .. '|' .. cap, cost or tonumber(hold.amount))
  end
  redis.call('HDEL', holds, run_id)
  redis.call('ZREM', hold_expiries, run_id)
end
