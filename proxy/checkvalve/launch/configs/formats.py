"""A client's configuration: its MCP servers, and edits that leave comments and the rest alone."""

import codecs
import json
import re
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import json5
import tomlkit
from json5.dumper import ModelDumper
from json5.loader import ModelLoader

from checkvalve.core.errors import CheckvalveError

Place = tuple[str, ...]

# Claude Code, Claude Desktop and Cursor; VS Code's mcp.json and settings.json; Codex.
_TABLES = (("mcpServers",), ("servers",), ("mcp", "servers"), ("mcp_servers",))


class Edit(NamedTuple):
    """A server's new `command`, and what changes at the start of its `args`."""

    place: Place
    command: str
    dropped: int
    added: Sequence[str]


class Config:
    def __init__(self, file: Path, content: bytes) -> None:
        self.file, self.content = file, content
        self._is_toml, self._is_plain = file.suffix.lower() == ".toml", False
        try:
            self._text = content.decode("utf-8-sig")
            self._data = self._parse()
        except UnicodeDecodeError:
            raise CheckvalveError(f"{file} is not saved as UTF-8; it was left as it is") from None
        except (ValueError, RecursionError) as error:
            kind, cause = "TOML" if self._is_toml else "JSON", " ".join(str(error).split())[:200]
            raise CheckvalveError(f"{file} is not {kind}, and was left as it is: {cause}") from None

    def _parse(self) -> Any:
        if self._is_toml:
            return tomllib.loads(self._text)
        try:
            data, self._is_plain = json.loads(self._text), True
        except ValueError:
            return json5.loads(self._text)  # slow, and Claude Code's file can have megabytes
        return data

    def servers(self) -> Iterator[tuple[Place, dict[str, Any]]]:
        projects = [("projects", name, "mcpServers") for name in _table(self._data, ("projects",))]
        for place in (*_TABLES, *projects):
            for name, entry in _table(self._data, place).items():
                if isinstance(entry, dict):
                    yield (*place, name), entry

    def edited(self, edits: Sequence[Edit]) -> "Config":
        if not edits:
            return self
        wanted = self._parse()
        for edit in edits:
            _apply(wanted, edit)
        if self._is_toml:
            document = tomlkit.parse(self._text)
            for edit in edits:
                _apply(document, edit)
            text = tomlkit.dumps(document)
        elif self._is_plain:
            indent = re.search(r"\n([ \t]+)", self._text)
            text = json.dumps(wanted, indent=indent[1] if indent else 2, ensure_ascii=False) + "\n"
        else:
            text = self._with_comments(edits)
        if "\r\n" in self._text:
            text = re.sub(r"(?<!\r)\n", "\r\n", text)
        mark = codecs.BOM_UTF8 if self.content.startswith(codecs.BOM_UTF8) else b""
        result = Config(self.file, mark + text.encode(errors="backslashreplace"))
        if result._data != wanted:
            raise CheckvalveError(f"{self.file} cannot be edited safely; it was left as it is")
        return result

    def _with_comments(self, edits: Sequence[Edit]) -> str:
        model = json5.loads(self._text, loader=ModelLoader())
        for edit in edits:
            entry = model.value
            for name in edit.place:
                entry = entry.values[_position(entry, name)]
            at = _position(entry, "command")
            old, entry.values[at] = entry.values[at], _node(json.dumps(edit.command))
            entry.values[at].wsc_before, entry.values[at].wsc_after = old.wsc_before, old.wsc_after
            if _position(entry, "args") < 0:
                more = _node('{"":0, "args": []}')
                entry.keys.insert(at + 1, more.keys[1])
                entry.values.insert(at + 1, more.values[1])
            args = entry.values[_position(entry, "args")]
            args.values[: edit.dropped] = _node(json.dumps(list(edit.added))).values
            args.trailing_comma = args.trailing_comma if args.values else None
        dumper: Any = ModelDumper()
        return str(json5.dumps(model, dumper=dumper))


def _table(data: Any, place: Place) -> dict[str, Any]:
    for name in place:
        data = data.get(name) if isinstance(data, dict) else None
    return data if isinstance(data, dict) else {}


def _apply(data: Any, edit: Edit) -> None:
    for name in edit.place:
        data = data[name]
    data["command"] = edit.command
    if "args" not in data:
        data["args"] = []
    for _ in range(edit.dropped):
        del data["args"][0]
    for at, word in enumerate(edit.added):
        data["args"].insert(at, word)


def _node(text: str) -> Any:
    return json5.loads(text, loader=ModelLoader()).value


def _position(table: Any, name: str) -> int:
    """Of two equal keys, the later one counts."""
    names = [getattr(key, "characters", None) or getattr(key, "name", "") for key in table.keys]
    return max((at for at, each in enumerate(names) if each == name), default=-1)
