# Run these with `checkvalve test`. When you tune the policy, change the amounts here too.
headers: {Authorization: Bearer sk-test}

tests:
  an equal question is asked again:
    - call: POST /responses
      json: {model: small, input: Hello}
      reply: {model: small, usage: {total_tokens: 10}}
      times: 2
    - sent: {POST /responses: 2}

  a run stops once its tokens are used, streamed or not:
    - call: POST /chat/completions
      reply: {model: small, usage: {total_tokens: 49999999}}
    - call: POST /responses
      reply: {$events: [{response: {model: small}}, {response: {usage: {total_tokens: 1}}}]}
    - {again: blocked, fired: tokens}
    - {again: allowed, run: another, reply: {model: small}}

  the budget is one total over a run's conversations:
    - {call: POST /responses, run: shop.one, reply: {model: small, usage: {total_tokens: 50000000}}}
    - {again: blocked, run: shop.two, fired: tokens}

  a batch is paid for once, and a rollback cancels it:
    - upstream:
        POST /batches: {id: batch_1}
        POST /batches/batch_1/cancel: {id: batch_1}
    - {call: POST /batches, json: {input_file_id: file_1}}
    - wait: 1h
    - again: replayed
    - rollback: [undone]
    - sent: {POST /batches: 1, POST /batches/batch_1/cancel: 1}

  deletions and unnamed writes wait for a person:
    - {call: DELETE /files/file_1, expect: held, action: delete}
    - {call: POST /fine_tuning/jobs, expect: held, fired: unmatched}

  an agent's writes are bounded:
    - used: {daily_batches: 20, hourly_writes: 1999}
    - {call: POST /batches, expect: held, fired: daily_batches}
    - {call: POST /conversations, reply: {id: conv_1}}
    - {again: held, fired: hourly_writes}

  a background response counts once, when it is over:
    - {call: POST /responses, json: {background: true}, reply: {id: r1, model: m, status: queued, usage: null}}
    - call: GET /responses/r1
      reply: {id: r1, status: completed, background: true, usage: {total_tokens: 30000000}}
      times: 3
    - call: GET /responses/r1?stream=true
      reply: {$events: [{response: {id: r1, background: true, usage: {total_tokens: 30000000}}}]}
    - {call: GET /responses/r0, reply: {id: r0, background: false, usage: {total_tokens: 30000000}}}
    - {call: GET /batches/b1, reply: {id: b1, status: in_progress, usage: {total_tokens: 5}}}
    - {call: GET /batches/b1, reply: {id: b1, status: completed, usage: {total_tokens: 20000000}}}
    - {call: POST /responses, expect: blocked, reason: 50000000 is used}
    - {call: GET /responses, expect: blocked}
    - call: POST /responses/r2/cancel

  compaction, embeddings, images and transcriptions count, in every region:
    - {call: POST /responses/compact, reply: &quarter {usage: {total_tokens: 12500000}}}
    - {call: "POST https://eu.api.openai.com/v1/embeddings", reply: *quarter}
    - {call: POST /images/generations, reply: *quarter}
    - {call: POST /audio/transcriptions, reply: {$text: Hello}}
    - {call: POST /audio/transcriptions, reply: *quarter}
    - {call: POST /embeddings, expect: blocked}
    - {call: POST /traces/ingest, json: {data: []}}
