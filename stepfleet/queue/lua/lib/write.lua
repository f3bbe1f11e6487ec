-- Needs: run, log, stats.
-- `counts` is a JSON object of counters to bump. `results` is one of positions to tool results, where false
-- removes. The log's new records are ARGV from `first_record` on.
local function write(counts, results, first_record)
  -- Decode first: a script that fails is not rolled back.
  counts = counts ~= '' and cjson.decode(counts)
  results = results ~= '' and cjson.decode(results)
  if #ARGV >= first_record then redis.call('RPUSH', log, unpack(ARGV, first_record)) end
  if counts then
    for name, amount in pairs(counts) do redis.call('HINCRBY', stats, name, string.format('%d', amount)) end
  end
  if results then
    for position, result in pairs(results) do
      if result then redis.call('HSET', run, 'r' .. position, result) else redis.call('HDEL', run, 'r' .. position) end
    end
  end
end
