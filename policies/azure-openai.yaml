# Azure OpenAI. Copy it with `checkvalve init --pack azure-openai`, and look for the lines marked
# "Tune". Tools that Azure runs for the model, such as a remote MCP server, are not guarded.
version: 1
api: azure-openai
upstream: # Tune: name your resource in place of *, which the gateway needs
  - https://*.openai.azure.com/openai
  - https://*.cognitiveservices.azure.com/openai
  - https://*.services.ai.azure.com/openai
dialect: openai
transcript: openai # read under --conversations

timeout: 30m # Tune: a model that is not streaming is silent until it has finished
breaker: false # the SDK backs off by itself, and one overloaded model says nothing about the others

# Tune: every write that is not named below waits for a person: fine-tuning, vector stores.
unmatched: {read: allow, write: hold}

# Tune: such as [gpt-5*]: the model that a reply names, not the deployment. A run that is served
# any other model has its writes held, at every API.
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

# Most routes have two forms: below /v1, and the older one that takes `api-version`.
actions:
  # As reads, these are never held or replayed, and each event is passed on as it arrives.
  generate:
    match:
      - POST /v1/responses
      - POST /v1/chat/completions
      - POST /v1/completions
      - POST /responses
      - POST /deployments/{deployment}/chat/completions
      - POST /deployments/{deployment}/completions
    model: response.body.?response.orValue(response.body).?model.orValue('')

  # These report tokens, but not the model that decides what the agent does.
  measured:
    match:
      - POST /v1/embeddings
      - POST /v1/audio/transcriptions
      - POST /v1/images/{task}
      - POST /v1/responses/compact
      - POST /responses/compact
      - POST /deployments/{deployment}/embeddings
      - POST /deployments/{deployment}/audio/transcriptions
      - POST /deployments/{deployment}/images/{task}
    effect: read
    loops: false

  fetch:
    match: ["GET /v1/responses/{id}", "GET /responses/{id}", "GET /v1/batches/{id}", "GET /batches/{id}"]

  # These report none, or must work when the budget is spent.
  compute:
    match:
      - POST /v1/audio/speech
      - POST /v1/audio/translations
      - POST /v1/responses/input_tokens
      - POST /v1/responses/{id}/cancel
      - POST /responses/{id}/cancel
      - POST /deployments/{deployment}/audio/speech
      - POST /deployments/{deployment}/audio/translations
    effect: read
    loops: false

  # A WebSocket passes only where an action names it. Only its tokens are looked at.
  connect:
    match: [GET /realtime, GET /v1/realtime, GET /v1/responses]

  upload:
    match: [POST /v1/files, POST /files]
    undo:
      send: DELETE /v1/files/${response.body.id}

  batch:
    match: [POST /v1/batches, POST /batches]
    dedupe: {window: 24h} # Tune: a batch that is sent twice is paid for twice
    undo: # stops the rest; what has run is paid for
      send: POST /v1/batches/${response.body.id}/cancel
      within: 24h

  delete:
    match: DELETE /{rest...}
    rules:
      - hold: true
        reason: Deleting /${path.rest} needs a person.
    irreversible: What was deleted cannot be restored.
