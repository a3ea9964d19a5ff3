"""The functions of `shell`. The parsers are loaded when one is first called."""

from collections.abc import Callable
from typing import Any

from checkvalve.policy.shell import programs


def commands(script: str | list[Any], workdir: str = "") -> list[dict[str, Any]]:
    from checkvalve.policy.shell.script import commands

    if not isinstance(script, str) and not all(isinstance(word, str) for word in script):
        raise TypeError("shell.commands() takes text, or a list of words")
    return _bounded(commands, script, workdir)


def in_javascript(code: str) -> list[dict[str, Any]]:
    from checkvalve.policy.shell.javascript import commands_in

    return _bounded(commands_in, code)


def _bounded(read: Callable[..., list[dict[str, Any]]], *given: Any) -> list[dict[str, Any]]:
    from checkvalve.policy.shell.budget import Budget, TooMuch
    from checkvalve.policy.shell.script import unreadable

    try:
        return read(*given, Budget())
    except (TooMuch, RecursionError):
        return [unreadable(str(given[0]))]


def below(path: str, folder: str) -> bool:
    path, folder = programs.resolved(".", path), programs.resolved(".", folder)
    if folder == ".":
        return path.partition("/")[0] not in ("", ".", "..") and not path.startswith(("~", "$"))
    return path.startswith(folder.rstrip("/") + "/") and ".." not in path.split("/")


def patched(patch: str) -> list[str]:
    return [programs.resolved(".", path) for path in programs.patched(patch)]
