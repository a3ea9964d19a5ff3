# Run these with `checkvalve test`. When you tune the policy, change the amounts here too.
headers: {X-Goog-Api-Key: test-key}

tests:
  an equal question is asked again:
    - call: POST /v1beta/models/small:generateContent
      json: {contents: [{parts: [{text: Hello}]}]}
      reply: {modelVersion: small, usageMetadata: {totalTokenCount: 10}}
      times: 2
    - sent: {"POST /v1beta/models/small:generateContent": 2}

  the budget is one total over a run's conversations, in every form of reply:
    - call: POST /v1beta/openai/chat/completions
      run: shop.one
      reply: {model: small, usage: {total_tokens: 49999997}}
    - call: POST /v1beta/models/small:streamGenerateContent
      run: shop.two
      reply: [{modelVersion: small}, {usageMetadata: {totalTokenCount: 1}}]
    - call: POST /v1beta/models/small:streamGenerateContent?alt=sse
      run: shop.three
      reply:
        $events: [{usageMetadata: {totalTokenCount: 1}}, {usageMetadata: {totalTokenCount: 2}}]
    - {again: blocked, run: shop.four, fired: tokens}
    - {call: "POST /v1beta/models/small:countTokens", run: shop.four}

  a batch is paid for once, and a rollback cancels it and deletes a cache:
    - upstream:
        POST /v1beta/batches/b1:cancel: {}
        DELETE /v1beta/cachedContents/c1: {}
    - {call: POST /v1beta/cachedContents, json: {model: small}, reply: {name: cachedContents/c1}}
    - call: POST /v1beta/models/small:batchGenerateContent
      json: {batch: {displayName: nightly}}
      reply: {name: batches/b1}
    - wait: 1h
    - again: replayed
    - rollback: [undone, undone]

  deletions and unnamed writes wait for a person:
    - {call: DELETE /v1beta/files/f1, expect: held, action: delete}
    - {call: POST /v1beta/tunedModels, expect: held, fired: unmatched}

  an agent's writes are bounded:
    - used: {daily_batches: 20, hourly_writes: 1999}
    - {call: "POST /v1beta/models/small:batchGenerateContent", expect: held, fired: daily_batches}
    - call: POST /upload/v1beta/files
    - {again: held, fired: hourly_writes}

  embeddings and caches count:
    - {call: "POST /v1beta/models/e:embedContent", reply: {usageMetadata: {promptTokenCount: 30000000}}}
    - {call: POST /v1beta/cachedContents, reply: {name: cachedContents/a, usageMetadata: {totalTokenCount: 20000000}}}
    - {call: "POST /v1beta/models/e:embedContent", expect: blocked, fired: tokens}
