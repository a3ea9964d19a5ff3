upstream:
  mcp read_text_file?path=/p/a.txt: {content: one}
  mcp read_text_file?path=/p/image.png: {content: "\uFFFDPNG"}
  mcp read_text_file: {$error: "ENOENT: no such file or directory"}

tests:
  a new file is written once:
    - {call: mcp write_file, args: {path: /p/new.txt, content: x}}
    - again: replayed
    - sent: {mcp write_file: 1}

  a file is not replaced unread, nor once it has changed:
    - {call: mcp write_file, args: {path: /p/a.txt, content: two}, expect: stale}
    - {call: mcp read_text_file, args: {path: /p/a.txt}}
    - edit: {"mcp read_text_file?path=/p/a.txt": {content: theirs}}
    - {call: mcp write_file, args: {path: /p/a.txt, content: two}, expect: stale}
    - {call: mcp edit_file, args: {path: /p/a.txt, edits: []}, expect: stale}
    - {call: mcp read_text_file, args: {path: /p/a.txt}}
    - {call: mcp write_file, args: {path: /p/a.txt, content: two}}

  what destroys work waits for a person:
    - {call: mcp read_text_file, args: {path: /p/a.txt}}
    - {call: mcp write_file, args: {path: /p/a.txt, content: ""}, expect: held}
    - {call: mcp read_text_file, args: {path: /p/image.png}}
    - {call: mcp write_file, args: {path: /p/image.png, content: text}, expect: held}
    - {call: mcp move_file, args: {source: /p/image.png, destination: /p/a.txt}, expect: held}

  so does a change to a repository's own files:
    - {call: mcp write_file, args: {path: /p/.git/hooks/pre-commit, content: x}, expect: held}
    - {call: mcp edit_file, args: {path: /p/.git/config, edits: []}, expect: held}
    - {call: mcp edit_file, args: {path: /p/.git/config, edits: [], dryRun: true}}
    - {call: mcp move_file, args: {source: /p/.git, destination: /p/old}, expect: held}

  an agent's writes have a limit:
    - used: {hourly_writes: 2000}
    - {call: mcp create_directory, args: {path: /p/b}, expect: held}
