#!lua flags=allow-oom
-- Moves a malformed inbox entry, whole, to the stream of rejected ones, with the reason.
local inbox, inbox_rejected = unpack(KEYS)
local entry, reason = unpack(ARGV)

local found = redis.call('XRANGE', inbox, entry, entry)[1]
if not found then return 0 end
local kept = found[2]
if #kept > 1000 then kept = { 'fields', cjson.encode(kept) } end -- Too many to pass one by one.
redis.call('XADD', inbox_rejected, '*', 'reason', reason, 'inbox_id', entry, unpack(kept))
return redis.call('XDEL', inbox, entry)
