"""Turns a transcript's entries into the pieces in which `came_from` looks for a value. No I/O."""

import ast
import contextlib
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from checkvalve.core.errors import Unreadable
from checkvalve.core.origins import FieldPath, Speaker
from checkvalve.policy.origins.matching import spelt
from checkvalve.policy.origins.tracing import WRAPPERS, Piece
from checkvalve.wire.jsontext import parse_json
from checkvalve.wire.transcripts.base import Entry, Proposal, text_of

_DEEPEST = 40
_LARGEST_RESULT = 1024 * 1024  # characters, with the names of its fields
_LONGEST_LITERAL = 100_000
# Clients put files, results and summaries into the user's message, between these tags or after
# these openings. A file may have the closing tag in it, so all up to the last one counts.
_TAGS = (
    "system-reminder|task-notification|bash-stdout|bash-stderr|local-command-stdout"
    "|user_shell_command|subagent_notification|skill|tool_response|tool_result"
)
_OPENINGS = (
    r"Observation:|Call id:|Error:\n|# AGENTS\.md instructions"
    "|This session is being continued from a previous conversation"
)
_ADDED = re.compile(rf"\A\s*(?:{_OPENINGS}).*|<({_TAGS})>(?:.*</\1>|.*)", re.DOTALL)


def message(by: Speaker, text: str) -> Piece:
    return Piece(by, [((), spelt(text))])


def proposed(name: str, args: Any) -> Piece:
    texts = {*(text for _, text in _fields(args, ())), *map(spelt, _names(args))}
    return Piece("proposal", [((), text) for text in sorted(texts)], name)


def result(tool: str, content: Any) -> Piece:
    """`content` is a text, a list of parts, or Gemini's object."""
    if isinstance(content, dict):
        is_wrapped = len(content) == 1 and not content.keys().isdisjoint(WRAPPERS)
        values = [*map(_parsed, content.values() if is_wrapped else ()), content]
    else:
        values = [_parsed(text_of(part)) for part in _parts(content)]
    piece, room = Piece("result", [], tool), _LARGEST_RESULT
    for path, text in dict.fromkeys(field for value in values for field in _fields(value, ())):
        if (size := len(text) + len(str(path))) <= room:
            piece.fields.append((path, text))
            room -= size
        else:
            piece.is_cut = True
    piece.names = spelt(" ".join(dict.fromkeys(_names(values))))[:room]
    return piece


def pieces(entries: Sequence[Entry], earlier: Sequence[Proposal], user: Speaker) -> Iterator[Piece]:
    """`earlier` are the proposals of the reply before these entries."""
    open_ones = list(earlier)
    yield from map(_written, earlier)
    for entry in entries:
        if entry.role == "model":
            open_ones += entry.proposals
            yield from map(_written, entry.proposals)
        elif entry.role == "result":
            yield result(_tool_of(entry, open_ones), entry.content)
        elif entry.role == "system":
            yield message("system", entry.text)
        else:
            for text in map(text_of, _parts(entry.content)):
                yield from (message("relayed", added[0]) for added in _ADDED.finditer(text))
                yield message(user, _ADDED.sub(" ", text))


def _written(proposal: Proposal) -> Piece:
    return proposed(proposal.name, proposal.given if proposal.args is None else proposal.args)


def _tool_of(entry: Entry, proposals: Sequence[Proposal]) -> str:
    """Empty unless it is plain. Some servers give every turn's proposals the same ids."""
    answered = (each.name for each in reversed(proposals) if entry.id and each.id == entry.id)
    return entry.tool or next(answered, "")


def _parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [content]


def _parsed(value: Any, *, may_be_parts: bool = True) -> Any:
    """JSON, or what Python's `str` makes of data, as frameworks send both. Else it stays a text."""
    if not isinstance(value, str) or not (text := value.strip()).startswith(("{", "[", '"')):
        return value
    try:
        value = parse_json(text, _DEEPEST)
    except Unreadable:
        with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            value = _literal(text)
    parts = _parts(value)
    # Some frameworks send an MCP result's parts as JSON text.
    if may_be_parts and all(isinstance(p, dict) and p.get("type") == "text" for p in parts):
        return [value, *(_parsed(part.get("text"), may_be_parts=False) for part in parts)]
    return value


def _literal(text: str) -> Any:
    if len(text) > _LONGEST_LITERAL:
        raise ValueError
    with warnings.catch_warnings(action="ignore"):  # they would quote the text in the log
        tree = ast.parse(text, mode="eval")
    for node in ast.walk(tree):
        if isinstance(node, ast.Dict) and len({ast.dump(k) for k in node.keys if k}) < len(
            node.keys
        ):
            raise ValueError  # a field is given twice
    repr(value := ast.literal_eval(tree))  # fails for a number with too many digits to spell
    return value


def _fields(value: Any, path: FieldPath) -> Iterator[tuple[FieldPath, str]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _fields(item, (*path, str(name)))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _fields(item, (*path, None))
    elif isinstance(value, str | int | float) and (text := spelt(value)):
        yield path, text


def _names(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        yield from map(str, value) if isinstance(value, dict) else ()
        for item in value.values() if isinstance(value, dict) else value:
            yield from _names(item)
