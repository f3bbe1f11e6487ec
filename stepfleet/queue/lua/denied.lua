#!lua flags=no-writes
-- Each of ARGV is a whole command, with spaces between its words. None of them is run.
-- Returns: those that this user may not run.
local denied = {}
for _, command in ipairs(ARGV) do
  local words = {}
  for word in string.gmatch(command, '%S+') do words[#words + 1] = word end
  if not redis.acl_check_cmd(unpack(words)) then denied[#denied + 1] = command end
end
return denied
