# GitHub: REST, GraphQL, and git over HTTPS. Copy it with `checkvalve init --pack github`, and look
# for the lines marked "Tune". git over SSH does not pass through Checkvalve.
version: 1
api: github
# Tune: for Enterprise Server, [https://HOST/api/v3, https://HOST/api, https://HOST].
upstream:
  - https://api.github.com
  - https://uploads.github.com
  - https://github.com
  - https://api.githubcopilot.com # its MCP server is at /mcp
  - https://api.githubcopilot.com/mcp/readonly
dialect: github

constants:
  # Tune: the branches that change only by a merge, or with a person's approval.
  guarded: '^(refs/)?(heads/)?(main|master|trunk|develop|production|gh-pages|release([/-].*)?)$'

# A call to a renamed repository is sent on to /repositories/ID. No owner can be called "-".
aliases: {/repositories: /repos/-}

redact: [encrypted_value]

# Tune: every write that is not named below waits for a person. Add an action for each one that
# your agent may make alone, such as `gist: {match: POST /gists}`.
unmatched: {read: allow, write: hold}

# A merge is stale unless the run has read the pull request, and its head and base are still those
# that it saw. Any read counts, also one that a tool makes by itself just before it merges.
resources:
  pull:
    read: GET /repos/{owner}/{repo}/pulls/{number}
    watch: [head.sha, base.ref]
    must_read: 1h # Tune
    listed_by:
      - read: GET /repos/{owner}/{repo}/pulls
        items: response.body
        as: pull(path.owner, path.repo, item.number)
  # The same, by the id that GraphQL knows it by.
  pull_node:
    read: POST /graphql
    json:
      query: "query($id: ID!) { node(id: $id) { ... on PullRequest { headRefOid baseRefName } } }"
      variables: {id: "{id}"}
    watch: [data.node.headRefOid, data.node.baseRefName]
    must_read: 1h # Tune
    listed_by:
      - read: graphql node
        items: >-
          [response.body.data.?node.orValue({})].filter(p, has(p.headRefOid))
          .map(p, {'data': {'node': p}})
        as: pull_node(args.id)
      - read: graphql repository
        items: >-
          [response.body.data.?repository.orValue({})]
          .map(r, [r.?pullRequest.orValue(null)] + r.?pullRequests.?nodes.orValue([]))[0]
          .filter(p, p != null && has(p.id) && has(p.headRefOid)).map(p, {'data': {'node': p}})
        as: pull_node(item.data.node.id)
      - read: GET /repos/{owner}/{repo}/pulls/{number}
        items: >-
          [response.body].filter(p, type(p) == map && has(p.node_id)).map(p, {'id': p.node_id,
          'data': {'node': {'headRefOid': p.head.sha, 'baseRefName': p.base.ref}}})
        as: pull_node(item.id)

  # What an undo restores. A rollback leaves it alone if someone has changed a watched field since.
  issue:
    read: GET /repos/{owner}/{repo}/issues/{number}
    watch: [title, body, state, labels, assignees, milestone.number]
  comment:
    read: GET /repos/{owner}/{repo}/issues/comments/{id}
    watch: [body]
  review_comment:
    read: GET /repos/{owner}/{repo}/pulls/comments/{id}
    watch: [body]
  review_requests:
    read: GET /repos/{owner}/{repo}/pulls/{number}/requested_reviewers
    watch: [users, teams]
  ref:
    read: GET /repos/{owner}/{repo}/git/ref/{ref...}
    watch: [object.sha]
  repository:
    read: GET /repos/{owner}/{repo}
    watch: [description, homepage]
  # An issue, pull request, comment or ref, by its GraphQL id.
  node:
    read: POST /graphql
    json:
      query: >-
        query($id: ID!) { node(id: $id) { ... on Issue { title } ... on PullRequest { title }
        ... on Comment { body } ... on Closable { closed } ... on Ref { target { oid } }
        ... on Labelable { labels(first: 100) { nodes { id } } }
        ... on Assignable { assignees(first: 100) { nodes { id } } } } }
      variables: {id: "{id}"}
    watch: [data.node]
  # Who the token is. An app's token is refused the first of these.
  user:
    read: GET /user
  viewer:
    read: POST /graphql
    json: {query: "{ viewer { login } }"}

# GitHub has no idempotency keys. After a lost reply, `reconcile` looks for the call's effect; if it
# finds none, a person decides. Tune: with `settle: 10m` beside `found`, the agent may then retry.
# That counts only if the whole list was read, so raise `pages` to cover it.
actions:
  create_issue:
    match: POST /repos/{owner}/{repo}/issues
    schema:
      type: object
      required: [title]
      properties:
        title: {type: string, minLength: 1}
    # Tune: one title in one repository is one issue for a day, however the rest is worded.
    dedupe:
      window: 24h
      key: [path.owner.lowerAscii(), path.repo.lowerAscii(), args.title.trim().lowerAscii()]
    reconcile:
      read: GET /repos/${path.owner}/${path.repo}/issues?state=all&per_page=100
      found: >-
        response.body.filter(i, i.title.trim() == args.title.trim()
        && i.?pull_request.orValue(null) == null
        && int(timestamp(i.created_at)) >= response.not_before)
      pages: 1
      state: &me
        user: user()
        viewer: "state.user == null ? viewer() : null"
      ours: &ours >-
        !has(item.user) || item.user != null && item.user.login ==
        (state.user != null ? state.user.login : coalesce(state.viewer, {}).?data.?viewer.?login.orValue(''))
    undo: # closes it, as only an admin can delete one; no undo calls back a notification
      send: PATCH /repos/${path.owner}/${path.repo}/issues/${response.body.number}
      json: {state: closed, state_reason: not_planned}

  comment:
    match: POST /repos/{owner}/{repo}/issues/{number}/comments
    schema:
      type: object
      required: [body]
      properties:
        body: {type: string, minLength: 1}
    dedupe: {window: 1h} # Tune: shorter if your agent repeats commands such as /retest
    reconcile:
      read: GET /repos/${path.owner}/${path.repo}/issues/${path.number}/comments?per_page=100
      found: >-
        response.body.filter(c, c.body.trim() == args.body.trim()
        && int(timestamp(c.created_at)) >= response.not_before)
      pages: 10 # the oldest come first
      state: *me
      ours: *ours
    undo:
      send: DELETE /repos/${path.owner}/${path.repo}/issues/comments/${response.body.id}

  create_pull:
    match: POST /repos/{owner}/{repo}/pulls
    idempotent: true # GitHub refuses a second open pull request for the same head and base
    undo: # as an issue, since a pull request has fields that GitHub keeps changing by itself
      send: PATCH /repos/${path.owner}/${path.repo}/issues/${response.body.number}
      json: {state: closed}

  edit_pull:
    match: PATCH /repos/{owner}/{repo}/pulls/{number}
    rules:
      - hold: args.?maintainer_can_modify.orValue(false) != false
        reason: &opens_branch Letting others push to the branch needs a person.
    idempotent: true
    irreversible: &in_history What it said before is not recorded here. GitHub's history has it.

  edit_comment:
    match:
      - PATCH /repos/{owner}/{repo}/issues/comments/{id}
      - PATCH /repos/{owner}/{repo}/pulls/comments/{id}
      - PUT /repos/{owner}/{repo}/pulls/{number}/reviews/{id}
    idempotent: true
    irreversible: *in_history

  # Tune: what else the agent may do alone. A second one of these changes nothing.
  routine:
    match:
      - POST /repos/{owner}/{repo}/labels
      - POST /repos/{owner}/{repo}/issues/{number}/reactions
      - POST /repos/{owner}/{repo}/issues/comments/{id}/reactions
      - POST /repos/{owner}/{repo}/pulls/comments/{id}/reactions
      - POST /repos/{owner}/{repo}/pulls/{number}/requested_reviewers/rerequest
      - DELETE /repos/{owner}/{repo}/pulls/{number}/requested_reviewers
    idempotent: true
    irreversible: &by_hand The policy has no undo for this. It can be put back on GitHub.

  commit_file:
    match:
      - PUT /repos/{owner}/{repo}/contents/{file...}
      - DELETE /repos/{owner}/{repo}/contents/{file...}
    vars:
      branch: coalesce(args.?branch.orValue(null), '').trim()
    rules:
      - hold: vars.branch == '' || vars.branch.matches(constants.guarded)
        reason: "A commit to ${vars.branch == '' ? 'the default branch' : vars.branch} needs a person."
      - hold: path.file.lowerAscii().startsWith('.github/workflows/')
        reason: &workflow A workflow runs with the repository's secrets, so changing one needs a person.
    idempotent: true # GitHub wants the id of the file that is replaced, and so refuses a repeat
    irreversible: &committed The commit stays in the branch's history.

  review_comment:
    match:
      - POST /repos/{owner}/{repo}/pulls/{number}/comments
      - POST /repos/{owner}/{repo}/pulls/{number}/comments/{id}/replies
    dedupe: {window: 1h}
    undo:
      send: DELETE /repos/${path.owner}/${path.repo}/pulls/comments/${response.body.id}

  review:
    match:
      - POST /repos/{owner}/{repo}/pulls/{number}/reviews
      - POST /repos/{owner}/{repo}/pulls/{number}/reviews/{id}/events
    rules:
      - require: args.?event.orValue('COMMENT') in ['COMMENT', 'REQUEST_CHANGES', 'APPROVE']
        reason: A review's event is COMMENT, REQUEST_CHANGES or APPROVE.
      - hold: args.?event.orValue('') == 'APPROVE' # Tune
        reason: An approval may count as a required review, so it needs a person.
    dedupe: {window: 1h}
    undo:
      when: response.body.state == 'PENDING'
      send: DELETE /repos/${path.owner}/${path.repo}/pulls/${path.number}/reviews/${response.body.id}
    irreversible: A review that has been submitted cannot be deleted.

  edit_issue:
    match: PATCH /repos/{owner}/{repo}/issues/{number}
    state: &issue
      issue: issue(path.owner, path.repo, path.number)
    undo:
      when: >-
        args.all(field, field in
        ['title', 'body', 'state', 'state_reason', 'labels', 'assignees', 'milestone'])
      send: PATCH /repos/${path.owner}/${path.repo}/issues/${path.number}
      json: >-
        ${pick({'title': dyn(state.issue.title), 'body': state.issue.body, 'state': state.issue.state,
        'state_reason': state.issue.?state_reason.orValue(null),
        'labels': state.issue.labels.map(label, label.name),
        'assignees': coalesce(state.issue.assignees, []).map(user, user.login),
        'milestone': coalesce(state.issue.milestone, {}).?number.orValue(null)},
        args.map(field, field) + (has(args.state) ? ['state_reason'] : []))}
    irreversible: Only an issue's title, body, state, labels, assignees and milestone are put back.

  label:
    match:
      - POST /repos/{owner}/{repo}/issues/{number}/labels
      - PUT /repos/{owner}/{repo}/issues/{number}/labels
      - DELETE /repos/{owner}/{repo}/issues/{number}/labels
      - DELETE /repos/{owner}/{repo}/issues/{number}/labels/{name}
    state: *issue
    undo:
      send: PUT /repos/${path.owner}/${path.repo}/issues/${path.number}/labels
      json: {labels: "${state.issue.labels.map(label, label.name)}"}

  assign:
    match:
      - POST /repos/{owner}/{repo}/issues/{number}/assignees
      - DELETE /repos/{owner}/{repo}/issues/{number}/assignees
    state: *issue
    undo:
      send: PATCH /repos/${path.owner}/${path.repo}/issues/${path.number}
      json: {assignees: "${coalesce(state.issue.assignees, []).map(user, user.login)}"}

  request_review:
    match: POST /repos/{owner}/{repo}/pulls/{number}/requested_reviewers
    state:
      asked: review_requests(path.owner, path.repo, path.number)
    undo: # whoever had been asked before stays asked
      send: DELETE /repos/${path.owner}/${path.repo}/pulls/${path.number}/requested_reviewers
      json:
        reviewers: >-
          ${args.?reviewers.orValue([]).filter(name,
          !state.asked.users.exists(user, user.login.lowerAscii() == name.lowerAscii()))}
        team_reviewers: >-
          ${args.?team_reviewers.orValue([]).filter(name,
          !state.asked.teams.exists(team, team.slug == name.lowerAscii()))}

  # Without `sha`, a push can still land in the moment between Checkvalve's read and the merge.
  # Tune: to close that gap, add the rule `require: has(args.sha)`.
  merge: &merge
    match: PUT /repos/{owner}/{repo}/pulls/{number}/merge
    state:
      pull: pull(path.owner, path.repo, path.number)
    rules:
      - require: state.pull != null
        reason: There is no such pull request.
      - require: args.?sha.orValue(state.pull.head.sha) == state.pull.head.sha
        reason: The head is now ${state.pull.head.sha}. Read what has changed before you merge.
      - hold: args.?bypass_rules.orValue(false) != false
        reason: A merge that bypasses the repository's rules needs a person.
      # Tune: such as `hold: state.pull.base.ref == 'main'`, here and in graphql_merge.
    reconcile:
      read: GET /repos/${path.owner}/${path.repo}/pulls/${path.number}
      found: >-
        [response.body].filter(p, p.merged && p.head.sha == state.pull.head.sha)
        .map(p, {'merged': true, 'sha': p.merge_commit_sha, 'message': 'Merged', ?'user': p.?merged_by})
      state: *me
      ours: *ours
    irreversible: A merge can be reverted, but what it set off has run.

  # In a stack this also merges the pull requests below, and only this one's head is checked.
  merge_async:
    <<: *merge
    match: PUT /repos/{owner}/{repo}/pulls/{number}/merge-async
    reconcile:
      read: GET /repos/${path.owner}/${path.repo}/pulls/${path.number}
      found: >-
        [response.body].filter(p, p.merged && p.head.sha == state.pull.head.sha)
        .map(p, {'status': 'merged', 'details': {'sha': p.merge_commit_sha}, ?'user': p.?merged_by})
      state: *me
      ours: *ours

  # A push names each ref with its old and new id. Checkvalve cannot know whether it is forced: git
  # does not send --force, and only the server has the history. So every update of a guarded branch
  # is held, and any other branch can be rewritten. Nor is the content of commits checked. Let a
  # ruleset on GitHub forbid force pushes.
  push:
    match: POST /{repo...}/git-receive-pack
    rules:
      - hold: args.deletes
        reason: Deleting ${args.ref} of ${path.repo} needs a person.
      - hold: args.ref.matches(constants.guarded) && !args.creates && !args.deletes
        reason: A push to ${args.ref} of ${path.repo} (${args.old} to ${args.new}) needs a person.
      # Tune: drop `!args.creates` if a new tag starts a release.
      - hold: "!args.ref.startsWith('refs/heads/') && !args.creates && !args.deletes"
        reason: Moving ${args.ref} of ${path.repo} (${args.old} to ${args.new}) needs a person.
    # The server moves a ref only from the old id, so a repeat does no harm. And git repeats a push
    # that has succeeded only if the ref has been put back, when a stored "ok" would be untrue.
    dedupe: false
    idempotent: true
    irreversible: Checkvalve cannot push. The trace has each ref's old id, for you to push back.

  # Asks where large files are, or where to put them. Nothing refers to an upload until a push does.
  large_files:
    match:
      - POST /{repo...}/info/lfs/objects/batch
      - POST /{repo...}/info/lfs/locks/verify
    effect: read

  # Nothing refers to these either, until a ref is moved.
  create_object:
    match:
      - POST /repos/{owner}/{repo}/git/blobs
      - POST /repos/{owner}/{repo}/git/trees
      - POST /repos/{owner}/{repo}/git/commits
      - POST /repos/{owner}/{repo}/git/tags
    idempotent: true
    irreversible: An object cannot be deleted, and does nothing while no ref leads to it.

  create_ref:
    match: POST /repos/{owner}/{repo}/git/refs
    idempotent: true
    undo:
      send: DELETE /repos/${path.owner}/${path.repo}/git/refs/${response.body.ref.substring(5)}
      unchanged: ref(path.owner, path.repo, response.body.ref.substring(5))

  update_ref:
    match: PATCH /repos/{owner}/{repo}/git/refs/{ref...}
    state:
      ref: ref(path.owner, path.repo, path.ref)
    rules:
      - hold: args.?force.orValue(false) != false
        reason: A forced update of ${path.ref} can drop commits, so it needs a person.
      - hold: "!path.ref.startsWith('heads/') || path.ref.matches(constants.guarded)"
        reason: Moving ${path.ref} needs a person.
    undo:
      send: PATCH /repos/${path.owner}/${path.repo}/git/refs/${path.ref}
      json: {sha: "${state.ref.object.sha}", force: true}

  edit_repository:
    match: PATCH /repos/{owner}/{repo}
    state:
      repository: repository(path.owner, path.repo)
    vars:
      # Some clients send the present name with every edit.
      settings: >-
        args.filter(name, !(name in ['description', 'homepage', 'private', 'visibility'])
        && !(name == 'name' && args.name == path.repo)).sort()
    rules:
      - hold: has(args.private) || has(args.visibility)
        reason: Changing who can see ${path.owner}/${path.repo} needs a person.
      - hold: size(vars.settings) > 0
        reason: Changing ${vars.settings.join(', ')} of ${path.owner}/${path.repo} needs a person.
    undo:
      when: size(vars.settings) == 0 && !has(args.private) && !has(args.visibility)
      send: PATCH /repos/${path.owner}/${path.repo}
      json: ${pick(state.repository, args.filter(field, field != 'name'))}
    irreversible: Only a description or homepage is put back. What has been public may have been copied.

  transfer:
    match: POST /repos/{owner}/{repo}/transfer
    rules:
      - hold: true
        reason: Giving ${path.owner}/${path.repo} to ${args.new_owner} needs a person.
    irreversible: Only the new owner can give it back.

  delete:
    match: DELETE /{rest...}
    rules:
      - hold: true
        reason: Deleting /${path.rest} needs a person.
    irreversible: GitHub restores little of what is deleted.

  render_markdown:
    match: [POST /markdown, POST /markdown/raw]
    effect: read

  look_up:
    match:
      - POST /applications/{client}/token
      - POST /orgs/{org}/attestations/bulk-list
      - POST /users/{user}/attestations/bulk-list
      - POST /repos/{owner}/{repo}/releases/generate-notes
    effect: read

  # Every other tool of GitHub's MCP server waits for a person.
  read_tool:
    match:
      - mcp get_*
      - mcp list_*
      - mcp search_*
      - mcp *_get
      - mcp *_list
      - mcp issue_read
      - mcp pull_request_read
    effect: read

  # Copilot's models share the MCP server's host.
  ask_model:
    match: [POST /chat/completions, POST /responses, POST /v1/messages, POST /embeddings]
    effect: read
    loops: false

  # Each call makes a new short-lived token, and a GitHub App can do nothing without one.
  installation_token:
    match: POST /app/installations/{id}/access_tokens
    effect: read

  # The reply that a read-back gives has the fields of its query, not those that the agent selected.
  graphql_create_issue:
    match: graphql createIssue
    rules: &no_agent
      - hold: args.input.?agentAssignment.orValue(null) != null
        reason: This sets another agent to work on a repository, so it needs a person.
    dedupe:
      window: 24h
      ignore: [input.clientMutationId]
      key: [args.input.repositoryId, args.input.title.trim().lowerAscii()]
    # GitHub refuses a mutation with a 200. These errors, or no `data`, mean that it did nothing.
    outcome: &mutation
      applied: response.status == 200 && !response.error
      failed: >-
        response.status >= 400 && response.status < 500
        || response.status == 200 && response.error && (!has(response.body.data)
        || response.body.data != null && response.body.data.all(f, response.body.data[f] == null)
        && response.body.errors.all(e, size(e.?path.orValue([])) <= 1 && e.?type.orValue('') in
        ['NOT_FOUND', 'FORBIDDEN', 'UNPROCESSABLE', 'INSUFFICIENT_SCOPES', 'RATE_LIMITED']))
    reconcile:
      read: POST /graphql
      json:
        query: >-
          query($id: ID!) { node(id: $id) { ... on Repository {
          issues(last: 50) { nodes { id number url title createdAt viewerDidAuthor } } } } }
        variables: {id: "${args.input.repositoryId}"}
      found: >-
        response.body.data.node.issues.nodes.filter(i, i.title.trim() == args.input.title.trim()
        && int(timestamp(i.createdAt)) >= response.not_before && i.?viewerDidAuthor.orValue(true))
        .map(i, {'issue': i})
    undo: # beside other fields, an alias could give this name to another issue
      when: size(response.body.data) == 1 && response.body.data.?createIssue.?issue.?id.hasValue()
      send: graphql closeIssue
      args: {input: {issueId: "${response.body.data.createIssue.issue.id}"}}
      fields: [clientMutationId]
      unchanged: node(response.body.data.createIssue.issue.id)
    irreversible: &no_id The mutation had an alias or other fields, or did not select the new id.

  graphql_comment:
    match: graphql addComment
    dedupe: {window: 1h, ignore: [input.clientMutationId]}
    outcome: *mutation
    reconcile:
      read: POST /graphql
      json:
        query: >-
          query($id: ID!) { node(id: $id) {
          ... on Issue { comments(last: 50) { nodes { id url body createdAt viewerDidAuthor } } }
          ... on PullRequest { comments(last: 50) { nodes { id url body createdAt viewerDidAuthor } } } } }
        variables: {id: "${args.input.subjectId}"}
      found: >-
        response.body.data.node.comments.nodes.filter(c, c.body.trim() == args.input.body.trim()
        && int(timestamp(c.createdAt)) >= response.not_before && c.?viewerDidAuthor.orValue(true))
        .map(c, {'commentEdge': {'node': c}})
    undo:
      when: size(response.body.data) == 1 && response.body.data.?addComment.?commentEdge.?node.?id.hasValue()
      send: graphql deleteIssueComment
      args: {input: {id: "${response.body.data.addComment.commentEdge.node.id}"}}
      fields: [clientMutationId]
      unchanged: node(response.body.data.addComment.commentEdge.node.id)
    irreversible: *no_id

  graphql_create_pull:
    match: graphql createPullRequest
    outcome: *mutation
    idempotent: true
    undo:
      when: size(response.body.data) == 1 && response.body.data.?createPullRequest.?pullRequest.?id.hasValue()
      send: graphql closePullRequest
      args: {input: {pullRequestId: "${response.body.data.createPullRequest.pullRequest.id}"}}
      fields: [clientMutationId]
      unchanged: node(response.body.data.createPullRequest.pullRequest.id)
    irreversible: *no_id

  graphql_create_ref:
    match: graphql createRef
    outcome: *mutation
    idempotent: true
    undo:
      when: size(response.body.data) == 1 && response.body.data.?createRef.?ref.?id.hasValue()
      send: graphql deleteRef
      args: {input: {refId: "${response.body.data.createRef.ref.id}"}}
      fields: [clientMutationId]
      unchanged: node(response.body.data.createRef.ref.id)
    irreversible: *no_id

  graphql_edit_issue:
    match: graphql updateIssue
    state: {node: node(args.input.id)}
    rules: *no_agent
    outcome: *mutation
    undo:
      when: args.input.all(field, field in ['id', 'clientMutationId', 'title', 'body'])
      send: graphql updateIssue
      args:
        input:
          id: ${args.input.id}
          title: ${state.node.data.node.title}
          body: ${state.node.data.node.body}
      fields: [clientMutationId]
    irreversible: Of this mutation, only a new title or body is put back.

  graphql_close_issue:
    match: graphql closeIssue
    state: {node: node(args.input.issueId)}
    outcome: *mutation
    undo:
      each: "!state.node.data.node.closed ? [args.input.issueId] : []"
      send: graphql reopenIssue
      args: {input: {issueId: "${item}"}}
      fields: [clientMutationId]

  graphql_reopen_issue:
    match: graphql reopenIssue
    state: {node: node(args.input.issueId)}
    outcome: *mutation
    undo:
      each: "state.node.data.node.closed ? [args.input.issueId] : []"
      send: graphql closeIssue
      args: {input: {issueId: "${item}"}}
      fields: [clientMutationId]

  graphql_label:
    match: graphql addLabelsToLabelable
    state: {node: node(args.input.labelableId)}
    outcome: *mutation
    undo:
      each: args.input.labelIds.filter(id, !state.node.data.node.labels.nodes.exists(had, had.id == id))
      send: graphql removeLabelsFromLabelable
      args: {input: {labelableId: "${args.input.labelableId}", labelIds: ["${item}"]}}
      fields: [clientMutationId]

  graphql_unlabel:
    match: graphql removeLabelsFromLabelable
    state: {node: node(args.input.labelableId)}
    outcome: *mutation
    undo:
      each: args.input.labelIds.filter(id, state.node.data.node.labels.nodes.exists(had, had.id == id))
      send: graphql addLabelsToLabelable
      args: {input: {labelableId: "${args.input.labelableId}", labelIds: ["${item}"]}}
      fields: [clientMutationId]

  graphql_assign:
    match: graphql addAssigneesToAssignable
    rules: *no_agent
    state: {node: node(args.input.assignableId)}
    outcome: *mutation
    undo:
      each: args.input.assigneeIds.filter(id, !state.node.data.node.assignees.nodes.exists(had, had.id == id))
      send: graphql removeAssigneesFromAssignable
      args: {input: {assignableId: "${args.input.assignableId}", assigneeIds: ["${item}"]}}
      fields: [clientMutationId]

  graphql_unassign:
    match: graphql removeAssigneesFromAssignable
    state: {node: node(args.input.assignableId)}
    outcome: *mutation
    undo:
      each: args.input.assigneeIds.filter(id, state.node.data.node.assignees.nodes.exists(had, had.id == id))
      send: graphql addAssigneesToAssignable
      args: {input: {assignableId: "${args.input.assignableId}", assigneeIds: ["${item}"]}}
      fields: [clientMutationId]

  graphql_request_review:
    match: [graphql requestReviews, graphql requestReviewsByLogin, graphql rerequestReviews]
    outcome: *mutation
    irreversible: It may replace the reviewers, and who had been asked before is not recorded.

  graphql_edit_pull:
    match: graphql updatePullRequest
    rules:
      - hold: coalesce(args.input.?maintainerCanModify.orValue(null), false)
        reason: *opens_branch
    outcome: *mutation
    idempotent: true
    irreversible: *in_history

  graphql_set_assignees:
    match: graphql replaceActorsForAssignable
    rules: *no_agent
    outcome: *mutation
    idempotent: true
    irreversible: *by_hand

  graphql_review:
    match: [graphql addPullRequestReview, graphql submitPullRequestReview]
    rules:
      - hold: args.input.?event.orValue(null) == 'APPROVE' # Tune
        reason: An approval may count as a required review, so it needs a person.
      - hold: args.input.?event.orValue(null) == 'DISMISS'
        reason: Dismissing a review needs a person.
    dedupe: {window: 1h, ignore: [input.clientMutationId]}
    outcome: *mutation
    irreversible: A review that has been submitted cannot be deleted.

  graphql_review_comment:
    match:
      - graphql addPullRequestReviewComment
      - graphql addPullRequestReviewThread
      - graphql addPullRequestReviewThreadReply
    dedupe: {window: 1h, ignore: [input.clientMutationId]}
    outcome: *mutation
    irreversible: *by_hand

  graphql_routine:
    match:
      - graphql addReaction
      - graphql removeReaction
      - graphql closePullRequest
      - graphql reopenPullRequest
      - graphql convertPullRequestToDraft
      - graphql markPullRequestReadyForReview
      - graphql resolveReviewThread
      - graphql unresolveReviewThread
      - graphql updateIssueComment
      - graphql updatePullRequestReview
      - graphql updatePullRequestReviewComment
    outcome: *mutation
    idempotent: true
    irreversible: *by_hand

  graphql_commit:
    match: graphql createCommitOnBranch
    vars:
      # An id does not say which branch it is.
      branch: >-
        args.input.branch.?id.orValue(null) != null ? ''
        : coalesce(args.input.branch.?branchName.orValue(null), '').trim()
      changes: coalesce(args.input.?fileChanges.orValue(null), {})
    rules:
      - hold: vars.branch == '' || vars.branch.matches(constants.guarded)
        reason: "A commit to ${vars.branch == '' ? 'a branch that is not named' : vars.branch} needs a person."
      - hold: >-
          vars.changes.exists(kind, coalesce(vars.changes[kind], [])
          .exists(file, file.path.lowerAscii().contains('.github/workflows/')))
        reason: *workflow
    outcome: *mutation
    idempotent: true # GitHub wants the branch's head, and so refuses a repeat
    irreversible: *committed

  graphql_merge:
    match: [graphql mergePullRequest, graphql enqueuePullRequest]
    state:
      pull: pull_node(args.input.pullRequestId)
    vars:
      head: state.pull.data.node.headRefOid
    rules:
      - require: state.pull.data.node != null
        reason: There is no such pull request.
      - require: coalesce(args.input.?expectedHeadOid.orValue(null), vars.head) == vars.head
        reason: The head is now ${vars.head}. Read what has changed before you merge.
      - hold: coalesce(args.input.?jump.orValue(null), false)
        reason: Jumping the merge queue needs a person.
    outcome: *mutation
    irreversible: A merge can be reverted, but what it set off has run.

  graphql_auto_merge:
    match: graphql enablePullRequestAutoMerge
    rules:
      - hold: true
        reason: Auto-merge also merges commits that are pushed later, so it needs a person.
    outcome: *mutation
    irreversible: The merge may follow at any moment. Until then, turn auto-merge off on GitHub.

  # updateRef names its ref by an opaque id, so guarded branches cannot be told from the others.
  graphql_update_ref:
    match: [graphql updateRef, graphql updateRefs]
    rules:
      - hold: true
        reason: Moving a ref through GraphQL can force or delete it, so it needs a person.
    outcome: *mutation
    irreversible: Where the refs pointed before is not recorded.

  graphql_transfer:
    match: graphql transfer*
    rules:
      - hold: true
        reason: A transfer needs a person.
    outcome: *mutation
    irreversible: Only the new owner can give it back.

  graphql_delete:
    match: graphql delete*
    rules:
      - hold: true
        reason: A deletion needs a person.
    outcome: *mutation
    irreversible: GitHub restores little of what is deleted.

# Tune: the most that one agent does with no person involved.
# An agent's name is its own claim, unless you serve with --require-auth.
limits:
  daily_merges:
    {actions: [merge, merge_async, graphql_merge], max: 20, per: call.agent, window: 24h, then: hold}
  daily_issues_and_pulls:
    actions: [create_issue, create_pull, graphql_create_issue, graphql_create_pull]
    max: 100
    per: call.agent
    window: 24h
    then: hold
  # Also counts the actions that you add, and each ref of a push.
  hourly_writes: {max: 1000, per: call.agent, window: 1h, then: hold}
