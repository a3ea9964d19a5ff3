"""The stdio servers that an MCP SDK starts under `run`. The shims start them through this."""

import fnmatch
import os
import re
import signal
import sys
from collections.abc import Mapping, Sequence

from checkvalve.core.values import printable
from checkvalve.launch.command import cannot_run
from checkvalve.launch.environment import Steering
from checkvalve.launch.stdio import wrap


def is_wrapper(command: Sequence[str]) -> bool:
    """Whether it is `checkvalve mcp run …`, by whichever way that is started."""
    own = list(command[: command.index("--")] if "--" in command else command)
    return any(
        os.path.basename(word) == "checkvalve" and own[at + 1 : at + 3] == ["mcp", "run"]
        for at, word in enumerate(own)
    )


def api_for(command: Sequence[str], apis: Mapping[str, Sequence[str]]) -> str | None:
    """By a policy's `command`; else by an API's name in that of the program, script or package."""
    line = " ".join(command)
    for api, globs in apis.items():
        if any(fnmatch.fnmatchcase(line, glob) for glob in globs):
            return api
    by_name = sorted((api for api, globs in apis.items() if not globs), key=len, reverse=True)
    for word in command:
        if not os.path.isdir(word) and not word.startswith("-"):
            name = _words(os.path.basename(word))
            if found := next((api for api in by_name if _words(api) in name), None):
                return found
    return None


def _words(text: str) -> str:
    return "".join(f" {word}" for word in re.findall(r"[a-z0-9]+", text.lower())) + " "


def start_child(command: Sequence[str], steering: Steering) -> int:
    """Becomes the command, unless a policy names it."""
    env = steering.environment(os.environ)
    if not is_wrapper(command):
        if api := api_for(command, steering.stdio):
            return wrap(api, command, steering, env)
        names = " ".join(os.path.basename(word) for word in command[:2] if "=" not in word)
        print(
            f"checkvalve: no policy names the MCP server `{printable(names)}`, so its tools are "
            "not guarded; its HTTP calls are",
            file=sys.stderr,
            flush=True,
        )
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the command would too
    try:
        os.execvpe(command[0], list(command), env)
    except OSError as error:
        return cannot_run(command[0], error)
