-- Needs: stream, and channel (where idle workers listen).
local GROUP = 'workers'

local function enqueue(run_id, step)
  redis.call('XADD', stream, '*', 'run', run_id, 'step', step)
  redis.pcall('PUBLISH', channel, 'step')
end

local function remove(entry)
  redis.call('XACK', stream, GROUP, entry)
  redis.call('XDEL', stream, entry)
end

-- An entry never changes hands. It is replaced, so whoever held it finds it gone.
local function requeue(entry)
  local found = redis.call('XRANGE', stream, entry, entry)[1]
  remove(entry)
  if found then enqueue(found[2][2], found[2][4]) end
end
