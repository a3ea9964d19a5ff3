# OpenAI. Copy it with `checkvalve init --pack openai`, and look for the lines marked "Tune".
# Tools that OpenAI runs for the model, such as a remote MCP server, are not guarded.
version: 1
api: openai
upstream: # Tune: or a compatible server
  - https://api.openai.com/v1
  - https://*.api.openai.com/v1 # the regions. For those that begin with mtls, set `certificate`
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
    actions: [generate, measured, fetch, connect]
    # A job counts when it is over. A response that was not made in the background was counted then.
    sum: >-
      call.path.contains('/audio/')
      && !response.headers[?'content-type'].orValue('').matches('json|event-stream')
      || response.body.?status.orValue('') in ['queued', 'in_progress', 'finalizing', 'cancelling']
      || call.method == 'GET' && response.status != 101
      && response.body.?response.?background.orValue(response.body.?background.orValue(true)) == false ? 0
      : coalesce(response.body.?response.?usage.orValue(response.body.?usage.orValue(null)), {})
      .?total_tokens.orValue(0)
    once: >-
      call.method == 'GET' && response.status != 101
      || response.body.?response.?background.orValue(response.body.?background.orValue(false)) == true
      ? response.body.?response.?id.orValue(response.body.?id.orValue('')) : ''
    # Many embeddings at once can be past --max-body. A token is about four bytes.
    estimate: int(headers[?'content-length'].orValue('1200000')) / 4
    max: 50000000 # Tune
    per: run.root # one total over all of a run's conversations; run.id gives each its own
    window: 24h
  # Tune: the most that one agent writes with no person involved. A batch's tokens count only
  # once it is over. An agent's name is its own claim, unless you serve with --require-auth.
  daily_batches: {actions: [batch], max: 20, per: call.agent, window: 24h, then: hold}
  hourly_writes: {max: 2000, per: call.agent, window: 1h, then: hold}

actions:
  # As reads, these are never held or replayed, and each event is passed on as it arrives.
  generate:
    match: [POST /responses, POST /chat/completions, POST /completions]
    model: response.body.?response.orValue(response.body).?model.orValue('')

  # These report tokens, but not the model that decides what the agent does.
  measured:
    match:
      - POST /responses/compact
      - POST /decisions
      - POST /embeddings
      - POST /audio/transcriptions
      - POST /images/generations
      - POST /images/edits
      - POST /images/variations
    effect: read
    loops: false

  fetch:
    match: ["GET /responses/{id}", "GET /batches/{id}"]

  # These report none, or must work when the budget is spent.
  compute:
    match:
      - POST /responses/input_tokens
      - POST /responses/{id}/cancel
      - POST /moderations
      - POST /content_provenance_checks
      - POST /fine_tuning/alpha/graders/validate
      - POST /audio/speech
      - POST /audio/translations
      - POST /traces/ingest # the Agents SDK exports each run unless it is told not to
      - POST /vector_stores/{id}/search
    effect: read
    loops: false

  # A WebSocket passes only where an action names it. Only its tokens are looked at.
  connect:
    match: [GET /realtime, GET /realtime/translations, GET /responses]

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

  # Tune: drop these two if your agent does no file search.
  make_store:
    match: POST /vector_stores
    undo:
      send: DELETE /vector_stores/${response.body.id}

  index:
    match: ["POST /vector_stores/{id}/files", "POST /vector_stores/{id}/file_batches"]
    irreversible: A rollback takes no file out of a store that was there before.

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
