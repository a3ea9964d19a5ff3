# Stripe. Copy it with `checkvalve init --pack stripe`, and look for the lines marked "Tune".
# Amounts are in a currency's smallest unit: 10000 is 100.00 dollars, but 10,000 yen.
version: 1
api: stripe
upstream:
  - https://api.stripe.com
  - https://files.stripe.com
  - https://connect.stripe.com
  - https://meter-events.stripe.com
  - https://mcp.stripe.com
dialect: stripe

# Tune: the most that is refunded, or captured, of one payment with no person involved.
constants:
  most_refunded: 10000
  most_captured: 100000

# With Connect, one key acts for many accounts, and equal calls for two of them are not duplicates.
identity:
  - headers.?authorization.orValue('')
  - headers[?'stripe-account'].orValue('')
  - headers[?'stripe-context'].orValue('')

redact: [number, account_number, id_number, ssn_last_4, iban]

# Tune: every write that is not named below waits for a person. Add an action for each one that
# your agent may make alone, such as `create_customer: {match: POST /v1/customers}`.
unmatched: {read: allow, write: hold}

# 409: a call with this key is still running. 424: a service behind Stripe failed. Neither proves
# that nothing happened.
outcome:
  failed: response.status >= 400 && response.status < 500 && !(response.status in [409, 424])

resources:
  charge:
    read: GET /v1/charges/{id}
    watch: [amount, amount_refunded, captured, disputed]
    listed_by:
      - {read: GET /v1/charges, items: response.body.data, as: charge(item.id)}
  payment_intent:
    read: GET /v1/payment_intents/{id}
    watch: [amount, amount_capturable]
    listed_by:
      - {read: GET /v1/payment_intents, items: response.body.data, as: payment_intent(item.id)}
  # A rollback leaves these alone once they have moved on.
  payout:
    read: GET /v1/payouts/{id}
    watch: [status]
  transfer:
    read: GET /v1/transfers/{id}
    watch: [amount_reversed]
  # An event names the Idempotency-Key of the request that caused it.
  events:
    read: GET /v1/events
    args: {type: "{type}", limit: 100}
  any_event:
    read: GET /v1/events
    args: {limit: 1}

# After a lost reply, `reconcile` looks for the call's effect. If that finds nothing that
# Stripe's events put down to this call, the agent's retry is judged again and sent under the first
# attempt's Idempotency-Key, so that Stripe runs it once at most.
# There is no `settle`: Stripe may complete a call long after it has answered 500.
actions:
  refund_balance:
    match: POST /v1/refunds
    when: has(args.origin)
    rules:
      - hold: true
        reason: A refund of a customer's cash balance has no charge to check, so it needs a person.
    dedupe: {window: 24h, retry: 5m, then: hold}
    upstream_key: Idempotency-Key
    irreversible: Money that has left cannot be called back.

  refund:
    match: POST /v1/refunds
    schema:
      type: object
      properties:
        charge: {type: string, minLength: 1}
        payment_intent: {type: string, minLength: 1}
        amount: {type: integer, minimum: 1}
        refund_application_fee: {type: boolean}
        reverse_transfer: {type: boolean}
    state:
      intent: "has(args.payment_intent) ? payment_intent(args.payment_intent) : null"
      charge: >-
        has(args.charge) ? charge(args.charge)
        : state.intent == null || state.intent.?latest_charge.orValue(null) == null ? null
        : type(state.intent.latest_charge) == string ? charge(state.intent.latest_charge)
        : charge(state.intent.latest_charge.id)
    vars:
      paid: >-
        state.charge.captured ? state.charge.?amount_captured.orValue(state.charge.amount)
        : state.charge.amount
      released: state.charge.amount - vars.paid
      # Before the version 2025-03-31, the part that was never captured counted as refunded.
      refunded: >-
        state.charge.amount_refunded >= vars.released && (state.charge.amount_refunded > vars.paid
        || headers[?'stripe-version'].orValue('9999') < '2025-03-31')
        ? state.charge.amount_refunded - vars.released : state.charge.amount_refunded
      left: vars.paid - vars.refunded
      amount: args.?amount.orValue(vars.left)
    rules:
      - require: has(args.charge) != has(args.payment_intent)
        reason: Name either a charge or a payment_intent.
      - require: state.charge != null
        reason: There is no such charge, or the payment intent has none yet.
      - block: vars.left <= 0 || vars.amount > vars.left
        reason: Only ${vars.left} is left on this charge.
      - hold: state.charge.?disputed.orValue(false)
        reason: The charge is disputed, so the customer could be paid twice.
      - hold: vars.amount > constants.most_refunded
        reason: A refund of more than ${'%.2f'.format([double(constants.most_refunded) / 100.0])} needs a person.
      - hold: vars.amount <= constants.most_refunded && vars.refunded + vars.amount > constants.most_refunded
        reason: >-
          This charge has had ${vars.refunded} refunded, and more than ${constants.most_refunded}
          in all needs a person.
      - hold: has(args.instructions_email)
        reason: Whoever gets the instructions chooses the account to be paid, so this needs a person.
      # Tune: drop this if your platform always refunds so.
      - hold: args.?refund_application_fee.orValue(false) || args.?reverse_transfer.orValue(false)
        reason: This also moves money between the platform and an account, so it needs a person.
    # Tune: the same amount on the same charge, however it is worded, is a retry for five minutes.
    # For the rest of the day it may as well be a second refund, so a person decides.
    dedupe:
      window: 24h
      retry: 5m
      then: hold
      key: [state.charge.id, vars.amount]
    upstream_key: Idempotency-Key
    reconcile:
      read: GET /v1/refunds?charge=${state.charge.id}&limit=100
      found: response.body.data.filter(r, r.amount == vars.amount && r.created >= response.not_before)
      pages: 2
      state: {events: events('refund.created'), any: any_event()}
      # The item's event must name this call's key, with two exceptions. A refund of all that is left
      # can happen only once, whoever asks. And a stand-in whose events name no request, such as
      # localstripe, honours no key either, so a resend would pay twice there.
      ours: &ours >-
        coalesce(state.events, {}).?data.orValue([]).exists(e,
        type(e.?request.orValue(null)) == map
        && e.request.idempotency_key == headers[?'idempotency-key'].orValue(call.id)
        && (e.data.object.?id.orValue(null) == item.id || e.data.object.?payment_intent.orValue(null) == item.id))
        || state.events == null && call.action == 'refund' && !has(args.amount)
        || coalesce(state.any, {}).?data.orValue([]).exists(e, !has(e.request))
    undo: # only a refund that still waits for the customer
      when: response.body.?status.orValue('') == 'requires_action'
      send: POST /v1/refunds/${response.body.id}/cancel
    irreversible: Money that has left cannot be called back.

  capture_charge:
    match: POST /v1/charges/{id}/capture
    schema:
      type: object
      properties:
        amount: {type: integer, minimum: 1}
    state:
      charge: charge(path.id)
    vars:
      amount: args.?amount.orValue(state.charge.amount)
    rules:
      - require: state.charge != null
        reason: There is no such charge.
      - block: state.charge.captured
        reason: This charge has been captured already.
      - block: vars.amount > state.charge.amount
        reason: Only ${state.charge.amount} was authorized.
      - &large_capture
        hold: vars.amount > constants.most_captured
        reason: A capture of more than ${'%.2f'.format([double(constants.most_captured) / 100.0])} needs a person.
      - &shared_capture # Tune: drop this if your platform sets its fee at the capture
        hold: has(args.application_fee) || has(args.application_fee_amount) || has(args.transfer_data)
        reason: This changes who gets the money, so it needs a person.
    dedupe: {window: 24h, retry: 5m, then: hold}
    upstream_key: Idempotency-Key
    reconcile:
      read: GET /v1/charges/${path.id}
      found: >-
        [response.body].filter(c, c.captured && c.?amount_captured.orValue(vars.amount) == vars.amount)
      state: {events: events('charge.captured'), any: any_event()}
      ours: *ours
    irreversible: A capture can only be refunded, and the fees stay.

  capture_payment_intent:
    match: POST /v1/payment_intents/{id}/capture
    schema:
      type: object
      properties:
        amount_to_capture: {type: integer, minimum: 0} # 0 releases the rest of a multicapture
    state:
      intent: payment_intent(path.id)
      # Named, as a capture changes it too.
      charge: >-
        state.intent == null || state.intent.?latest_charge.orValue(null) == null ? null
        : type(state.intent.latest_charge) == string ? charge(state.intent.latest_charge)
        : charge(state.intent.latest_charge.id)
    vars:
      capturable: state.intent.?amount_capturable.orValue(state.intent.amount)
      amount: args.?amount_to_capture.orValue(vars.capturable)
      received: state.intent.?amount_received.orValue(0) + vars.amount
      # Some cards allow more than was authorized, as for a tip.
      most: >-
        state.charge == null ? vars.capturable : math.greatest(vars.capturable,
        coalesce(coalesce(coalesce(state.charge.?payment_method_details.orValue(null), {})
        .?card.orValue(null), {}).?overcapture.orValue(null), {}).?maximum_amount_capturable.orValue(0)
        - state.intent.?amount_received.orValue(0))
    rules:
      - require: state.intent != null
        reason: There is no such payment intent.
      - require: state.intent.status == 'requires_capture'
        reason: This payment intent is ${state.intent.status}, so there is nothing to capture.
      - block: vars.amount > vars.most
        reason: Only ${vars.most} can be captured.
      - *large_capture
      - hold: vars.amount > 0 && vars.amount <= constants.most_captured && vars.received > constants.most_captured
        reason: This makes ${vars.received} captured, and more than ${constants.most_captured} needs a person.
      - hold: vars.amount > vars.capturable
        reason: This is more than the ${vars.capturable} that the customer authorized, so it needs a person.
      - *shared_capture
    # Two shipments of one price look like a retry, so after five minutes a person decides.
    dedupe: {window: 24h, retry: 5m, then: hold}
    upstream_key: Idempotency-Key
    reconcile:
      read: GET /v1/payment_intents/${path.id}
      found: >-
        [response.body].filter(p, has(p.amount_received) && vars.amount > 0
        ? p.amount_received == vars.received : p.status == 'succeeded')
      state: {events: events('charge.captured'), any: any_event()}
      ours: *ours
    irreversible: A capture can only be refunded, and the fees stay.

  payout:
    match: POST /v1/payouts
    schema:
      type: object
      required: [amount, currency]
      properties:
        amount: {type: integer, minimum: 1}
        currency: {type: string}
    rules:
      - hold: true # Tune: such as args.amount > 10000
        reason: A payout of ${args.amount} ${args.currency} needs a person.
    dedupe:
      window: 24h
      key: [args.amount, args.currency.lowerAscii(), "args.?destination.orValue('default')"]
      retry: 5m
      then: hold
    upstream_key: Idempotency-Key
    reconcile:
      read: GET /v1/payouts?limit=100
      found: >-
        response.body.data.filter(p, p.amount == args.amount && !p.?automatic.orValue(false)
        && p.currency == args.currency.lowerAscii() && p.created >= response.not_before
        && (!has(args.destination) || p.destination == args.destination))
      pages: 2
      state: {events: events('payout.created'), any: any_event()}
      ours: *ours
    undo:
      when: response.body.?status.orValue('') == 'pending'
      send: POST /v1/payouts/${response.body.id}/cancel
    irreversible: A payout can be cancelled only while it is pending.

  transfer:
    match: POST /v1/transfers
    schema:
      type: object
      required: [amount, currency, destination]
      properties:
        amount: {type: integer, minimum: 1}
        currency: {type: string}
        destination: {type: string, minLength: 1}
    rules:
      - hold: true # Tune: such as args.amount > 10000
        reason: A transfer of ${args.amount} ${args.currency} to ${args.destination} needs a person.
    dedupe:
      window: 24h
      key: [args.amount, args.currency.lowerAscii(), args.destination]
      retry: 5m
      then: hold
    upstream_key: Idempotency-Key
    reconcile:
      read: GET /v1/transfers?destination=${args.destination}&limit=100
      found: >-
        response.body.data.filter(t, t.amount == args.amount
        && t.currency == args.currency.lowerAscii() && t.created >= response.not_before)
      pages: 2
      state: {events: events('transfer.created'), any: any_event()}
      ours: *ours
    undo:
      send: POST /v1/transfers/${response.body.id}/reversals
    irreversible: A transfer can be reversed only while the other account still has the money.

  # Stripe takes no key for these, so after a lost reply a person looks.
  delete:
    match: DELETE /{rest...}
    rules:
      - hold: true
        reason: Deleting /${path.rest} needs a person.
    dedupe: {window: 24h}
    irreversible: Stripe cannot restore what was deleted.

  preview_invoice:
    match: POST /v1/invoices/create_preview
    effect: read

  # A quote that commits to nothing, although Stripe bills for each one.
  calculate_tax:
    match: POST /v1/tax/calculations
    dedupe: false
    idempotent: true
    irreversible: A calculation changes nothing, and expires by itself.

  # Every other tool of Stripe's MCP server waits for a person, refunds too.
  read_tool:
    match: [mcp list_*, mcp search_*, mcp fetch_*, mcp retrieve_*, mcp get_*]
    effect: read

# Tune: the most that one agent does in a day with no person involved. If you let it make payouts or
# transfers alone, add a sum for those.
# An agent's name is its own claim, unless you serve with --require-auth.
limits:
  daily_refunds: {actions: [refund], sum: vars.amount, max: 500000, per: call.agent, window: 24h, then: hold}
  daily_captures:
    actions: [capture_charge, capture_payment_intent]
    sum: vars.amount
    max: 5000000
    per: call.agent
    window: 24h
    then: hold
  # Also counts the actions that you add.
  daily_writes: {max: 1000, per: call.agent, window: 24h, then: hold}
