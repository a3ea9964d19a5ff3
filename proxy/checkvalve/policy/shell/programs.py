"""What is known of single programs: which ones run another, and which words are paths."""

import posixpath
import re
from itertools import takewhile

SHELLS = frozenset({"sh", "bash", "zsh", "dash", "ksh", "ash"})

# Programs that run the rest of their line: the options that take a value, and how many operands
# come before the command.
_WRAPPERS = {
    "sudo": ("-u -g -h -p -C -D -R -T -U --user --group --chdir", 0),
    "doas": ("-u -C", 0),
    "env": ("-u -C --unset --chdir", 0),
    "nice": ("-n", 0),
    "ionice": ("-c -n", 0),
    "stdbuf": ("-i -o -e", 0),
    "time": ("-f -o", 0),
    "timeout": ("-k -s --kill-after --signal", 1),
    "flock": ("-w -E", 1),
    "watch": ("-n", 0),
    "xargs": ("-a -d -E -I -L -n -P -s", 0),
    "npx": ("-p --package", 0),
    "uvx": ("--from --with --python", 0),
    "ssh": ("-b -c -D -E -e -F -i -J -L -l -m -o -p -R -S -W", 1),
    **dict.fromkeys(("command", "builtin", "exec", "nohup", "setsid", "busybox", "bunx"), ("", 0)),
}
_RUNNERS = {"uv": "run", "poetry": "run", "bundle": "exec", "pnpm": "exec", "npm": "exec"}
_GIT_OPTIONS = "-C -c --git-dir --work-tree --namespace"
_SCRIPT_OPTION = re.compile(r"-[a-z]*c[a-z]*")
_ASSIGNMENT = re.compile(r"\w+=")
_PATCHED = re.compile(r"^[ \t]*\*\*\* (?:(?:Add|Update|Delete) File|Move to): (.+)", re.MULTILINE)
_FIND_ACTIONS = ("-exec", "-execdir", "-ok", "-okdir")


def _past_options(args: list[str], with_value: str) -> list[str]:
    at, takes_value = 0, with_value.split()
    while at < len(args) and (args[at].startswith("-") or _ASSIGNMENT.match(args[at])):
        at += 2 if args[at] in takes_value else 1
    return args[at:]


def wrapped(name: str, args: list[str]) -> list[str]:
    """The command that this one runs, if it is a wrapper."""
    if name in _RUNNERS and args[:1] == [_RUNNERS[name]]:
        return _past_options(args[1:], "--with --python --project --filter")
    if name not in _WRAPPERS or (name == "command" and args[:1] in (["-v"], ["-V"])):
        return []
    with_value, operands = _WRAPPERS[name]
    return _past_options(_past_options(args, with_value)[operands:], "")


def option(args: list[str], *names: str) -> str | None:
    """An option's value, as the next word or joined to it."""
    for at, arg in enumerate(args):
        for name in (name for name in names if arg.startswith(name)):
            return arg.removeprefix(name).removeprefix("=") or "".join(args[at + 1 : at + 2])
    return None


def script_of(args: list[str]) -> str | None:
    """What follows a shell's `-c`."""
    for at, arg in enumerate(args):
        if _SCRIPT_OPTION.fullmatch(arg):
            return next((word for word in args[at + 1 :] if not word.startswith("-")), "")
    return None


def own_args(name: str, args: list[str]) -> list[str]:
    """Without git's general options, so that its first argument says what it does."""
    return _past_options(args, _GIT_OPTIONS) if name == "git" else args


def flags(args: list[str]) -> list[str]:
    """`-rf --depth=1` as `-r`, `-f` and `--depth`."""
    found = []
    for arg in takewhile(lambda arg: arg != "--", args):
        if arg.startswith("--"):
            found.append(arg.partition("=")[0])
        elif arg.startswith("-"):
            found += [f"-{letter}" for letter in takewhile(str.isalpha, arg[1:])]
    return list(dict.fromkeys(found))


def operands(name: str, args: list[str]) -> list[str]:
    if name == "find":  # its folders come before its tests
        rest = [arg for arg in args if arg not in ("-H", "-L", "-P")]
        return list(takewhile(lambda arg: not arg.startswith(("-", "(", "!")), rest)) or ["."]
    before = list(takewhile(lambda arg: arg != "--", args))
    return [arg for arg in before if not arg.startswith("-")] + args[len(before) + 1 :]


def deleted(name: str, args: list[str], paths: list[str]) -> list[str]:
    """The folders that go whole, and as `FOLDER/*` those that are emptied or searched."""
    if name == "rimraf" or (name == "rm" and {"-r", "-R", "--recursive"} & set(flags(args))):
        return paths
    if name == "find" and "-delete" in args:
        return [resolved(path, "*") for path in paths]
    if name == "rsync" and any(flag.startswith("--delete") for flag in flags(args)):
        is_trial = {"-n", "--dry-run"} & set(flags(args))
        return [] if is_trial else [resolved(path, "*") for path in paths[-1:]]
    return [path for path in paths if path.endswith("/*")] if name == "rm" else []


def patched(patch: str) -> list[str]:
    """The files that a patch for Codex's `apply_patch` names."""
    return [path.strip() for path in _PATCHED.findall(patch)]


def written(name: str, args: list[str], given: str) -> list[str]:
    if name == "apply_patch":
        return patched("\n".join([*args, given]))
    if name in ("rm", "mv"):  # a file that is gone has changed too
        return operands(name, args)
    if name in ("cp", "ln", "install"):
        return operands(name, args)[-1:]
    edits = name == "sed" and {"-i", "--in-place"} & set(flags(args))
    return operands(name, args)[bool(edits) :] if edits or name == "tee" else []


def run_by_find(args: list[str]) -> list[list[str]]:
    starts = (at + 1 for at, arg in enumerate(args) if arg in _FIND_ACTIONS)
    return [list(takewhile(lambda arg: arg not in (";", "+"), args[at:])) for at in starts]


def resolved(folder: str, path: str) -> str:
    """A path that begins with `~` or `$` is kept, as its place is not known."""
    joined = path if path.startswith(("/", "~", "$")) else posixpath.join(folder, path)
    if joined.startswith(("~", "$")):
        return joined
    return posixpath.normpath(re.sub("^/+", "/", joined))
