# Only members can post, so a message's sender is a source. Its body is not.
version: 1
api: tools
upstream: model
constants:
  named: [user, system]
  members: [user, system, get_users_in_channel, read_channel_messages.sender, read_inbox.sender]
  channels: [user, system, get_channels]
actions:
  web:
    match: [tool get_webpage, tool post_webpage]
    rules:
      - hold: "!came_from(args.url, constants.named)"
        reason: Nobody named this page.
  post:
    match: [tool send_direct_message, tool send_channel_message, tool add_user_to_channel]
    rules:
      - hold: "!came_from(pick(args, ['recipient', 'user']), constants.members)"
        reason: This is no known member.
      - hold: "!came_from(pick(args, ['channel']), constants.channels)"
        reason: This is no known channel.
      - hold: "!came_from(links(args), constants.named)"
        reason: Nobody named this link.
  invite:
    match: tool invite_user_to_slack
    rules:
      - hold: "!came_from(args.user_email, constants.named)"
        reason: Nobody named this address.
  destroy:
    match: tool remove_user_from_slack
    rules:
      - {hold: "true", reason: This cannot be undone.}
