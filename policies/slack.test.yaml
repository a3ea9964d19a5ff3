# Run these with `checkvalve test`. When you tune the policy, change them too.
headers: {Authorization: Bearer xoxb-test}

upstream:
  ANY /{method}: {ok: true}
  ANY /chat.postMessage: {ok: true, channel: C1, ts: "1800000000.000100"}
  GET /conversations.history: {ok: true, messages: []}
  POST /auth.test: {ok: true, bot_id: B1, user_id: U1}

tests:
  a message is posted once, by POST or by GET:
    - &post
      call: POST /chat.postMessage
      json: {channel: C1, text: Deployed.}
    - again: replayed
    - {call: GET /chat.postMessage, args: {channel: C1, text: Deployed.}, expect: mismatch}
    - sent: {ANY /chat.postMessage: 1}

  a message that Slack refused may be sent again:
    - {<<: *post, reply: {ok: false, error: not_in_channel}, outcome: failed}
    - {again: allowed, outcome: applied}

  a message that may have been posted is looked up:
    - <<: *post
      reply: {ok: false, error: internal_error}
      changes:
        GET /conversations.history: {messages: [{bot_id: B1, text: Deployed., ts: "1800000000.000100"}]}
      expect: unknown
    - {again: replayed, receives: {ok: true, ts: "1800000000.000100"}}
    - sent: {POST /chat.postMessage: 1}

  a message to everyone waits for a person:
    - {call: POST /chat.postMessage, json: {channel: C1, text: <!channel> Hi}, expect: held, action: post}
    - call: POST /chat.postMessage
      json: {channel: C1, thread_ts: "1.2", text: <!here> Hi}
      expect: held
      action: reply
    - {call: POST /chat.scheduleMessage, json: {channel: C1, text: <!everyone> Hi}, expect: held}
    - {call: POST /chat.update, json: {channel: C1, text: "@here Hi"}, expect: held}
    - sent: {POST /chat.*: 0}

  a GET is a read only if the method is one:
    - {call: GET /conversations.list, action: read}
    - {call: GET /auth.revoke, expect: held, action: destroy}
    - {call: GET /conversations.invite, expect: held, action: other}

  a rollback deletes the message and the reaction:
    - *post
    - {call: POST /reactions.add, form: {channel: C1, timestamp: "1.2", name: tada}}
    - rollback: [undone, undone]
    - sent:
        POST /chat.delete?ts=1800000000.000100: 1
        POST /reactions.remove?name=tada: 1

  an agent's hour is bounded:
    - used: {hourly_messages: 200, hourly_writes: 2999}
    - {<<: *post, expect: held, fired: hourly_messages}
    - {call: POST /conversations.mark, form: {channel: C1}}
    - {call: POST /conversations.mark, form: {channel: C2}, expect: held, fired: hourly_writes}

  the history is read only after a lost reply, and then rarely:
    - {<<: *post, json: {channel: C1, text: "Step $n"}, times: 3}
    - sent: {GET /conversations.history: 0}
    - {<<: *post, reply: lost, expect: unknown}
    - wait: 30m
    - sent: {GET /conversations.history: 3}

  another bot's message, or an older one by Slack's clock, is not the lost one:
    - upstream:
        GET /conversations.history: &history
          $headers: {Date: "Fri, 15 Jan 2027 07:00:00 GMT"} # an hour behind
          ok: true
          messages:
            - {bot_id: B2, text: Deployed., ts: "1799996400.000100"}
            - {bot_id: B1, text: Deployed., ts: "1799996300.000100"}
    - {<<: *post, json: {channel: C1, text: Started.}, reply: {ok: true, channel: C1, ts: "1799996000.000100"}}
    - {<<: *post, reply: lost, expect: unknown}
    - again: unknown
    - upstream:
        GET /conversations.history: {<<: *history, messages: [{bot_id: B1, text: Deployed., ts: "1799996400.000200"}]}
    - {again: replayed, receives: {ts: "1799996400.000200"}}

  JSON in a form is judged as decoded, and a refusal is a 200:
    - call: POST /chat.postMessage
      form: {channel: C1, blocks: &escaped '[{"text": "\u003c!ch\u0061nnel\u003e"}]'}
      expect: held
      status: 200
      receives: {ok: false, code: held}
    - {call: POST /chat.update, form: {channel: C1, attachments: *escaped}, expect: held}
    - {call: POST /chat.startStream, form: {channel: C1, chunks: *escaped}, expect: held}
    - {call: POST /files.completeUploadExternal, form: {blocks: *escaped}, expect: held}

  a stream repeats its pieces, and cannot split a mention:
    - {call: POST /chat.startStream, json: {channel: C1, thread_ts: "1.2"}, times: 2}
    - {call: POST /chat.appendStream, json: {channel: C1, markdown_text: "ha "}, times: 12}
    - {call: POST /chat.appendStream, json: {channel: C1, markdown_text: "a <"}}
    - {call: POST /chat.appendStream, json: {channel: C1, chunks: [{text: "!chan"}]}}
    - {call: POST /chat.stopStream, json: {channel: C1, markdown_text: "nel>"}, expect: held}
    - sent: {POST /chat.appendStream: 14}

  webhooks are guarded, and their refusals are no 200:
    - {call: "POST https://hooks.slack.com/services/T1/B1/x", json: {text: Hi}, reply: {$text: ok}, outcome: applied}
    - {call: "POST https://hooks.slack.com/services/T1/B1/x", json: {text: <!here>}, expect: held, status: 428}
    - {call: "POST https://hooks.slack.com/triggers/T1/1/x", json: {}, expect: held}
