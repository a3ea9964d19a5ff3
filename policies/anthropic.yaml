# Anthropic. Copy it with `checkvalve init --pack anthropic`, and look for the lines marked "Tune".
# Tools that Anthropic runs for the model, such as a remote MCP server, are not guarded.
version: 1
api: anthropic
# Bedrock is in the aws pack, and Vertex AI in none. Tune: for Microsoft Foundry, add
# https://RESOURCE.services.ai.azure.com/anthropic.
upstream: https://api.anthropic.com
dialect: openai # both SDKs read this shape
transcript: anthropic # read under --conversations

timeout: 30m # Tune: a model that is not streaming is silent until it has finished
breaker: false # the SDK backs off by itself, and one overloaded model says nothing about the others

# Tune: every write that is not named below waits for a person: keys, members, hosted agents, and
# any telemetry that your client posts to this host.
unmatched: {read: allow, write: hold}

# Tune: such as [claude-sonnet-*]. A run that is served any other model has its writes held, at
# every API.
approved_models: ["*"]

# Two limits, as a stream may report the two counts in different events.
# A compaction is in `iterations` alone. Input that is read from the cache counts a tenth, as billed.
limits:
  input_tokens:
    actions: [generate]
    sum: >-
      [response.body.?message.?usage.orValue(response.body.?usage.orValue({}))]
      .map(all, [[all], coalesce(all.?iterations.orValue(null), [])].map(parts, sum(parts.map(u,
      coalesce(u.?input_tokens.orValue(0), 0) + coalesce(u.?cache_creation_input_tokens.orValue(0), 0)
      + coalesce(u.?cache_read_input_tokens.orValue(0), 0) / 10))))
      .map(two, math.greatest(two[0], two[1]))[0]
    max: 50000000 # Tune
    per: run.root # one total over all of a run's conversations; run.id gives each its own
    window: 24h
  output_tokens:
    actions: [generate]
    sum: >-
      [response.body.?message.?usage.orValue(response.body.?usage.orValue({}))]
      .map(all, math.greatest(all.?output_tokens.orValue(0),
      sum(coalesce(all.?iterations.orValue(null), []).map(u, u.?output_tokens.orValue(0)))))[0]
    max: 5000000 # Tune
    per: run.root
    window: 24h
  # Tune: the most that one agent writes with no person involved. A batch's tokens are not counted
  # above. An agent's name is its own claim, unless you serve with --require-auth.
  daily_batches: {actions: [batch], max: 20, per: call.agent, window: 24h, then: hold}
  hourly_writes: {max: 2000, per: call.agent, window: 1h, then: hold}

actions:
  # As reads, these are never held or replayed, and each event is passed on as it arrives.
  generate:
    match: POST /v1/messages
    model: response.body.?message.orValue(response.body).?model.orValue('')

  count:
    match:
      - POST /v1/messages/count_tokens
      - POST /v1/organizations/plugin_marketplaces/validate_*
    effect: read
    loops: false

  upload:
    match: POST /v1/files
    undo:
      send: DELETE /v1/files/${response.body.id}

  batch:
    match: POST /v1/messages/batches
    dedupe: {window: 24h} # Tune: a batch that is sent twice is paid for twice
    undo: # stops the rest; what has run is paid for
      send: POST /v1/messages/batches/${response.body.id}/cancel
      within: 24h

  delete:
    match: DELETE /{rest...}
    rules:
      - hold: true
        reason: Deleting /${path.rest} needs a person.
    irreversible: What was deleted cannot be restored.
