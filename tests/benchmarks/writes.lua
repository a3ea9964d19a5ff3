-- For wrk: POSTs with 300-byte bodies, all different. Arguments: the target, its host, a unique word.
local target, headers, batch
local number = 0

function init(args)
  target, batch = args[1], args[3]
  headers = {Host = args[2], Authorization = "Bearer benchmark", ["Content-Type"] = "application/json"}
end

function request()
  number = number + 1
  local start = string.format('{"order": "%s-%d", "amount": 500, "currency": "usd", "note": "', batch, number)
  return wrk.format("POST", target, headers, start .. string.rep("x", 298 - #start) .. '"}')
end

function done(summary)
  local errors = summary.errors
  print(summary.requests, summary.duration, errors.connect + errors.read + errors.write + errors.status)
end
