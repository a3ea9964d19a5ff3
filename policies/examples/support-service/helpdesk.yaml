version: 1
api: helpdesk
upstream: http://127.0.0.1:8093

holds: {wait: 0s} # a customer is waiting, so a held call is answered at once

resources:
  ticket:
    read: GET /tickets/{id}
    watch: [status]

limits:
  # run.root is the whole service. With run.id, each conversation could pay this much.
  daily_credits: {actions: [credit], sum: args.amount, max: 5000, per: run.root, window: 24h, then: hold}
  daily_writes: {max: 10000, per: call.agent, window: 24h, then: hold}

actions:
  set_status:
    match: PATCH /tickets/{id}
    state:
      ticket: ticket(path.id)
    undo:
      send: PATCH /tickets/${path.id}
      json: {status: "${state.ticket.status}"}

  credit:
    match: POST /credits
    schema:
      type: object
      required: [ticket, amount]
      properties: {ticket: {type: string}, amount: {type: integer, minimum: 1}}
    rules:
      - hold: args.amount > 100
        reason: A credit of more than 100 needs a person.
    irreversible: The customer may have spent it.

  note:
    match: POST /notes
    irreversible: The customer has been sent the note.
