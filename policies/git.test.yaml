upstream:
  mcp git_diff_staged: {$text: "Staged changes:\ndiff --git a/a b/a"}
  mcp git_branch: {$text: "  dev\n* main"}

tests:
  a commit is made once:
    - {call: mcp git_commit, args: {repo_path: /r, message: One}}
    - again: replayed
    - sent: {mcp git_commit: 1}

  a commit is stale once someone has staged more:
    - {call: mcp git_diff_staged, args: {repo_path: /r}}
    - upstream: {mcp git_diff_staged: {$text: "Staged changes:\ndiff --git a/b b/b"}}
    - {call: mcp git_commit, args: {repo_path: /r, message: One}, expect: stale}

  unstaging waits for a person:
    - {call: mcp git_reset, args: {repo_path: /r}, expect: held}

  leaving the branches waits for a person, and so does coming back:
    - {call: mcp git_checkout, args: {repo_path: /r, branch_name: dev}}
    - {call: mcp git_checkout, args: {repo_path: /r, branch_name: HEAD~1}, expect: held}
    - upstream: {mcp git_branch: {$text: "* (HEAD detached from 1a2b3c4)\n  main"}}
    - {call: mcp git_checkout, args: {repo_path: /r, branch_name: main}, expect: held}

  an agent's writes have a limit:
    - used: {hourly_writes: 1000}
    - {call: mcp git_add, args: {repo_path: /r, files: [a]}, expect: held}
