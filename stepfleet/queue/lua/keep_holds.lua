#!lua flags=allow-oom
-- Puts off the expiry of these runs' holds, where they still have them. A full server would refuse a plain ZADD.
local hold_expiries = unpack(KEYS)
-- include now

for index = 2, #ARGV do
  redis.call('ZADD', hold_expiries, 'XX', now + ARGV[1], ARGV[index])
end
