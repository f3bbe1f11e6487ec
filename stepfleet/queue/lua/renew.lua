#!lua flags=allow-oom
-- The heartbeat. Then, in KEYS, one run each; and in ARGV, its token and the entry that was delivered. That entry is
-- renewed until it is claimed. After that, the run's own record says which entry the lease is on.
-- Returns: for each run, 'held', 'cancelled' (held, and a cancel was asked for), or 'lost'.
local stream = unpack(KEYS, 1, 1)
local consumer = ARGV[1]

local verdicts = {}
for i = 2, (#ARGV + 1) / 2 do
  local token, delivered = ARGV[i * 2 - 2], ARGV[i * 2 - 1]
  local lease, leased, cancel = unpack(redis.pcall('HMGET', KEYS[i], 'lease', 'entry', 'cancel')) -- One bad key loses no other.
  local renewed = redis.pcall('XCLAIM', stream, 'workers', consumer, 0, lease == token and leased or delivered, 'JUSTID')
  verdicts[i - 1] = renewed[1] and (cancel and 'cancelled' or 'held') or 'lost'
end
return verdicts
