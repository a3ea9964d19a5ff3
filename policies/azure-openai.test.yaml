# Run these with `checkvalve test`. When you tune the policy, change the amounts here too.
headers: {Api-Key: test-key}

tests:
  an equal question is asked again:
    - call: POST https://shop.openai.azure.com/openai/deployments/small/chat/completions
      json: {messages: [{role: user, content: Hello}]}
      reply: {model: small, usage: {total_tokens: 10}}
      times: 2
    - {call: "POST https://shop.openai.azure.com/openai/v1/embeddings", action: measured}

  the budget is one total over a run's conversations:
    - call: POST https://shop.openai.azure.com/openai/v1/responses
      run: shop.one
      reply: {$events: [{response: {model: small}}, {response: {usage: {total_tokens: 50000000}}}]}
    - {again: blocked, run: shop.two, fired: tokens}

  a batch is paid for once:
    - call: POST https://shop.openai.azure.com/openai/v1/batches
      json: {input_file_id: file_1}
      reply: {id: batch_1}
    - wait: 1h
    - again: replayed

  deletions and unnamed writes wait for a person:
    - {call: "DELETE https://shop.openai.azure.com/openai/v1/files/f1", expect: held, action: delete}
    - call: POST https://shop.openai.azure.com/openai/v1/fine_tuning/jobs
      expect: held
      fired: unmatched

  an agent's writes are bounded:
    - used: {daily_batches: 20, hourly_writes: 1999}
    - call: POST https://shop.openai.azure.com/openai/batches
      expect: held
      fired: daily_batches
    - {call: "POST https://shop.openai.azure.com/openai/files", text: one, reply: {id: file_1}}
    - call: POST https://shop.openai.azure.com/openai/files
      text: two
      expect: held
      fired: hourly_writes

  embeddings and background responses count:
    - {call: "POST https://a.openai.azure.com/openai/deployments/d/embeddings", reply: {usage: {total_tokens: 30000000}}}
    - call: GET /v1/responses/r1
      reply: {id: r1, status: completed, usage: {total_tokens: 20000000}}
    - {call: GET /v1/realtime, expect: blocked, fired: tokens}
