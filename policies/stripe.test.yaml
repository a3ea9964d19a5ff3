# Run these with `checkvalve test`. When you tune the policy, change the amounts here too.
headers: {Authorization: Bearer sk_test_1}

upstream:
  GET /v1/charges/{id}: 404
  GET /v1/charges/ch_1: {id: ch_1, amount: 50000, amount_refunded: 0, captured: true, disputed: false}
  GET /v1/charges/ch_open: {id: ch_open, amount: 200000, amount_refunded: 0, captured: false}
  GET /v1/payment_intents/{id}: 404
  GET /v1/payment_intents/pi_1: {id: pi_1, amount: 50000, status: succeeded, latest_charge: ch_1}
  GET /v1/payment_intents/pi_open: {id: pi_open, amount: 200000, status: requires_capture}
  GET /v1/refunds: {data: []}

tests:
  a refund is sent once, however it is retried:
    - &refund
      call: POST /v1/refunds
      form: {charge: ch_1, amount: 500}
    - again: replayed
      headers: {Idempotency-Key: a-new-key}
    - call: POST /v1/refunds
      form: {payment_intent: pi_1, amount: 500}
      expect: mismatch
    - sent: {POST /v1/refunds: 1}
    - wait: 25h
    - *refund
    - sent: {POST /v1/refunds: 2}

  equal refunds for two connected accounts are both sent:
    - {<<: *refund, headers: {Stripe-Account: acct_1}}
    - {<<: *refund, headers: {Stripe-Account: acct_2}}
    - sent: {POST /v1/refunds: 2}

  a refund whose reply is lost is looked up:
    - <<: *refund
      reply: lost
      headers: {Idempotency-Key: ours}
      changes:
        GET /v1/refunds: {data: [{id: re_1, amount: 500, created: $now}]}
        GET /v1/events: &our_event {data: [{data: {object: {id: re_1}}, request: {idempotency_key: ours}}]}
      expect: unknown
    - again: replayed
      receives: {id: re_1}
    - sent: {POST /v1/refunds: 1}

  a refund must fit its charge:
    - {call: POST /v1/refunds, form: {charge: ch_1, amount: 0}, expect: invalid}
    - {call: POST /v1/refunds, form: {amount: 500}, expect: blocked, reason: Name either}
    - {call: POST /v1/refunds, form: {charge: ch_none}, expect: blocked, reason: no such charge}
    - {call: POST /v1/refunds, form: {charge: ch_1, amount: 50001}, expect: blocked, reason: Only 50000}
    - sent: {POST /v1/refunds: 0}

  a refund is stale once someone else has refunded:
    - call: GET /v1/charges/ch_1
    - edit: {GET /v1/charges/ch_1: {amount_refunded: 100}}
    - {<<: *refund, expect: stale, reason: amount_refunded was 0 and is now 100}
    - call: GET /v1/charges/ch_1
    - *refund

  a large refund waits for a person:
    - {call: POST /v1/refunds, form: {charge: ch_1, amount: 10000}}
    - {call: POST /v1/refunds, form: {charge: ch_1, amount: 10001}, expect: held}
    - sent: {POST /v1/refunds: 1}
    - approve: last
    - sent: {POST /v1/refunds: 2}

  a disputed charge is refunded only by a person:
    - edit: {GET /v1/charges/ch_1: {disputed: true}}
    - {<<: *refund, expect: held, reason: disputed}
    - {deny: last, note: Wait for the bank.}
    - {again: denied, reason: Wait for the bank.}

  a charge is captured within what was authorized:
    - {call: POST /v1/charges/ch_none/capture, expect: blocked, reason: no such charge}
    - {call: POST /v1/charges/ch_1/capture, expect: blocked, reason: captured already}
    - {call: POST /v1/charges/ch_open/capture, form: {amount: 200001}, expect: blocked, reason: Only 200000}
    - {call: POST /v1/charges/ch_open/capture, expect: held}
    - {call: POST /v1/charges/ch_open/capture, form: {amount: 100000}}

  a payment intent is captured within what was authorized:
    - {call: POST /v1/payment_intents/pi_none/capture, expect: blocked, reason: no such payment intent}
    - {call: POST /v1/payment_intents/pi_1/capture, expect: blocked, reason: nothing to capture}
    - call: POST /v1/payment_intents/pi_open/capture
      form: {amount_to_capture: 200001}
      expect: blocked
      reason: Only 200000
    - {call: POST /v1/payment_intents/pi_open/capture, expect: held}
    - {call: POST /v1/payment_intents/pi_open/capture, form: {amount_to_capture: 100000}}

  an approved payout can be cancelled while it is pending:
    - call: POST /v1/payouts
      form: {amount: 100, currency: usd}
      reply: {id: po_1, status: pending}
      expect: held
    - upstream:
        GET /v1/payouts/po_1: {id: po_1, status: pending}
        POST /v1/payouts/po_1/cancel: {id: po_1, status: canceled}
    - approve: last
    - rollback: [undone]
    - sent: {POST /v1/payouts/po_1/cancel: 1}

  transfers, deletions and unnamed writes wait for a person:
    - {call: POST /v1/transfers, form: {amount: 100, currency: usd, destination: acct_1}, expect: held}
    - {call: DELETE /v1/customers/cus_1, expect: held, action: delete}
    - {call: POST /v1/customers, expect: held, fired: unmatched}
    - call: POST /v1/invoices/create_preview
    - queue: 3

  an agent's day is bounded:
    - used: {daily_refunds: 499501, daily_captures: 5000000}
    - {<<: *refund, expect: held, fired: daily_refunds}
    - {call: POST /v1/charges/ch_open/capture, form: {amount: 1}, expect: held, fired: daily_captures}
    - wait: 25h
    - used: {daily_writes: 999}
    - *refund
    - {call: POST /v1/refunds, form: {charge: ch_1, amount: 1}, expect: held, fired: daily_writes}

  a threshold counts what the payment has had:
    - call: POST /v1/refunds
      form: {charge: ch_1, amount: 10000}
      changes: {GET /v1/charges/ch_1: {amount_refunded: 10000}}
    - {call: POST /v1/refunds, form: {charge: ch_1, amount: 9000}, expect: held, reason: has had 10000}
    - edit: {GET /v1/payment_intents/pi_open: {amount_capturable: 110000, amount_received: 90000}}
    - {call: POST /v1/payment_intents/pi_open/capture, form: {amount_to_capture: 10001}, expect: held}
    - {call: POST /v1/payment_intents/pi_open/capture, form: {amount_to_capture: 0}}

  an equal refund or capture is a retry at first, and later a question:
    - *refund
    - &capture {call: POST /v1/payment_intents/pi_open/capture, form: {amount_to_capture: 3000}}
    - wait: 4m
    - {<<: *refund, expect: replayed}
    - {<<: *capture, expect: replayed}
    - wait: 3h
    - {call: POST /v1/refunds, form: {payment_intent: pi_1, amount: 500}, expect: held, reason: same intent}
    - {<<: *capture, expect: held, reason: repeats}
    - approve: last
    - {again: replayed}
    - sent: {POST /v1/refunds: 1, POST /v1/payment_intents/pi_open/capture: 2}

  what is left of a partial capture depends on the API's version:
    - edit: {GET /v1/charges/ch_1: {amount: 10000, amount_captured: 6000, amount_refunded: 5000}}
    - {call: POST /v1/refunds, form: {charge: ch_1, amount: 5001}, expect: blocked, reason: Only 1000}
    - {again: blocked, headers: {Stripe-Version: 2025-03-31.basil}, reason: Only 1000}
    - {again: blocked, headers: {Stripe-Version: "2024-06-20"}, reason: Only 5000}

  a tip within the card's maximum waits for a person:
    - edit:
        GET /v1/payment_intents/pi_open: {amount: 9000, latest_charge: ch_open}
        GET /v1/charges/ch_open: {payment_method_details: {card: {overcapture: {maximum_amount_capturable: 10800}}}}
    - {call: POST /v1/payment_intents/pi_open/capture, form: {amount_to_capture: 10800}, expect: held}
    - {call: POST /v1/payment_intents/pi_open/capture, form: {amount_to_capture: 10801}, expect: blocked}

  money that goes somewhere else waits for a person:
    - {call: POST /v1/refunds, form: {origin: customer_balance, customer: cus_1, amount: 5}, expect: held}
    - {call: POST /v1/refunds, form: {charge: ch_1, amount: 5, instructions_email: a@example.com}, expect: held}
    - {call: POST /v1/refunds, form: {charge: ch_1, amount: 5, reverse_transfer: "true"}, expect: held}
    - {call: POST /v1/refunds, form: {charge: ch_1, amount: 5, reverse_transfer: "false"}}
    - {call: POST /v1/charges/ch_open/capture, form: {amount: 5, application_fee_amount: 5}, expect: held}
    - call: POST /v1/payment_intents/pi_open/capture
      form: {amount_to_capture: 5, transfer_data: {amount: 5}}
      expect: held

  a lost refund is found although Stripe's clock is behind:
    - <<: *refund
      headers: {Idempotency-Key: ours}
      reply: lost
      changes: &refunded
        GET /v1/refunds: {data: [{id: re_1, amount: 500, created: 1799990000}]}
        GET /v1/events: *our_event
      expect: unknown
    - {again: replayed, receives: {id: re_1}}

  someone else's equal refund is not taken for the lost one:
    - {<<: *refund, headers: {Idempotency-Key: another}, reply: lost, changes: *refunded, expect: unknown}
    - {again: allowed, reply: {id: re_2}, receives: {id: re_2}}

  nor is one whose event may not be read:
    - upstream: {GET /v1/events: 403}
    - &lost
      <<: *refund
      headers: {Idempotency-Key: ours}
      reply: lost
      changes: {GET /v1/refunds: {data: [{id: re_1, amount: 500, created: $now}]}}
      expect: unknown
    - &resent {again: allowed, reply: {id: re_2}, receives: {id: re_2}}

  nor one whose event is not listed yet:
    - upstream: {GET /v1/events: {data: []}}
    - *lost
    - *resent

  nor one that Stripe made by itself:
    - upstream: {GET /v1/events: {data: [{data: {object: {id: re_1}}, request: null}]}}
    - *lost
    - *resent

  a lost capture that cannot be resent stays unknown until its event is listed:
    - upstream: {GET /v1/events: {data: []}}
    - call: POST /v1/charges/ch_open/capture
      form: {amount: 500}
      headers: {Idempotency-Key: ours}
      reply: lost
      changes: {GET /v1/charges/ch_open: {captured: true, amount_captured: 500}}
      expect: unknown
    - {again: unknown, reason: someone else's}
    - upstream: {GET /v1/events: {data: [{data: {object: {id: ch_open}}, request: {idempotency_key: ours}}]}}
    - again: replayed
    - sent: {POST /v1/charges/ch_open/capture: 1}

  a lost refund of all that is left is found with no event:
    - upstream: {GET /v1/events: 403}
    - edit: {GET /v1/charges/ch_1: {amount: 500}}
    - {<<: *lost, form: {charge: ch_1}}
    - {again: replayed, receives: {id: re_1}}

  the MCP server and the host for meter events are guarded:
    - {call: POST https://meter-events.stripe.com/v2/billing/meter_event_stream, expect: held}
    - call: POST https://mcp.stripe.com/
      json: {jsonrpc: "2.0", id: 1, method: tools/call, params: {name: create_refund}}
      expect: held
    - call: POST https://mcp.stripe.com/
      json: {jsonrpc: "2.0", id: 2, method: tools/call, params: {name: list_customers}}
      action: read_tool
