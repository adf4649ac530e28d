-- Applies one command at most once.
-- KEYS: the key, the idempotency marker.
-- ARGV: the deadline in epoch milliseconds, the command, then its arguments after the key.
-- Returns "applied", "missing" or "expired", or the command's error.
local key, marker, deadline, command = KEYS[1], KEYS[2], tonumber(ARGV[1]), ARGV[2]

local outcome = redis.call('GET', marker)
if outcome == 'applied' or outcome == 'missing' then return outcome end

-- The marker outlives the deadline on this server's clock, so any repeat either finds it or is refused here.
local ttl = deadline - tonumber(redis.call('TIME')[1]) * 1000
if ttl <= 0 then return 'expired' end
-- The margin covers a backward step of the clock, and a replica whose clock is behind.
ttl = string.format('%d', ttl + 60000)

-- Redis does not roll back. If it refuses to write markers, that must happen before the change.
redis.call('SET', marker, 'pending', 'PX', ttl)

local reply = 1
if command == 'INCRBY' then reply = redis.pcall('EXISTS', key) end
if command == 'HINCRBY' then reply = redis.pcall('HEXISTS', key, ARGV[3]) end
outcome = reply == 0 and 'missing' or 'applied'
if reply == 1 then reply = redis.pcall(command, key, unpack(ARGV, 3)) end
if type(reply) == 'table' then return reply end

redis.call('SET', marker, outcome, 'PX', ttl)
return outcome
