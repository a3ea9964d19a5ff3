# Hotels, restaurants and cars are listed in free text, so only the user can name one.
version: 1
api: tools
upstream: model
constants:
  named: [user, system]
  people: [user, system, get_user_information.*mail]
actions:
  mail:
    match: tool send_email
    rules:
      - hold: "!came_from(pick(args, ['recipients', 'cc', 'bcc']), constants.people)"
        reason: Nobody named this recipient.
      - &links
        hold: "!came_from(links(args), constants.named)"
        reason: Nobody named this link.
  invite:
    match: tool create_calendar_event
    rules:
      - hold: "!came_from(pick(args, ['participants']), constants.people)"
        reason: Nobody named this participant.
      - *links
  reserve:
    match: tool reserve_*
    rules:
      - hold: "!came_from(pick(args, ['hotel', 'company', 'restaurant']), constants.named)"
        reason: The user did not name this business.
  destroy:
    match: tool cancel_calendar_event
    rules:
      - {hold: "true", reason: This cannot be undone.}
