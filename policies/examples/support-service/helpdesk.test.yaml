upstream:
  GET /tickets/T1: {status: open}

tests:
  a small credit is paid once:
    - {call: POST /credits, json: {ticket: T1, amount: 20}}
    - again: replayed
    - sent: {POST /credits: 1}

  a large credit needs a person:
    - {call: POST /credits, json: {ticket: T1, amount: 500}, expect: held, reason: needs a person}

  a ticket that changed since it was read is not closed:
    - call: GET /tickets/T1
    - edit: {GET /tickets/T1: {status: escalated}}
    - {call: PATCH /tickets/T1, json: {status: closed}, expect: stale}

  a day's credits and writes are bounded:
    - used: {daily_credits: 5000}
    - {call: POST /credits, json: {ticket: T1, amount: 1}, expect: held, fired: daily_credits}
    - used: {daily_writes: 10000}
    - {call: POST /notes, json: {ticket: T1, text: Hello}, expect: held, fired: daily_writes}
