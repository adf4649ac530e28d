-- Writes nothing. ARGV: pairs of a command and a key.
-- Returns the pairs that the ACL denies (nil before Redis 7), and the output of INFO memory (nil if it is denied).
local denied = pcall(function() return assert(redis.acl_check_cmd) end) and {}
local arities = { TIME = 0, GET = 1, EXISTS = 1, DEL = 1, HINCRBY = 3 }
for index = 1, denied and #ARGV or 0, 2 do
  local command, key = ARGV[index], ARGV[index + 1]
  if not redis.acl_check_cmd(command, unpack({ key, '0', '0' }, 1, arities[command] or 2)) then
    table.insert(denied, command .. ' ' .. key)
  end
end
local info = redis.pcall('INFO', 'memory')
return { denied, type(info) == 'string' and info }
