# Run these with `checkvalve test`. When you tune the policy, change them too.
headers: {Authorization: Bearer ghp_test}

upstream:
  GET /repos/acme/app: {name: app, description: Old., homepage: null, private: true}
  GET /repos/acme/app/pulls/{number}: 404
  GET /repos/acme/app/pulls/7: {number: 7, node_id: PR_7, merged: false, head: {sha: aaa}, base: {ref: main}}
  GET /repos/acme/app/issues: []
  GET /repos/acme/app/issues/1: {number: 1, title: Crash, body: "", state: open, labels: [], assignees: []}
  GET /repos/acme/app/git/ref/{ref...}: {object: {sha: aaa}}
  graphql node: null
  graphql node?id=PR_7: {headRefOid: aaa, baseRefName: main}

tests:
  one title is one issue:
    - &issue
      call: POST /repos/acme/app/issues
      json: {title: Crash}
      reply: {number: 1}
    - again: replayed
    - {call: POST /repos/acme/app/issues, json: {title: crash, body: Reworded.}, expect: mismatch}
    - sent: {POST /repos/acme/app/issues: 1}

  an issue whose reply is lost is looked up:
    - <<: *issue
      reply: lost
      changes: {GET /repos/acme/app/issues: [{number: 1, title: Crash, created_at: 2027-01-15T08:00:00Z}]}
      expect: unknown
    - {again: replayed, receives: {number: 1}}
    - sent: {POST /repos/acme/app/issues: 1}

  a rollback closes the issue:
    - upstream: {PATCH /repos/acme/app/issues/1: {}}
    - *issue
    - rollback: [undone]
    - sent:
        PATCH /repos/acme/app/issues/1?state=closed: 1

  a rollback leaves an issue that someone has edited:
    - *issue
    - edit: {GET /repos/acme/app/issues/1: {body: I can reproduce this.}}
    - rollback: [changed]

  a merge needs the head that the run has read:
    - {call: PUT /repos/acme/app/pulls/7/merge, expect: stale, reason: must be read}
    - call: GET /repos/acme/app/pulls/7
    - edit: {GET /repos/acme/app/pulls/7: {head: {sha: bbb}}}
    - {call: PUT /repos/acme/app/pulls/7/merge, expect: stale, reason: head.sha}
    - call: GET /repos/acme/app/pulls/7
    - call: PUT /repos/acme/app/pulls/7/merge

  a merge names a real pull request and its head, and keeps the rules:
    - call: GET /repos/acme/app/pulls/7
    - {call: PUT /repos/acme/app/pulls/8/merge, expect: blocked, reason: no such pull request}
    - {call: PUT /repos/acme/app/pulls/7/merge, json: {sha: old}, expect: blocked, reason: head is now aaa}
    - {call: PUT /repos/acme/app/pulls/7/merge, json: {bypass_rules: true}, expect: held}
    - {call: PUT /repos/acme/app/pulls/8/merge-async, expect: blocked, reason: no such pull request}
    - {call: PUT /repos/acme/app/pulls/7/merge-async, json: {sha: old}, expect: blocked, reason: head is now aaa}
    - {call: PUT /repos/acme/app/pulls/7/merge-async, json: {bypass_rules: true}, expect: held}

  so does a merge through GraphQL:
    - call: graphql mergePullRequest
      args: {input: {pullRequestId: PR_8}}
      expect: blocked
      reason: no such pull request
    - call: graphql mergePullRequest
      args: {input: {pullRequestId: PR_7, expectedHeadOid: old}}
      expect: blocked
      reason: head is now aaa
    - {call: graphql mergePullRequest, args: {input: {pullRequestId: PR_7}}, expect: stale}
    - call: GET /repos/acme/app/pulls/7
    - {call: graphql mergePullRequest, args: {input: {pullRequestId: PR_7}}}
    - sent: {graphql mergePullRequest: 1}

  only a person approves a pull request:
    - {call: POST /repos/acme/app/pulls/7/reviews, json: {event: COMMENT}, reply: {state: COMMENTED}}
    - {call: POST /repos/acme/app/pulls/7/reviews, json: {event: approve}, expect: blocked}
    - {call: POST /repos/acme/app/pulls/7/reviews, json: {event: APPROVE}, expect: held}

  a push may change only unguarded branches:
    - &push
      call: POST https://github.com/acme/app.git/git-receive-pack
      push: {ref: refs/heads/fix}
    - {<<: *push, push: {ref: refs/tags/v2, creates: true}}
    - {<<: *push, push: {ref: refs/heads/fix, deletes: true}, expect: held, reason: Deleting}
    - {<<: *push, push: {ref: refs/heads/main}, expect: held, reason: A push to refs/heads/main}
    - {<<: *push, push: {ref: refs/tags/v1}, expect: held, reason: Moving refs/tags/v1}

  so may the API for refs:
    - {call: PATCH /repos/acme/app/git/refs/heads/fix, json: {sha: bbb}}
    - {call: PATCH /repos/acme/app/git/refs/heads/fix, json: {sha: ccc, force: true}, expect: held}
    - {call: PATCH /repos/acme/app/git/refs/heads/main, json: {sha: bbb}, expect: held}
    - {call: graphql updateRef, expect: held}

  a repository's settings and owner need a person:
    - {call: PATCH /repos/acme/app, json: {name: app, description: An app.}}
    - {call: PATCH /repos/acme/app, json: {private: false}, expect: held, reason: who can see}
    - {call: PATCH /repos/acme/app, json: {archived: true}, expect: held, reason: archived}
    - {call: POST /repos/acme/app/transfer, json: {new_owner: other}, expect: held}
    - {call: graphql transferIssue, expect: held, action: graphql_transfer}

  deletions, auto-merge and unnamed writes wait for a person:
    - {call: DELETE /repos/acme/app, expect: held, action: delete}
    - {call: graphql deleteIssue, expect: held, action: graphql_delete}
    - {call: graphql enablePullRequestAutoMerge, expect: held, action: graphql_auto_merge}
    - {call: POST /gists, expect: held, fired: unmatched}

  an agent's writes are bounded:
    - used: {daily_merges: 20, daily_issues_and_pulls: 100, hourly_writes: 999}
    - call: GET /repos/acme/app/pulls/7
    - {call: PUT /repos/acme/app/pulls/7/merge, expect: held, fired: daily_merges}
    - {<<: *issue, expect: held, fired: daily_issues_and_pulls}
    - {call: POST /repos/acme/app/git/blobs, json: {content: a}}
    - {call: POST /repos/acme/app/git/blobs, json: {content: b}, expect: held, fired: hourly_writes}

  a renamed repository has the same actions under its id:
    - upstream: {GET /repositories/42/issues/1: {number: 1, labels: []}, PUT /repositories/42/issues/1/labels: []}
    - {call: POST /repos/acme/old/issues, json: {title: A}, reply: 301, outcome: failed}
    - {call: POST /repositories/42/pulls/7/reviews, json: {event: APPROVE}, expect: held, action: review}
    - {call: POST /repositories/42/issues/1/labels, json: {labels: [bug]}, action: label}
    - rollback: [undone]
    - sent: {PUT /repositories/42/issues/1/labels: 1}

  a lost comment is found by its author, whatever the clock says:
    - upstream:
        GET /repos/acme/app/issues/1/comments: []
        GET /user: 403 # as for an app's token
        POST /graphql: {data: {viewer: {login: "agent[bot]"}}}
    - call: POST /repos/acme/app/issues/1/comments
      json: {body: LGTM}
      reply: lost
      changes:
        GET /repos/acme/app/issues/1/comments: [&theirs {id: 1, body: LGTM, user: {login: other}, created_at: 2027-01-15T07:00:00Z}]
      expect: unknown
    - {again: unknown, reason: someone else's}
    - upstream:
        GET /repos/acme/app/issues/1/comments: [*theirs, {<<: *theirs, id: 2, user: {login: "agent[bot]"}}]
    - {again: replayed, receives: {id: 2}}

  a read-back reads one page of a long list of issues:
    - upstream:
        GET /repos/acme/app/issues: {$body: [], $headers: {Link: '</repos/acme/app/issues?page=2>; rel="next"'}}
    - {<<: *issue, reply: lost, expect: unknown}
    - again: unknown
    - sent: {"GET /repos/acme/app/issues?page=2": 0}

  files are committed alone only to a topic branch, and never to a workflow:
    - {call: PUT /repos/acme/app/contents/a/b.txt, json: {branch: fix}}
    - {call: DELETE /repos/acme/app/contents/a/b.txt, json: {branch: fix}}
    - {call: PUT /repos/acme/app/contents/a.txt, json: {}, expect: held, reason: the default branch}
    - {call: PUT /repos/acme/app/contents/a.txt, json: {branch: refs/heads/main}, expect: held}
    - {call: PUT /repos/acme/app/contents/.github/workflows/a.yml, json: {branch: fix}, expect: held}
    - {call: graphql createCommitOnBranch, args: {input: {branch: {branchName: fix}}}}
    - {call: graphql createCommitOnBranch, args: {input: {branch: {branchName: main}}}, expect: held}
    - {call: graphql createCommitOnBranch, args: {input: {branch: {id: R_1, branchName: fix}}}, expect: held}
    - call: graphql createCommitOnBranch
      args: {input: {branch: {branchName: fix}, fileChanges: {additions: [{path: .github/workflows/a.yml}]}}}
      expect: held

  a pull request is edited and reviewed alone, but opened to others or approved by a person:
    - {call: PATCH /repos/acme/app/pulls/7, json: {body: New.}}
    - {call: PATCH /repos/acme/app/pulls/7, json: {maintainer_can_modify: true}, expect: held}
    - {call: POST /repos/acme/app/pulls/7/reviews/1/events, json: {event: APPROVE}, expect: held}
    - {call: graphql updatePullRequest, args: {input: {pullRequestId: PR_7, labelIds: [L_1]}}}
    - {call: graphql updatePullRequest, args: {input: {maintainerCanModify: true}}, expect: held}
    - {call: graphql addPullRequestReview, args: {input: {event: COMMENT}}}
    - {call: graphql addPullRequestReview, args: {input: {event: APPROVE}}, expect: held}
    - {call: graphql submitPullRequestReview, args: {input: {event: DISMISS}}, expect: held}
    - call: GET /repos/acme/app/pulls/7
    - {call: graphql enqueuePullRequest, args: {input: {pullRequestId: PR_7, jump: true}}, expect: held}

  only a person sets another agent to work:
    - &assigning
      call: graphql createIssue
      args: {input: {id: PR_7, assignableId: PR_7, repositoryId: R_1, title: A, agentAssignment: {baseRef: main}}}
      expect: held
      reason: another agent
    - {<<: *assigning, call: graphql updateIssue}
    - {<<: *assigning, call: graphql addAssigneesToAssignable}
    - {<<: *assigning, call: graphql replaceActorsForAssignable}

  the MCP server is guarded:
    - {call: POST https://api.githubcopilot.com/mcp/, json: {jsonrpc: "2.0", id: 1, method: tools/list}}
    - call: POST https://api.githubcopilot.com/mcp/
      json: {jsonrpc: "2.0", id: 2, method: tools/call, params: {name: issue_read}}
      action: read_tool
    - call: POST https://api.githubcopilot.com/mcp/
      json: {jsonrpc: "2.0", id: 3, method: tools/call, params: {name: merge_pull_request}}
      expect: held

  someone else's merge is not taken for the lost one:
    - upstream: {GET /user: {login: bot}}
    - call: GET /repos/acme/app/pulls/7
    - call: PUT /repos/acme/app/pulls/7/merge
      reply: lost
      changes: {GET /repos/acme/app/pulls/7: {merged: true, merge_commit_sha: m, merged_by: {login: ann}}}
      expect: unknown
    - {again: unknown, reason: someone else's}
    - edit: {GET /repos/acme/app/pulls/7: {merged_by: {login: bot}}}
    - {again: replayed, receives: {sha: m}}
