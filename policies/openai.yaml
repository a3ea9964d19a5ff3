# OpenAI. Copy it with `checkvalve init --pack openai`, and look for the lines marked "Tune".
# Tools that OpenAI runs for the model, such as a remote MCP server, are not guarded.
version: 1
api: openai
upstream: https://api.openai.com/v1 # Tune: or a compatible server
dialect: openai
transcript: openai # read under --conversations

timeout: 30m # Tune: a model that is not streaming is silent until it has finished
breaker: false # the SDK backs off by itself, and one overloaded model says nothing about the others

# Tune: every write that is not named below waits for a person: fine-tuning, keys, members.
unmatched: {read: allow, write: hold}

# Tune: such as [gpt-5*]. A run that is served any other model has its writes held, at every API.
approved_models: ["*"]

limits:
  # A streamed chat completion reports its tokens only if the agent sets
  # stream_options.include_usage. Without that it is not counted, and the log says `unmetered`.
  tokens:
    actions: [generate]
    sum: >-
      coalesce(response.body.?response.orValue(response.body).?usage.orValue(null), {})
      .?total_tokens.orValue(0)
    max: 50000000 # Tune
    per: run.root # one total over all of a run's conversations; run.id gives each its own
    window: 24h
  # Tune: the most that one agent writes with no person involved. A batch's tokens are not counted
  # above. An agent's name is its own claim, unless you serve with --require-auth.
  daily_batches: {actions: [batch], max: 20, per: call.agent, window: 24h, then: hold}
  hourly_writes: {max: 2000, per: call.agent, window: 1h, then: hold}

actions:
  # As reads, these are never held or replayed, and each event is passed on as it arrives.
  generate:
    match: [POST /responses, POST /chat/completions, POST /completions]
    model: response.body.?response.orValue(response.body).?model.orValue('')

  # These name no model or no tokens in their replies.
  compute:
    match:
      - POST /responses/compact
      - POST /responses/input_tokens
      - POST /responses/{id}/cancel
      - POST /embeddings
      - POST /moderations
      - POST /audio/speech
      - POST /audio/transcriptions
      - POST /audio/translations
      - POST /images/generations
      - POST /images/edits
      - POST /images/variations
      - POST /vector_stores/{id}/search
    effect: read
    loops: false

  # A WebSocket passes only where an action names it. Its messages are not checked.
  connect:
    match: [GET /realtime, GET /responses]

  # Two new conversations look alike, and so may two turns of one.
  converse:
    match: POST /conversations
    dedupe: false
    undo:
      send: DELETE /conversations/${response.body.id}

  add_items:
    match: POST /conversations/{id}/items
    dedupe: false
    undo:
      each: response.body.data
      send: DELETE /conversations/${path.id}/items/${item.id}

  upload:
    match: POST /files
    undo:
      send: DELETE /files/${response.body.id}

  batch:
    match: POST /batches
    dedupe: {window: 24h} # Tune: a batch that is sent twice is paid for twice
    undo: # stops the rest; what has run is paid for
      send: POST /batches/${response.body.id}/cancel
      within: 24h

  delete:
    match: DELETE /{rest...}
    rules:
      - hold: true
        reason: Deleting /${path.rest} needs a person.
    irreversible: What was deleted cannot be restored.
