# Anthropic. Copy it with `checkvalve init --pack anthropic`, and look for the lines marked "Tune".
# Tools that Anthropic runs for the model, such as a remote MCP server, are not guarded.
version: 1
api: anthropic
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

# Two limits, as a stream may report the two counts in different events. Cached input is left out.
limits:
  input_tokens:
    actions: [generate]
    sum: response.body.?message.orValue(response.body).?usage.?input_tokens.orValue(0)
    max: 50000000 # Tune
    per: run.root # one total over all of a run's conversations; run.id gives each its own
    window: 24h
  output_tokens:
    actions: [generate]
    sum: response.body.?message.orValue(response.body).?usage.?output_tokens.orValue(0)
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
    match: POST /v1/messages/count_tokens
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
