# The official git MCP server, mcp-server-git. Copy this with `checkvalve init --pack git`, and look
# for the lines marked "Tune". Pushes over HTTP are in the github pack.
version: 1
api: git
upstream: stdio
command: ["*mcp-server-git", "*mcp-server-git[ @=]*", "*mcp_server_git", "*mcp_server_git *"]

# Tune: every tool that is not named below waits for a person.
unmatched: {read: allow, write: hold}
# An error is git's refusal.
outcome: {failed: response.error}

limits:
  # Tune: the most that one agent writes with no person involved.
  hourly_writes: {max: 1000, per: call.agent, window: 1h, then: hold}

resources:
  staged:
    read: mcp git_diff_staged
    args: {repo_path: "{repo}"}
    text: true
    watch: [text]
  branches:
    read: mcp git_branch
    args: {repo_path: "{repo}", branch_type: local}
    text: true
    watch: [text]

actions:
  look:
    match: [mcp git_status, mcp git_diff*, mcp git_log, mcp git_show, mcp git_branch]
    effect: read

  # A file may have changed between two equal calls, so each is sent.
  add:
    match: mcp git_add
    state: {staged: staged(args.repo_path)}
    dedupe: false
    idempotent: true
    undo:
      when: "!state.staged.text.contains('diff --git')"
      send: mcp git_reset
      args: {repo_path: "${args.repo_path}"}
    irreversible: If something was staged before, the server could only unstage that too.

  # It is stale if what is staged, or the branch, is not what the run last saw.
  commit:
    match: mcp git_commit
    state: {staged: staged(args.repo_path), branches: branches(args.repo_path)}
    irreversible: The server cannot take a commit back.

  unstage:
    match: mcp git_reset
    state: {staged: staged(args.repo_path)}
    dedupe: false
    rules:
      - hold: state.staged.text.contains('diff --git')
        reason: This unstages everything, and a version that is only staged would be lost.
    irreversible: The server cannot put back what was staged.

  new_branch:
    match: mcp git_create_branch
    state: {branches: branches(args.repo_path)}
    irreversible: The server cannot delete a branch.

  switch:
    match: mcp git_checkout
    schema: {type: object, required: [branch_name], properties: {branch_name: {type: string}}}
    state: {branches: branches(args.repo_path), staged: staged(args.repo_path)}
    vars:
      lines: state.branches.text.split('\n').filter(line, size(line) > 2)
      current: vars.lines.filter(line, line.startsWith('* ')).map(line, line.substring(2))
    dedupe: false
    rules:
      - hold: "!vars.lines.exists(line, line.substring(2) == args.branch_name)"
        reason: ${args.branch_name} is no local branch, and commits made there are easily lost.
      - hold: vars.current.exists(name, name.startsWith('('))
        reason: HEAD is on no branch, and commits that were made there would be left behind.
    undo:
      when: vars.current.exists(name, !name.startsWith('('))
      send: mcp git_checkout
      args: {repo_path: "${args.repo_path}", branch_name: "${vars.current[0]}"}
    irreversible: If HEAD was on no branch, there is none to go back to.
