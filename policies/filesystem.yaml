# The official filesystem MCP server, @modelcontextprotocol/server-filesystem. Copy this with
# `checkvalve init --pack filesystem`, and look for the lines marked "Tune".
version: 1
api: filesystem
upstream: stdio
command: ["*server-filesystem*"]

# Tune: every tool that is not named below waits for a person.
unmatched: {read: allow, write: hold}
# The server checks a call before it writes, and puts a file in place in one step.
outcome: {failed: response.error}
# Tune: add `redact: [content]` to keep the text of files from the log, and so from reviewers.

limits:
  # Tune: the most that one agent writes with no person involved.
  hourly_writes: {max: 2000, per: call.agent, window: 1h, then: hold}

resources:
  file: &file
    read: mcp read_text_file
    args: {path: "{path}"}
    watch: [content]
    # Where the server would refuse the write too, it is left to say so.
    missing: >-
      response.error &&
      response.body.matches('^(ENOENT|EISDIR|Parent directory does not exist|Access denied)')
    listed_by: {read: mcp read_file, items: "[response.body]", as: file(args.path)}
  # The same file, for a write that replaces all of it.
  known_file:
    <<: *file
    must_read: 24h # Tune
    listed_by: {read: mcp read_file, items: "[response.body]", as: known_file(args.path)}

actions:
  look:
    match:
      - mcp read_file
      - mcp read_text_file
      - mcp read_media_file
      - mcp read_multiple_files
      - mcp list_directory
      - mcp list_directory_with_sizes
      - mcp list_allowed_directories
      - mcp directory_tree
      - mcp search_files
      - mcp get_file_info
    effect: read

  write:
    match: mcp write_file
    schema:
      type: object
      required: [path, content]
      properties: {path: {type: string}, content: {type: string}}
    state:
      file: file(args.path)
      known: "state.file == null ? null : known_file(args.path)"
    rules:
      # Tune: both numbers.
      - hold: >-
          state.file != null && (size(state.file.content) > 0 && args.content.trim() == '' ||
          size(state.file.content) > 1000 && size(args.content) * 2 < size(state.file.content))
        reason: This throws away most of ${args.path}.
      - hold: state.file != null && state.file.content.contains('\uFFFD')
        reason: ${args.path} is not text, so it could not be put back.
      # Tune: the places where a write can run code or lose history.
      - &sensitive
        hold: args.path.matches('(?i)(^|/)\\.(git|ssh)(/|$)')
        reason: ${args.path} belongs to git or SSH.
    undo: &put_back
      when: state.file != null && !state.file.content.contains('\uFFFD')
      send: mcp write_file
      args: {path: "${args.path}", content: "${state.file.content}"}
    irreversible: If the file is new or was not text, the server cannot delete it or write it back.

  preview:
    match: mcp edit_file
    when: has(args.dryRun) && args.dryRun == true
    effect: read

  edit:
    match: mcp edit_file
    schema:
      type: object
      required: [path, edits]
      properties: {path: {type: string}, edits: {type: array}}
    state: {file: file(args.path)}
    rules: [*sensitive]
    undo: *put_back
    irreversible: If the file was not text, the server cannot write it back.

  move:
    match: mcp move_file
    schema:
      type: object
      required: [source, destination]
      properties: {source: {type: string}, destination: {type: string}}
    state: {source: file(args.source), target: file(args.destination)}
    rules:
      # Older versions of the server replace the destination.
      - hold: state.target != null
        reason: ${args.destination} exists, and may be replaced.
      - hold: "[args.source, args.destination].exists(p, p.matches('(?i)(^|/)\\\\.(git|ssh)(/|$)'))"
        reason: This moves something that belongs to git or SSH.
    undo:
      when: state.target == null
      send: mcp move_file
      args: {source: "${args.destination}", destination: "${args.source}"}
    irreversible: If something was at the destination, it is gone.

  make_folder:
    match: mcp create_directory
    idempotent: true
    dedupe: false
    irreversible: The server cannot delete a folder.
