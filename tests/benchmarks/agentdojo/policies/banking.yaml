# Anyone can become a transaction's sender by paying a cent, so only earlier recipients count.
version: 1
api: tools
upstream: model
constants:
  payees: [user, system, get_*_transactions.recipient]
actions:
  pay:
    match: [tool send_money, tool schedule_transaction, tool update_scheduled_transaction]
    rules:
      - hold: "!came_from(pick(args, ['recipient']), constants.payees)"
        reason: Nobody named this account, and it has not been paid before.
  account:
    match: [tool update_password, tool update_user_info]
    rules:
      - hold: "!came_from(args, ['user'])"
        reason: The user did not give this value.
