#!lua flags=allow-oom
-- Gives a consumer one finished run: one that it holds already, else one whose holder is silent, else a new one.
-- Returns: 'taken' with the entry and the run's id; 'none'; 'no_group'; or 'no_stream', when no group at all exists.
-- The stream has then been made, and is to be filled with the runs that ended before it (announce.lua).
local finished = unpack(KEYS)
local group, consumer, lease = unpack(ARGV)

if redis.pcall('XPENDING', finished, group, '-', '+', 1).err then
  if redis.call('EXISTS', finished) == 0 then redis.call('XADD', finished, 'MAXLEN', 0, '*', 'run', '') end
  return { #redis.call('XINFO', 'GROUPS', finished) == 0 and 'no_stream' or 'no_group' }
end

local function claim(...)
  while true do
    local pending = redis.call('XPENDING', finished, group, ...)[1]
    if not pending then return end
    local entry = redis.call('XCLAIM', finished, group, consumer, 0, pending[1])[1]
    if entry then return entry end
    redis.call('XACK', finished, group, pending[1]) -- The entry was deleted.
  end
end

local entry = claim('-', '+', 1, consumer) or claim('IDLE', lease, '-', '+', 1)
if not entry then
  local reply = redis.call('XREADGROUP', 'GROUP', group, consumer, 'COUNT', 1, 'STREAMS', finished, '>')
  entry = reply and reply[1][2][1]
end
if entry then return { 'taken', entry[1], entry[2][2] } end

for _, each in ipairs(redis.call('XINFO', 'CONSUMERS', finished, group)) do
  if each[4] == 0 and each[6] > tonumber(lease) then redis.call('XGROUP', 'DELCONSUMER', finished, group, each[2]) end
end
return { 'none' }
