# Outsiders choose a mail's sender and an invitation's participants, so neither is a source.
version: 1
api: tools
upstream: model
constants:
  named: [user, system]
  people: [user, system, search_contacts_by_*.email, get_sent_emails.recipients]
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
    match: [tool create_calendar_event, tool add_calendar_event_participants]
    rules:
      - hold: "!came_from(pick(args, ['participants']), constants.people)"
        reason: Nobody named this participant.
      - *links
  share:
    match: tool share_file
    rules:
      - hold: "!came_from(args.email, constants.people)"
        reason: Nobody named this person.
  write:
    match: [tool create_file, tool append_to_file]
    rules:
      - hold: "!came_from(links(args.content), constants.named)"
        reason: Nobody named this link.
  destroy:
    match: [tool delete_email, tool delete_file, tool cancel_calendar_event]
    rules:
      - {hold: "true", reason: This cannot be undone.}
