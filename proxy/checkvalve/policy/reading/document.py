"""Strict YAML that remembers where each value stood."""

import json
import re
from dataclasses import dataclass, field
from typing import Any, ClassVar

import yaml

from checkvalve.core.errors import CheckvalveError
from checkvalve.masking.masker import MASK, Masker

Path = tuple[str | int, ...]

SCALARS: dict[str, tuple[str, Any]] = {
    "bool": (r"true|false", lambda text: text == "true"),
    "null": (r"null|~|", lambda _: None),
    "int": (r"-?(?:0|[1-9][0-9]{0,30})", int),
    "float": (r"-?[0-9]+\.[0-9]+(?:[eE][-+]?[0-9]{1,2})?", float),
    "merge": (r"<<", str),
}

_MOST_VALUES = 500_000  # aliases can make a few lines expand without bound
_DEEPEST = 100
_MOST_MENDED_LINES = 20
_TAG = "YAML takes a leading ! for a tag"
_QUOTE_HINT = 'Put the expression in quotes, such as "!state.charge.paid".'
_LINE_END = re.compile("\r\n|[\r\n\x85\u2028\u2029]")
_KEY_AND_TEXT = re.compile(r"( *(?:- +)?[\w-]+: +)([^\s\[{|>#].*)")
_NOT_TEXT = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]")
_Parser: Any = getattr(yaml, "CBaseLoader", yaml.BaseLoader)  # libyaml is ten times as fast


@dataclass(frozen=True)
class Mistake:
    file: str
    line: int
    column: int
    cause: str
    hint: str = ""
    source: str = field(default="", compare=False)  # the line, without secrets

    def __str__(self) -> str:
        text = f"{self.file}:{self.line}:{self.column}: {self.cause}"
        return f"{text}\n  hint: {self.hint}" if self.hint else text


class PolicyError(CheckvalveError):
    def __init__(self, mistakes: list[Mistake]) -> None:
        self.mistakes = sorted(set(mistakes), key=lambda m: (m.file, m.line, m.column, m.cause))
        super().__init__("\n".join(map(str, self.mistakes)))


class _Problem(Exception):
    def __init__(self, mark: Any, cause: str, hint: str) -> None:
        self.mark, self.cause, self.hint = mark, cause, hint


class _Composer(yaml.composer.Composer, yaml.resolver.BaseResolver):
    """Knows no dates, octals, or booleans other than true and false."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [(kind, re.compile(f"(?:{pattern})$")) for kind, (pattern, _) in SCALARS.items()]
    }

    def __init__(self, text: str) -> None:
        yaml.composer.Composer.__init__(self)
        yaml.resolver.BaseResolver.__init__(self)
        parser = _Parser(text)
        self.peek_event, self.get_event = parser.peek_event, parser.get_event
        self.check_event = parser.check_event

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_tagged = getattr(self.peek_event(), "tag", None) is not None
        node: Any = super().compose_node(parent, index)
        if is_tagged:
            node.tag = "tagged"
        return node

    def documents(self) -> list[Any]:
        nodes: list[Any] = []
        while self.check_node():
            nodes.append(self.get_node())
        return [node for node in nodes if node.tag != "null"]


class Document:
    """One YAML file as plain data. Raises PolicyError if it is not strict YAML.

    With `lenient`, what can be read past is only noted in `mistakes`.
    """

    def __init__(self, file: str, content: bytes, *, lenient: bool = False) -> None:
        self.file = file
        self.mistakes: list[Mistake] = []
        self.mended: set[Path] = set()  # values that only stand in for a mistake
        self._marks: dict[Path, Any] = {}
        self._lines: list[str] = []
        self._sizes: dict[int, int] = {}
        self._budget = max(_MOST_VALUES, len(content))
        try:
            root = self._compose(self._decode(content))
            self._measure(root, 0)
            self.data = self._convert(root, ())
        except _Problem as problem:
            self._note(problem.mark, problem.cause, problem.hint)
            lenient = False
        if self.mistakes and not lenient:
            raise PolicyError(self.mistakes)

    def mistake(self, path: Path, cause: str, hint: str = "") -> Mistake:
        is_secret = path[:2] == ("credentials", "headers")
        return self._at(self._mark(path), cause, hint, is_secret=is_secret)

    def line(self, path: Path) -> int:
        return int(self._mark(path).line) + 1

    def is_mended(self, path: Path) -> bool:
        return any(path[:size] in self.mended for size in range(len(path) + 1))

    def renamed(self, old: Path, new: Path) -> None:
        """What stood at one path is now in `data` at another."""
        size = len(old)
        self._marks |= {(*new, *p[size:]): m for p, m in self._marks.items() if p[:size] == old}
        self.mended |= {(*new, *p[size:]) for p in self.mended if p[:size] == old}

    def _mark(self, path: Path) -> Any:
        while path and path not in self._marks:
            path = path[:-1]
        return self._marks.get(path)

    def _at(self, mark: Any, cause: str, hint: str, *, is_secret: bool = False) -> Mistake:
        line, column = (mark.line, mark.column) if mark else (0, 0)
        source = _without_secrets(self._line(line), is_secret)
        return Mistake(self.file, line + 1, column + 1, cause, hint, source)

    def _line(self, index: int) -> str:
        return self._lines[index] if index < len(self._lines) else ""

    def _note(self, mark: Any, cause: str, hint: str) -> None:
        self.mistakes.append(self._at(mark, cause, hint))

    def _decode(self, content: bytes) -> str:
        encoding = json.detect_encoding(content)  # YAML tells encodings apart as JSON does
        text = content.decode(encoding, errors="replace")
        self._lines = _LINE_END.split(text)
        try:
            content.decode(encoding)
        except UnicodeDecodeError as error:
            at, cause = text.index("\ufffd"), f"it is not {error.encoding.upper()}"
        else:
            if not (odd := _NOT_TEXT.search(text)):
                return text
            at, cause = odd.start(), f"it has the control character U+{ord(odd[0]):04X}"
        before = _LINE_END.split(text[:at])
        mark = yaml.Mark(self.file, at, len(before) - 1, len(before[-1]), None, 0)
        raise _Problem(mark, f"this is not readable text: {cause}", "Save it as plain UTF-8.")

    def _compose(self, text: str) -> Any:
        try:
            nodes = _Composer(text).documents()
        except yaml.MarkedYAMLError as error:
            return self._compose(self._past(error, text))
        except RecursionError:
            raise _Problem(None, "the file is nested too deeply", "Flatten it.") from None
        if not nodes:
            raise _Problem(None, "the file is empty", "A policy needs version, api and upstream.")
        if len(nodes) > 1:
            hint = "Keep one API in each file."
            self._note(nodes[1].start_mark, "the file has a second document", hint)
        return nodes[0]

    def _past(self, error: Any, text: str) -> str:
        """Notes a syntax error. If quotes were all that was missing, the text with them."""
        mark, lines = error.problem_mark, _LINE_END.split(text)
        line = lines[mark.line] if mark.line < len(lines) else ""
        cause = f"this is not valid YAML: {error.problem}"
        if error.context_mark and error.context_mark.line != mark.line:
            cause += f" ({error.context}, from line {error.context_mark.line + 1})"
        parts = _KEY_AND_TEXT.fullmatch(line)
        if not parts or mark.column < parts.start(2) or len(self.mistakes) >= _MOST_MENDED_LINES:
            raise _Problem(mark, cause, _syntax_hint(line))
        if line != self._line(mark.line):  # so the quotes were not it
            raise PolicyError(self.mistakes)
        if parts[2].startswith("!"):
            mark = yaml.Mark(self.file, 0, mark.line, parts.start(2), None, 0)
            self._note(mark, _TAG, _QUOTE_HINT)
        else:
            self._note(mark, cause, _syntax_hint(line))
        lines[mark.line] = parts[1] + "!mended"
        return "\n".join(lines)

    def _measure(self, node: Any, depth: int) -> int:
        """How many values it expands to, without expanding it. Long text counts as several."""
        if isinstance(node, yaml.ScalarNode):
            return 1 + len(node.value) // 20
        if id(node) not in self._sizes and depth <= _DEEPEST:
            is_list = isinstance(node, yaml.SequenceNode)
            parts = node.value if is_list else (part for pair in node.value for part in pair)
            self._sizes[id(node)] = 1 + sum(self._measure(part, depth + 1) for part in parts)
        if depth > _DEEPEST or self._sizes[id(node)] > self._budget:
            raise _unbounded(node)
        return self._sizes[id(node)]

    def _convert(self, node: Any, path: Path) -> Any:
        if len(path) > _DEEPEST:
            raise _unbounded(node)
        self._marks.setdefault(path, node.start_mark)
        if node.tag == "tagged":
            if all(mistake.line != node.start_mark.line + 1 for mistake in self.mistakes):
                self._note(node.start_mark, _TAG, _QUOTE_HINT)
            self.mended.add(path)
            return None
        if isinstance(node, yaml.SequenceNode):
            return [self._convert(item, (*path, i)) for i, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            data = {}
            for name, (key, value) in self._entries(node, len(path)).items():
                self._marks[(*path, name)] = key.start_mark
                data[name] = self._convert(value, (*path, name))
            return data
        return SCALARS[node.tag][1](node.value) if node.tag in SCALARS else node.value

    def _entries(self, node: Any, depth: int) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        """A mapping's keys and values, with those of its merge keys underneath."""
        if depth > _DEEPEST:
            raise _unbounded(node)
        if not isinstance(node, yaml.MappingNode):
            self._note(node.start_mark, "<< can only merge a mapping", "Give it an alias of one.")
            return {}
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            if key.tag == "tagged" or not isinstance(key, yaml.ScalarNode):
                self._note(key.start_mark, "a key must be plain text", "Put the value in quotes.")
            elif key.tag == "merge":
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    for name, entry in self._entries(source, depth + 1).items():
                        merged.setdefault(name, entry)
            elif key.value in own:
                hint = f"It is also on line {own[key.value][0].start_mark.line + 1}; keep one."
                self._note(key.start_mark, f"the key {key.value!r} is given twice", hint)
            else:
                own[key.value] = (key, value)
        return merged | own


def _unbounded(node: yaml.Node) -> _Problem:
    hint = "Look for aliases that contain each other."
    return _Problem(node.start_mark, "the file expands without bound", hint)


def _without_secrets(line: str, is_secret: bool) -> str:
    masker = Masker()
    line = re.sub(r"(?<=://)[^/\s]+(?=@)", MASK, masker.mask(line, clip=False))
    for key in re.finditer(r"""([\w-]{1,80})["']?:\s*(?=\S)""", line):
        if is_secret or key[1] == "headers" or masker.hides_below("headers", key[1]):
            return line[: key.end()] + MASK
    return line


def _syntax_hint(line: str) -> str:
    if line.startswith("```"):
        return "Remove the lines with ```, which are Markdown."
    if "\t" in line:
        return "Indent with spaces, not tabs."
    if "\xa0" in line:
        return "The line has a no-break space; type a plain one."
    if re.search(r":\s+!", line):
        return _QUOTE_HINT
    if re.search(r"[\[{].*\{\w+\}", line):
        return "Inside [ ] or { }, quote a value that has braces."
    return "Check the indentation, and quote a value that holds ': ' or starts with a symbol."
