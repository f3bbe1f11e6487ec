#!lua flags=allow-oom
-- Turns a call's hold into spend, once. An empty `cost` is for a lost call, which is charged all that was held.
-- An empty `call` is for a successor, which does not know the name of the attempt that it took over from.
local spend, holds, hold_expiries = unpack(KEYS)
local run_id, call, cost = unpack(ARGV)
-- include holds

settle(run_id, call ~= '' and call or nil, tonumber(cost))
return 'settled'
