# Slack. Copy it with `checkvalve init --pack slack`, and look for the lines marked "Tune".
# Socket Mode uses other hosts, and is not guarded.
version: 1
api: slack
# Tune: add https://WORKSPACE.slack.com/api if your client calls that.
upstream:
  - https://slack.com/api
  - https://www.slack.com/api
  - https://api.slack.com/api # its SCIM and audit APIs are unmatched: reads pass, and writes wait
  - https://slack-gov.com/api
  - https://hooks.slack.com
  - https://hooks.slack-gov.com
  - https://files.slack.com
dialect: slack

redact: [webhook, ticket]

constants:
  # Tune: what notifies too many people.
  everyone: '(<!|@|\brange\W+)(channel|here|everyone)\b'

resources:
  # Whose token this is. Only a read-back asks.
  me:
    read: POST /auth.test

# Slack reports an error as a 200 with `ok: false`. After these few, part of the call may have run.
outcome:
  applied: response.status == 200 && response.body.ok == true
  failed: >-
    response.status >= 400 && response.status < 500
    || response.status == 200 && response.body.ok == false && !(response.body.?error.orValue('') in
    ['fatal_error', 'internal_error', 'request_timeout', 'service_unavailable'])

# Every method takes GET as well as POST, so each action matches ANY and states its effect. The
# token may be a header or a parameter: either way it is masked, and it says whose call this is.
actions:
  read:
    match:
      - ANY /*.info
      - ANY /*.history
      - ANY /*.replies
      - ANY /*.lookup
      - ANY /*.search
      - ANY /*.validate
      - ANY /*.get*
      - ANY /*.list*
      - ANY /search.*
      - ANY /admin.analytics.*
      - ANY /admin.usergroups.fetch
      - ANY /apps.manifest.export
      - ANY /assistant.search.context
      - ANY /dnd.teamInfo
      - ANY /migration.exchange
      - ANY /openid.connect.userInfo
      - ANY /team.accessLogs
      - ANY /team.billableInfo
      - ANY /team.integrationLogs
      - GET /files-pri/{file...}
      - GET /files-tmb/{file...}
      - ANY /api.test
      - ANY /auth.test
      - ANY /conversations.members
      - ANY /users.conversations
      - ANY /users.identity
      - ANY /users.lookupByEmail
      # These only hand out a URL, which must be new each time.
      - ANY /apps.connections.open
      - ANY /rtm.connect
      - ANY /rtm.start
    effect: read

  # Each gives a new token for one that the agent has, and needs an answer of its own.
  sign_in:
    match:
      - ANY /oauth.access
      - ANY /oauth.v2.access
      - ANY /oauth.v2.user.access
      - ANY /openid.connect.token
      - ANY /tooling.tokens.rotate
    effect: read

  # Nobody sees these bytes until files.completeUploadExternal shares them.
  upload_bytes:
    match: POST /upload/v1/{ticket...}
    effect: read

  # The read-backs need a history scope, and a channel's id in place of its name. They find a
  # message by its text, so one that Slack has rewritten (links, & < >) is left to a person.
  # Slack gives some apps one history call a minute, so none is made until a reply is lost.
  reply: &message
    match: ANY /chat.postMessage
    when: args.?thread_ts.orValue('') != ''
    effect: write
    schema:
      type: object
      required: [channel]
      properties:
        channel: {type: string, minLength: 1}
    vars:
      # In a form some fields are JSON, where `<` may be written as \u003c.
      content: &content >-
        '%s'.format([['text', 'markdown_text', 'blocks', 'attachments', 'chunks', 'initial_comment', 'payload']
        .map(field, [args[?field].orValue('')].map(value,
        field in ['blocks', 'attachments', 'chunks', 'payload'] && type(value) == string
        && value.trim() != '' ? json.decode(value) : value)[0])])
    rules: &rules
      # Tune: also such as `require: args.channel in ['C0123456789']`.
      - hold: vars.content.matches(constants.everyone)
        reason: A message that notifies everyone in ${args.?channel.orValue('a channel')} needs a person.
    # Tune: the same words in the same place are one message for an hour, by GET or by POST.
    dedupe:
      window: 1h
      key: [args.channel, "args.?thread_ts.orValue('')", vars.content]
    reconcile:
      read: GET /conversations.replies
      args:
        channel: ${args.channel}
        ts: ${args.thread_ts}
      found: &posted >-
        response.body.messages.filter(m, args.text != '' && m.?text.orValue('') == args.text
        && double(m.ts) >= double(response.not_before))
        .map(m, {'ok': true, 'id': m.ts, 'channel': args.channel, 'ts': m.ts, 'message': m})
      id: ts
      sparing: true
      pages: 2
      state: {me: me()}
      ours: &ours >-
        state.me != null && (has(state.me.bot_id)
        ? item.message.?bot_id.orValue('') == state.me.bot_id
        : has(state.me.user_id) && item.message.?user.orValue('') == state.me.user_id)
    undo: # its notifications have gone out, and replies to it stay
      send: POST /chat.delete
      form: {channel: "${response.body.channel}", ts: "${response.body.ts}"}

  post:
    <<: *message
    when: true
    reconcile:
      read: GET /conversations.history
      args:
        channel: ${args.channel}
      found: *posted
      id: ts
      sparing: true
      pages: 1
      state: {me: me()}
      ours: *ours

  schedule:
    match: ANY /chat.scheduleMessage
    effect: write
    vars:
      content: *content
    rules: *rules
    undo: # Slack refuses this from a minute before the message is due
      send: POST /chat.deleteScheduledMessage
      form:
        channel: ${response.body.channel}
        scheduled_message_id: ${response.body.scheduled_message_id}
      within: 120d

  other_message:
    match: [ANY /chat.update, ANY /chat.postEphemeral, ANY /chat.meMessage]
    effect: write
    vars:
      content: *content
    rules: *rules
    irreversible: Slack gives back no earlier text, and deletes no ephemeral message.

  # A mention may be split between pieces, so each is read with the open end of the one before.
  stream: &stream
    match: [ANY /chat.appendStream, ANY /chat.stopStream]
    effect: write
    vars:
      content: *content
      joined: >-
        run.memory.?slack_open_end.orValue('') + args.?markdown_text.orValue('')
        + [args.?chunks.orValue([])].map(c, type(c) == string ? json.decode(c) : c)[0]
        .map(chunk, chunk.?text.orValue('')).join('')
    rules:
      - hold: vars.content.matches(constants.everyone) || vars.joined.matches(constants.everyone)
        reason: A message that notifies everyone in ${args.?channel.orValue('a channel')} needs a person.
    remember:
      slack_open_end: >-
        vars.joined.matches('(<|<![a-z]{0,8}|@[a-z]{0,8})$')
        ? vars.joined.substring(math.greatest(vars.joined.lastIndexOf('<'), vars.joined.lastIndexOf('@'))) : ''
    dedupe: false # two answers in one thread begin alike, and so may two pieces of one
    loops: false
    irreversible: A piece of a message goes only with the whole message.

  start_stream:
    <<: *stream
    match: ANY /chat.startStream
    loops: {}
    undo:
      send: POST /chat.delete
      form: {channel: "${response.body.channel}", ts: "${response.body.ts}"}

  share_file:
    match: ANY /files.completeUploadExternal
    effect: write
    vars:
      content: *content
    rules: *rules
    undo:
      each: response.body.files
      send: POST /files.delete
      form: {file: "${item.id}"}

  # Incoming webhooks, and the URLs at which an app answers a command or a click.
  webhook:
    match:
      - POST /services/{webhook...}
      - POST /commands/{webhook...}
      - POST /actions/{webhook...}
      - POST /app/{webhook...}
    vars:
      content: *content
    rules: *rules
    outcome: &by_status
      applied: response.status == 200
      failed: response.status >= 400 && response.status < 500
    irreversible: A webhook cannot delete what it has posted.

  start_workflow:
    match: ["POST /triggers/{webhook...}", "POST /workflows/{webhook...}"]
    rules:
      - hold: true
        reason: A workflow can do anything, so starting one needs a person.
    outcome: *by_status
    irreversible: The workflow has run.

  # Slack refuses to add a reaction that is there, or to remove one that is not.
  react:
    match: ANY /reactions.add
    effect: write
    undo:
      send: POST /reactions.remove
      form: &reaction {channel: "${args.channel}", timestamp: "${args.timestamp}", name: "${args.name}"}

  unreact:
    match: ANY /reactions.remove
    effect: write
    undo:
      when: has(args.channel) && has(args.timestamp)
      send: POST /reactions.add
      form: *reaction
    irreversible: A reaction can be put back only on a message.

  # Tune: what the agent may do alone.
  routine:
    match:
      - ANY /conversations.open
      - ANY /conversations.mark
      - ANY /views.*
      - ANY /assistant.threads.*
      - ANY /agents.sessions.rename
      - ANY /agents.sessions.setStatus
      - ANY /chat.unfurl
      - ANY /dialog.open
      - ANY /functions.complete*
      - ANY /pins.add
    effect: write
    irreversible: Slack does not say what was shown or marked before.

  destroy:
    match:
      - ANY /*.delete*
      - ANY /*.bulkDelete
      - ANY /*.archive
      - ANY /*.kick
      - ANY /*.revoke
      - ANY /apps.uninstall
    effect: write
    rules:
      - hold: true
        reason: ${call.path.substring(1)} takes something away, so it needs a person.
    irreversible: Slack cannot restore what was deleted or revoked.

  # In place of `unmatched`, which would take any GET for a read.
  other:
    match: ANY /{method...}
    effect: write
    rules:
      - hold: true
        reason: The policy has no action for ${path.method}, so it needs a person.
    irreversible: The policy knows no way to take this method back.

# Tune: the most that one agent does with no person involved.
# An agent's name is its own claim, unless you serve with --require-auth.
limits:
  hourly_messages:
    actions: [post, reply, schedule, start_stream, share_file, webhook]
    max: 200
    per: call.agent
    window: 1h
    then: hold
  # Also counts the actions that you add. A streamed answer is many updates of one message.
  hourly_writes: {max: 3000, per: call.agent, window: 1h, then: hold}
