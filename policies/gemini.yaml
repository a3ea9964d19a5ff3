# Gemini. Copy it with `checkvalve init --pack gemini`, and look for the lines marked "Tune".
# Tools that Google runs for the model, such as search, are not guarded. Nor is Vertex AI.
version: 1
api: gemini
upstream: https://generativelanguage.googleapis.com
transcript: gemini # read under --conversations

timeout: 30m # Tune: a model that is not streaming is silent until it has finished
breaker: false # the SDK backs off by itself, and one overloaded model says nothing about the others

# Tune: every write that is not named below waits for a person: tuning, permissions, file stores.
unmatched: {read: allow, write: hold}

# Tune: such as [gemini-3*]. A run that is served any other model has its writes held, at every API.
approved_models: ["*"]

limits:
  # A stream that was asked for without `alt=sse` is a list, and its last entry has the total.
  tokens:
    actions: [generate, chat, embed, cache]
    sum: >-
      [type(response.body) == list ? response.body[size(response.body) - 1] : response.body]
      .map(last, last.?usageMetadata.?totalTokenCount
      .orValue(last.?usageMetadata.?promptTokenCount
      .orValue(coalesce(last.?usage.orValue(null), {}).?total_tokens.orValue(0))))[0]
    # Many embeddings at once can be past --max-body. A token is about four bytes.
    estimate: int(headers[?'content-length'].orValue('1200000')) / 4
    max: 50000000 # Tune
    per: run.root # one total over all of a run's conversations; run.id gives each its own
    window: 24h
  # Tune: the most that one agent writes with no person involved. A batch's tokens are not counted
  # above. An agent's name is its own claim, unless you serve with --require-auth.
  daily_batches: {actions: [batch], max: 20, per: call.agent, window: 24h, then: hold}
  hourly_writes: {max: 2000, per: call.agent, window: 1h, then: hold}

actions:
  # As reads, these two are never held or replayed, and each event is passed on as it arrives.
  generate:
    match:
      - POST /{version}/models/{model}:generateContent
      - POST /{version}/models/{model}:streamGenerateContent
    model: >-
      (type(response.body) == list ? response.body[0] : response.body)
      .?modelVersion.orValue(path.model)

  chat: # for OpenAI's SDKs
    match: POST /{version}/openai/chat/completions
    model: response.body.?model.orValue('')

  embed:
    match:
      - POST /{version}/models/{model}:embedContent
      - POST /{version}/models/{model}:batchEmbedContents
      - POST /{version}/openai/embeddings
    effect: read
    loops: false

  compute:
    match:
      - POST /{version}/models/{model}:countTokens
      - POST /{version}/models/{model}:predict
    effect: read
    loops: false

  # An upload takes several requests, and those of two files look alike.
  upload:
    match: POST /upload/{version}/files
    dedupe: false
    loops: false
    irreversible: A rollback does not delete the file. Google does, after two days.

  cache:
    match: POST /{version}/cachedContents
    undo:
      send: DELETE /${path.version}/cachedContents/${response.body.name.split('/')[1]}

  batch:
    match: POST /{version}/models/{model}:batchGenerateContent
    dedupe: {window: 24h} # Tune: a batch that is sent twice is paid for twice
    undo: # stops the rest; what has run is paid for
      send: POST /${path.version}/batches/${response.body.name.split('/')[1]}:cancel
      within: 24h

  delete:
    match: DELETE /{rest...}
    rules:
      - hold: true
        reason: Deleting /${path.rest} needs a person.
    irreversible: What was deleted cannot be restored.
