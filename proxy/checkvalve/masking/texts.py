"""Finds where the secrets stand in text that has fields of its own: GraphQL, XML and URLs.

Whatever is masked is hidden from a reviewer too. So in free text, names count only inside URLs.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

from checkvalve.masking.names import URL_SECRETS

Hides = Callable[[str, str], bool]  # is given a field's parent and its name
Span = tuple[int, int]

_MOST_TOKENS = 50_000
_STRUCTURED = re.compile(
    r"\s*+(?:#.*\n\s*+)*+(?:query\b|mutation\b|subscription\b|fragment\b|[{[])"
)
_FIELD = re.compile(r'\b(\w++)"?\s*+:\s*+(?:"""((?s:.*?))(?:"""|\Z)|"((?:[^"\\]|\\.)*+)|(\d++))?')
_TAG = re.compile(r"<((?:[\w.-]++:)?([\w.-]++))([^<>]*+)>")
_ATTRIBUTE = re.compile(r"""(?<![\w.-])([\w.-]++)\s*+=\s*+(?:"([^"]*+)"|'([^']*+)')""")
_IN_URL = r"""[^\s/\\?#"`<>{}|]"""
_LOGIN = re.compile(rf"://(?:(?:(?![:@]){_IN_URL})*+:({_IN_URL}+)|([\w.~-]{{20,}}+))@")
_VARIABLE = re.compile(r"\b(\w++)\s*+:\s*+\$(\w++)")
# Where parameters can stand: in a URL, or in a text that is a path, a form or a connection string.
_WITH_PARAMETERS = re.compile(r"://\S++|\A(?:[/?]|[\w.%\[\]-]++=)\S*+")
_PARAMETER = re.compile(r"""(?:^|[?&;#])([\w.%\[\]-]++)=([^\s&;#"'`<>(){}|]++)""")


def _matched(match: re.Match[str]) -> Span:
    return match.span(match.lastindex or 0)


def secret_spans(text: str, hides: Hides) -> list[Span]:
    spans = list(_in_xml(text, hides)) if text.lstrip("\ufeff \t\r\n")[:1] == "<" else []
    spans += in_graphql(text, hides)[0]
    spans += map(_matched, _LOGIN.finditer(text))
    extra = URL_SECRETS if "://" in text else ()
    for place in _WITH_PARAMETERS.finditer(text):
        found = _PARAMETER.finditer(text, *place.span())
        spans += [m.span(2) for m in found if hides("", m[1]) or m[1] in extra]
    return sorted(spans)


def in_graphql(text: str, hides: Hides) -> tuple[list[Span], set[str]]:
    """The secret arguments, and the variables that stand for one. Also serves for broken JSON."""
    if not _STRUCTURED.match(text):
        return [], set()
    named = [m for m in _FIELD.finditer(text) if hides("card", m[1]) or hides(m[1], "number")]
    if not named:
        return [], set()
    import graphql  # slow to load, and most servers never need it

    found: list[tuple[str, Any]] = []
    try:
        _arguments(graphql.parse(text, max_tokens=_MOST_TOKENS), "", hides, found)
    except (graphql.GraphQLError, RecursionError):
        spans = [_matched(m) for m in named if m.lastindex != 1 and hides("", m[1])]
        return spans, {m[2] for m in _VARIABLE.finditer(text) if hides("", m[1])}
    variables = {name for name, node in found if node is None}
    literals = (node for name, node in found if node and (not name or name in variables))
    return [_inside_quotes(text, node.loc.start, node.loc.end) for node in literals], variables


def _arguments(node: Any, parent: str, hides: Hides, found: list[tuple[str, Any]]) -> None:
    """Adds ("", a secret value), (a secret variable, None), or (any variable, its default)."""
    if node.kind in ("argument", "object_field"):
        name, is_variable = node.name.value, node.value.kind == "variable"
        if is_variable and (hides(parent, name) or hides(name, "number")):
            found.append((node.value.name.value, None))
        elif hides(parent, name):
            found.append(("", node.value))
        parent = name
    elif node.kind == "variable_definition" and node.default_value:
        name = node.variable.name.value
        found.append(("" if hides("", name) else name, node.default_value))
    elif node.kind == "variable" and hides("", parent):
        found.append((node.name.value, None))
    for value in (getattr(node, key) for key in node.keys):
        for child in value if isinstance(value, tuple | list) else [value]:
            if hasattr(child, "kind"):
                _arguments(child, parent, hides, found)


def _inside_quotes(text: str, start: int, end: int) -> Span:
    quotes = 3 if text.startswith('"""', start) else int(text[start] == '"')
    return start + quotes, end - quotes


def _in_xml(text: str, hides: Hides) -> Iterator[Span]:
    at, parent = 0, ""
    while tag := _TAG.search(text, at):
        at = tag.end()
        yield from (
            _matched(m) for m in _ATTRIBUTE.finditer(text, *tag.span(3)) if hides(tag[2], m[1])
        )
        if tag[3].endswith("/"):
            continue
        if hides(parent, tag[2]):
            if (end := text.find(f"</{tag[1]}", at)) < 0:
                return  # it is no XML
            yield at, (at := end)
        elif text[at : at + 200].lstrip()[:1] == "<":
            parent = tag[2]
