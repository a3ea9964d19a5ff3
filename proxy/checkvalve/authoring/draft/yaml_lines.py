"""Writes values and comments as lines of YAML, so that no text can break out of either."""

import re
import textwrap
from collections.abc import Iterator
from typing import Any

import yaml

from checkvalve.core.values import printable
from checkvalve.policy.reading.document import SCALARS

_WIDTH = 110
_LONGEST_COMMENT = 300
_PLAIN = re.compile(r"[A-Za-z_][\w./-]*( [\w./-]+)*", re.ASCII)
_READS_AS_TEXT = yaml.resolver.Resolver()


def comment(text: str, indent: int = 0) -> list[str]:
    line = printable(" ".join(text.split()))
    line = line.replace("yaml-language-server", "yaml language server")  # editors obey that one
    line = line if len(line) <= _LONGEST_COMMENT else line[:_LONGEST_COMMENT] + "…"
    start = " " * indent + "# "
    return textwrap.wrap(line, _WIDTH, initial_indent=start, subsequent_indent=start)


def _scalar(value: Any, *, in_flow: bool) -> str:
    if not isinstance(value, str):
        return yaml.safe_dump(value).partition("\n")[0] if type(value) is float else _word(value)
    is_simple = _PLAIN.fullmatch(value) or (
        not in_flow and re.fullmatch(r"[A-Za-z](?:(?!: | #)[ -~])*(?<![ :])", value)
    )
    resolved = _READS_AS_TEXT.resolve(yaml.ScalarNode, value, (True, False))  # type: ignore[no-untyped-call]
    is_special = any(re.fullmatch(pattern, value) for pattern, _ in SCALARS.values())
    if is_simple and resolved.endswith(":str") and not is_special:
        return value
    text = value.encode(errors="replace").decode()
    quoted = yaml.safe_dump(text, default_style='"', width=2**30, allow_unicode=text.isprintable())
    return quoted.rstrip("\n")


def _word(value: Any) -> str:
    return "null" if value is None else str(value).lower()


def flow(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{flow(k)}: {flow(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(flow, value)) + "]"
    return _scalar(value, in_flow=True)


def entry(key: str, value: Any, indent: int = 0, *, is_open: bool = False) -> Iterator[str]:
    """On one line if it fits there and is not `is_open`."""
    start = f"{' ' * indent}{_scalar(key, in_flow=False)}:"
    if not isinstance(value, dict | list):
        yield f"{start} {_scalar(value, in_flow=False)}"
        return
    line = f"{start} {flow(value)}"
    can_open = value and (isinstance(value, dict) or all(isinstance(v, dict) for v in value))
    if not can_open or (len(line) <= _WIDTH and not is_open):
        yield line
        return
    yield start
    for item in [value] if isinstance(value, dict) else value:
        depth = indent + (2 if item is value else 4)
        lines = [line for k, v in item.items() for line in entry(k, v, depth)] or [
            " " * depth + "{}"
        ]
        yield lines[0] if item is value else f"{' ' * (indent + 2)}- {lines[0].lstrip()}"
        yield from lines[1:]
