"""All that is read from the text of a CEL expression. The runtime gives no syntax tree."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

# What an expression reads of a value: some of its fields, or (None) all of it.
Reads = dict[str, "Reads | None"]
Chain = tuple[str, ...]

_STRING = "|".join(
    [r"[rR]'''.*?'''", r'[rR]""".*?"""', r"[rR]'[^']*'", r'[rR]"[^"]*"']
    + [rf"{q}(?:\\.|[^\\])*?{q}" for q in ("'''", '"""', "'", '"')]
)
_FIELD = r"""\.\??(\w++)(?!\s*(?:\(|//))|\[\??(?:'([\w .-]*)'|"([\w .-]*)")\]"""
_CHAIN = re.compile(rf"(?<=[\w)\]])\.\??\w+|(?P<root>\w+)(?P<fields>(?:{_FIELD})*)")
_CHAIN_IN_CODE = re.compile(rf"//[^\n]*|[bB]?(?:{_STRING})|{_CHAIN.pattern}", re.DOTALL)
_CONSTANT = re.compile(
    rf"//[^\n]*|[bB]?(?:{_STRING})|constants\.(?P<name>\w+)|(?:\.\??)?\w+", re.DOTALL
)
_TOKEN = re.compile(rf"//[^\n]*|[bB]?(?:{_STRING})|\w+|\S", re.DOTALL)
_NO_CODE = re.compile(rf"//[^\n]*|[bB]?(?:{_STRING})|(\w+)", re.DOTALL)
_NULL_CHECK = re.compile(r"(?<=\w)(?=\s*[!=]=\s*null\b)")
_ARGUMENT = re.compile(r"args\.(\w+)|args\.\?(\w+)\.orValue\([\w.]+\)")
_THRESHOLD = re.compile(r"((?:args|vars)(?:\.\w+)+) *([<>])=? *([0-9]+(?:\.[0-9]+)?)")
_NUMBER = r"(?:0x[0-9a-f]+|[0-9]*\.?[0-9]+(?:e[-+]?[0-9]+)?)"
# A number that is only compared with, or is an index, is never the result.
_RESULT = re.compile(rf"[<>=]\s*{_NUMBER}|(?<=[\w)\]])\[\??[0-9]+\]|[a-z_]\w*|({_NUMBER})", re.I)


def reads(source: str, names: Collection[str], *, also_in_strings: bool = False) -> Reads:
    """Finds chains such as `args.a.b`. Where one ends, all that lies below counts as read."""
    tree: Reads = {}
    for token in (_CHAIN if also_in_strings else _CHAIN_IN_CODE).finditer(source):
        if token["root"] not in names:
            continue
        fields = [field[field.lastindex or 0] for field in re.finditer(_FIELD, token["fields"])]
        *parents, last = token["root"], *fields
        level: Reads | None = tree
        for name in parents:
            level = level.setdefault(name, {}) if level is not None else None
        if level is not None:
            level[last] = None
    return tree


def with_constants(source: str, constants: Mapping[str, Any]) -> str:
    """With each value written out, so that audits, approvals and the log see what is in force.

    Raises KeyError for a constant that is not there.
    """

    def written_out(token: re.Match[str]) -> str:
        return _literal(constants[token["name"]]) if token["name"] else token[0]

    return _CONSTANT.sub(written_out, source) if constants else source


def _literal(value: Any) -> str:
    """CEL reads JSON, but takes the items of one list or map to be of one type unless told."""
    if isinstance(value, list | dict):
        items = list(value.values() if isinstance(value, dict) else value)
        is_alike = len(set(map(type, items))) < 2 and not any(
            type(i) in (list, dict) for i in items
        )
        texts = [_literal(item) if is_alike else f"dyn({_literal(item)})" for item in items]
        if isinstance(value, list):
            return f"[{', '.join(texts)}]"
        pairs = (f"{_literal(key)}: {text}" for key, text in zip(value, texts, strict=True))
        return f"{{{', '.join(pairs)}}}"
    return json.dumps(value, ensure_ascii=False)


def arguments_of(function: str, source: str) -> Iterator[list[str]]:
    """Of each call of the function, in an expression that has compiled."""
    brackets: list[tuple[str, list[int]]] = []  # the word before each, and where its parts begin
    before = ""
    for token in _TOKEN.finditer(source):
        if token[0] in ("(", "[", "{"):
            brackets.append((before, [token.end()]))
        elif token[0] == ",":
            brackets[-1][1].append(token.end())
        elif token[0] in (")", "]", "}"):
            name, starts = brackets.pop()
            if name == function:
                ends = [*starts[1:], token.end()]
                yield [source[start : end - 1] for start, end in zip(starts, ends, strict=True)]
        before = token[0]


def only_code(source: str) -> str:
    """With spaces in the place of its strings and comments."""
    return _NO_CODE.sub(lambda found: " " * len(found[0]) if found[1] is None else found[0], source)


def chains(tree: Reads) -> Iterator[Chain]:
    for name, below in tree.items():
        yield from [(name, *rest) for rest in chains(below)] if below else [(name,)]


def sparing_null_checks(source: str) -> str:
    """Text in which `x != null` reads a made-up field of x, and so none of its real ones."""
    return _NULL_CHECK.sub(".only_its_presence", source)


def passed_argument(source: str) -> str | None:
    """The argument's name, if the expression does nothing but pass one on."""
    found = _ARGUMENT.fullmatch(source)
    return found[found.lastindex or 0] if found else None


def threshold(source: str) -> tuple[str, str, float] | None:
    """The value, `<` or `>`, and the number, if the expression only compares the two."""
    found = _THRESHOLD.fullmatch(source)
    return (found[1], found[2], float(found[3])) if found else None


def may_give_zero(source: str) -> bool:
    return any(re.fullmatch(r"0x0+|[0.]+(e.*)?", n, re.I) for n in _RESULT.findall(source))
