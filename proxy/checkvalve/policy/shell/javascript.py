"""Finds the shell scripts in Codex's JavaScript, which calls `tools.exec_command({cmd: …})`."""

import re
from collections.abc import Iterator

import tree_sitter_javascript
from tree_sitter import Language, Node

from checkvalve.policy.shell.budget import Budget
from checkvalve.policy.shell.script import Command, commands, text_of, unreadable

_JAVASCRIPT = Language(tree_sitter_javascript.language())
_SCRIPT_FIELDS = ("cmd", "command")
_STRINGS = ("string", "template_string")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\n": ""}


def commands_in(code: str, budget: Budget) -> list[Command]:
    root = budget.parse(_JAVASCRIPT, code)
    if root.has_error:
        return [unreadable(code)]
    nodes = list(_descendants(root))
    found, computed_in = [], set()
    for fields in (_fields(node) for node in nodes if node.type == "object"):
        given = fields.get("workdir")
        workdir = (_string(given) if given.type in _STRINGS else "$workdir") if given else ""
        for script in (fields[name] for name in _SCRIPT_FIELDS if name in fields):
            if script.type in _STRINGS:
                found += commands(_string(script), workdir, budget)
            else:
                computed_in.add(workdir)
    workdir = min(computed_in) if len(computed_in) == 1 else "$workdir"
    for text in (_string(node) for node in nodes if node.type in _STRINGS):
        if text.lstrip().startswith("*** Begin Patch"):
            found += commands(["apply_patch", text], "", budget)
        elif computed_in:  # a script that comes from a variable is most likely one of the strings
            found += [command for command in commands(text, workdir, budget) if command["name"]]
    return found


def _descendants(root: Node) -> Iterator[Node]:
    waiting = [root]
    while waiting:
        yield (node := waiting.pop())
        waiting += [] if node.type in _STRINGS else reversed(node.named_children)


def _fields(node: Node) -> dict[str, Node]:
    """A shorthand such as `{cmd}` is its own value."""
    pairs = (part.named_children or [part] for part in node.named_children)
    return {text_of(pair[0]).strip("'\""): pair[-1] for pair in pairs}


def _string(node: Node) -> str:
    """What a template fills in reads as a variable that is not known."""
    parts = []
    for part in node.named_children:
        text = text_of(part)
        if part.type == "escape_sequence":
            text = _ESCAPES.get(text[1:], text[1:])
        elif part.type == "template_substitution":
            text = "${" + re.sub(r"\W+", "_", text[2:-1]) + "}"
        parts.append(text)
    return "".join(parts)
