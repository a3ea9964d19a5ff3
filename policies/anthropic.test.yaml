# Run these with `checkvalve test`. When you tune the policy, change the amounts here too.
headers: {X-Api-Key: sk-test}

tests:
  an equal question is asked again:
    - call: POST /v1/messages
      json: {model: small, messages: [{role: user, content: Hello}]}
      reply: {model: small, usage: {input_tokens: 5, output_tokens: 5}}
      times: 2
    - sent: {POST /v1/messages: 2}

  a run stops once its input tokens are used:
    - {call: POST /v1/messages, reply: {model: small, usage: {input_tokens: 50000000}}}
    - {again: blocked, fired: input_tokens}
    - call: POST /v1/messages/count_tokens

  the output tokens of a stream count:
    - call: POST /v1/messages
      reply:
        $events:
          - {type: message_start, message: {model: small, usage: {input_tokens: 5}}}
          - {type: message_delta, usage: {output_tokens: 5000000}}
    - {again: blocked, fired: output_tokens}

  the budget is one total over a run's conversations:
    - call: POST /v1/messages
      run: shop.one
      reply: {model: small, usage: {output_tokens: 5000000}}
    - {again: blocked, run: shop.two, fired: output_tokens}

  a batch is paid for once, and a rollback cancels it:
    - upstream: {POST /v1/messages/batches/batch_1/cancel: {id: batch_1}}
    - {call: POST /v1/messages/batches, json: {requests: []}, reply: {id: batch_1}}
    - wait: 1h
    - {again: replayed, receives: {id: batch_1}}
    - rollback: [undone]

  deletions and unnamed writes wait for a person:
    - {call: DELETE /v1/files/file_1, expect: held, action: delete}
    - {call: POST /v1/organizations/invites, expect: held, fired: unmatched}

  an agent's writes are bounded:
    - used: {daily_batches: 20, hourly_writes: 1999}
    - {call: POST /v1/messages/batches, expect: held, fired: daily_batches}
    - {call: POST /v1/files, text: one, reply: {id: file_1}}
    - {call: POST /v1/files, text: two, expect: held, fired: hourly_writes}

  the cache and compactions count:
    - call: POST /v1/messages
      reply: {model: m, usage: {input_tokens: 1, cache_creation_input_tokens: 19999999, cache_read_input_tokens: 100000000}}
    - call: POST /v1/messages
      reply:
        $events:
          - {message: {model: m, usage: {input_tokens: 5, cache_creation_input_tokens: null, iterations: null}}}
          - usage:
              input_tokens: null
              iterations: [{type: compaction, input_tokens: 19999995}, {type: message, input_tokens: 5}]
    - {again: blocked, fired: input_tokens, reason: 50000000 is used}
