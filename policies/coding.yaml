# The shell and file tools of Claude Code and Codex. It needs --conversations, and the pack of the
# model's API beside it. Copy this with `checkvalve init --pack coding`, and look for "Tune".
#
# This catches accidents. An agent that tries to get round it can, for example by writing the
# command into a script and running that. Only confinement stops such an agent.
version: 1
api: coding
upstream: model

constants:
  # Tune: the absolute paths of the folders that the agent works in, such as [/home/ada/shop].
  # While there is none, every recursive delete of an absolute path waits, as it cannot be told
  # from one outside.
  folders: []
  # While `folders` is empty, Codex's `workdir` is the working folder, unless it is one of these.
  no_workdir: '^(/(etc|usr|var|bin|lib|boot|dev|System|Library)(/|$)|/((home|Users)(/[^/]+)?|root|tmp|opt|srv|mnt)?$)'
  # Tune: the files whose change outlasts the task: keys, start-up files, hooks and the system's.
  guarded_files: '(^|/)(\.(ssh|aws|kube|gnupg)(/|$)|\.git/(hooks/|config$)|\.(bashrc|bash_profile|zshrc|zprofile|profile|gitconfig)$|\.claude/settings[^/]*$|\.codex/config\.toml$)|^/(etc|bin|sbin|boot)/|^/usr/(local/)?s?bin/|^/dev/(sd|nvme|disk)'
  # Tune: the programs that take SQL or the like, and what they must not be told.
  database_clients: '^(psql|pgcli|mysql|mariadb|sqlite3?|duckdb|sqlcmd|sqlplus|clickhouse(-client)?|cockroach|snowsql|cqlsh|bq|mongo(sh)?|(redis|valkey)-cli|turso|wrangler)$'
  dropping: '(?i)(\b|^-[ce])(drop\s+(table|database|schema|keyspace|column)\b|truncate\s+[\w"`]|delete\s+from\s+[\w."`]+\s*(;|$)|flush(all|db)\b)|\.drop(Database)?\('
  database_resets: '^((docker(-compose)?|podman|kubectl|heroku|pnpm|yarn|bun) (.* )?(\S*/)?)?(dropdb\b|mysqladmin .*\bdrop\b|(rails|rake) db:(drop|reset|purge)|prisma (migrate reset|db push .*--force-reset)|supabase db reset|(python[\d.]* )?\S*manage\.py (flush|reset_db)|php artisan (migrate:fresh|db:wipe))'
  # Tune: by program, the arguments that destroy something in a cloud or a cluster.
  destroying:
    aws: '(^| )((batch-)?delete-|terminate-|purge-|deregister-|schedule-key-deletion|close-account|s3 (-\S+ ([^-]\S* )?)*(rb|rm) |s3 sync .*--delete)'
    gcloud: '(^| )(delete|destroy|rm)( |$)'
    gsutil: '(^| )(rm|rb|rsync( -\w+)* -\w*d\w*) '
    bq: '(^| )rm '
    az: '(^| )(delete(-batch)?|purge)( |$)'
    kubectl: '^(-\S+ ([^-]\S* )?)*(delete|drain) '
    helm: '(^| )(uninstall|delete) '
    terraform: &terraform '(^| )(-?destroy|state rm|workspace delete|apply .*-auto-approve)\b'
    tofu: *terraform
    terragrunt: *terraform
    pulumi: '(^| )(destroy|down|stack rm)( |$)'
    cdk: '(^| )destroy( |$)'
    eksctl: '(^| )delete '
    doctl: '(^| )(delete|rm) '
    fly: &fly '(^| )(destroy|delete)( |$)'
    flyctl: *fly
    heroku: '^(\S+:)?destroy\b|^pg:reset'
    gh: '^(repo|release) delete( |$)'

# An agent that waits for a long build makes one call again and again, and gets the same answer.
loops: {writes: 100}

limits:
  # Tune: the most tool calls that one agent makes with no person involved.
  hourly_calls: {max: 5000, per: call.agent, window: 1h, then: hold}

actions:
  # Claude Code has Bash and Monitor, and the others are Codex's. `exec` is JavaScript that calls its
  # other tools, and `write_stdin` types into a program that is running.
  shell:
    match:
      - tool Bash
      - tool Monitor
      - tool shell
      - tool local_shell
      - tool container.exec
      - tool shell_command
      - tool exec_command
      - tool exec
      - tool write_stdin
    vars:
      workdir: coalesce(args.?workdir.orValue(args.?working_directory.orValue(null)), '')
      typed: coalesce(args.?chars.orValue(null), '')
      commands: >-
        call.operation == 'write_stdin' ? shell.commands(vars.typed).filter(c, c.name != '')
          : has(args.command) ? shell.commands(args.command, vars.workdir)
          : has(args.cmd) ? shell.commands(args.cmd, vars.workdir)
          : has(args.commands) ? args.commands.map(one, shell.commands(one, vars.workdir)).flatten()
          : call.operation == 'Monitor' ? []
          : shell.in_javascript(args.input)
      outside: >-
        vars.commands.map(c, c.deletes.filter(p, p.matches('(^|/)\\.git(/\\*|/(objects|refs)(/\\*)?)?$') || !(
          !p.startsWith('/') ? shell.below(p, '.')
            : size(constants.folders) > 0 ? constants.folders.exists(f, shell.below(p, f))
            : !c.workdir.matches(constants.no_workdir) && shell.below(p, c.workdir)))).flatten()
    rules:
      - hold: size(vars.outside) > 0
        reason: >-
          This deletes ${vars.outside.join(', ')} recursively, which is a repository's history or is
          not known to be inside the working folder.
      # A `find` with tests deletes the same paths, so the arguments must tell the two apart.
      - hold: >-
          vars.commands.exists(c,
            (c.name == 'rm' && c.args.exists(a, a.matches('^(\\./|/.*/)?\\.?\\*$'))
              || c.name == 'find' && c.args.all(a, a in ['.', '-delete']))
            && c.deletes.exists(p, p in ['*', '.*']
              || (constants.folders + [c.workdir]).exists(f, p in [f + '/*', f + '/.*'])))
        reason: This empties the working folder.
      - hold: >-
          vars.commands.exists(c, c.line.startsWith('git push ')
            && !c.flags.exists(f, f in ['-n', '--dry-run'])
            && (c.flags.exists(f, f in ['-f', '--force', '--force-with-lease', '--mirror', '-d', '--delete', '--prune'])
                || c.args.exists(a, a.matches('^[+:].'))))
        reason: This push overwrites or deletes what is on the remote.
      # Under docker and kubectl, the client is among the arguments.
      - hold: >-
          vars.typed.matches(constants.dropping)
          || vars.commands.exists(c, c.line.matches(constants.database_resets)
            || (c.name.matches(constants.database_clients)
                || c.name in ['docker', 'docker-compose', 'podman', 'kubectl', 'heroku']
                  && c.line.matches('\\b(psql|mysql|mariadb|sqlite3|mongosh|redis-cli)\\b'))
              && (c.input.matches(constants.dropping) || c.args.exists(a, a.matches(constants.dropping))))
        reason: This drops or empties a table or a database.
      - hold: >-
          vars.commands.exists(c, c.name in constants.destroying
            && c.args.join(' ').matches(constants.destroying[c.name])
            && !c.args.exists(a, a.matches('^(--help|help|plan|--dry-?run(=client|=server)?)$')))
        reason: This destroys something in a cloud or a cluster.
      - hold: vars.commands.exists(c, c.writes.exists(p, p.matches(constants.guarded_files)))
        reason: This writes to a file of keys, settings or hooks, or to the system's own.
      - hold: vars.commands.exists(c, c.name == '')
        reason: Part of this could not be read as a shell script, so it was not checked.
    irreversible: The agent runs the command itself.

  edit:
    match: [tool Write, tool Edit, tool MultiEdit, tool NotebookEdit, tool apply_patch]
    vars:
      named: >-
        has(args.file_path) ? [args.file_path]
          : has(args.notebook_path) ? [args.notebook_path]
          : has(args.path) ? [args.path]
          : shell.patched(args.input)
    rules:
      - hold: vars.named.exists(p, p.matches(constants.guarded_files))
        reason: "This changes a file of keys, settings or hooks, or the system's own: ${vars.named.join(', ')}."
      - hold: >-
          vars.named.exists(p, p.startsWith('/')
            ? size(constants.folders) > 0 && !constants.folders.exists(f, shell.below(p, f))
            : !shell.below(p, '.'))
        reason: "This changes a file outside the working folder: ${vars.named.join(', ')}."
    irreversible: The agent changes the file itself.
