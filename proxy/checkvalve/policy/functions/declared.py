"""The functions that Checkvalve adds to CEL.

The runtime picks an overload by each argument's concrete type, so each combination is declared.
"""

import base64
import itertools
import json
import secrets
from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial
from typing import Any

from cel_expr_python import cel

from checkvalve.core.verdicts import Ref
from checkvalve.policy.functions.secrets import kinds_in
from checkvalve.policy.origins.asking import came_from
from checkvalve.policy.origins.links import links
from checkvalve.policy.shell import functions as shell

MOST_PARAMS = 6
_LONGEST_JSON = 256 * 1024

_T = cel.Type
_JSON_TYPES = (_T.NULL, _T.BOOL, _T.INT, _T.DOUBLE, _T.STRING, _T.LIST, _T.MAP)
# Unguessable, so that a map which an agent sent can never pass for a resource.
_REF_MARK = secrets.token_hex(8)


def _declare(
    name: str, signatures: Iterable[Sequence[cel.Type]], impl: Callable[..., Any]
) -> cel.FunctionDecl:
    overloads = [
        cel.Overload(f"checkvalve_{name}_{number}", _T.DYN, list(parameters), impl=impl)
        for number, parameters in enumerate(signatures)
    ]
    return cel.FunctionDecl(name, overloads)


def _sum(numbers: list[Any]) -> Any:
    if any(type(number) not in (int, float) for number in numbers):
        raise TypeError("sum() takes a list of numbers")
    return sum(numbers)


def _coalesce(first: Any, second: Any) -> Any:
    return second if first is None else first


def _pick(source: dict[Any, Any], keys: list[Any]) -> dict[Any, Any]:
    return {key: source[key] for key in keys if key in source}


def _from_base64(text: str) -> str:
    """Also the form for URLs, and without padding, as in a JWT."""
    bare = text.rstrip("=")
    try:
        decoded = base64.b64decode(bare + "=" * (-len(bare) % 4), b"-_", validate=True).decode()
    except ValueError:
        raise ValueError("base64.decode() takes UTF-8 text in base64") from None
    if "\0" in decoded:  # the runtime would cut the text there
        raise ValueError("base64.decode() found a NUL character")
    return decoded


def _from_json(text: str) -> Any:
    def fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            raise ValueError
        return found

    def number(digits: str) -> int | float:
        value = int(digits) if digits.lstrip("-").isdecimal() else float(digits)
        if not abs(value) < 2**63:  # also NaN
            raise ValueError
        return int(value) if value % 1 == 0 else value

    try:
        if len(text) > _LONGEST_JSON or "\\u0000" in text:
            raise ValueError
        numbers = dict.fromkeys(("parse_int", "parse_float", "parse_constant"), number)
        return json.JSONDecoder(object_pairs_hook=fields, **numbers).decode(text)  # type: ignore[arg-type]
    except (ValueError, RecursionError):
        limit = f"of at most {_LONGEST_JSON} characters"
        raise ValueError(f"json.decode() takes JSON {limit}, with no field given twice") from None


def newer_helpers(taken: Container[str]) -> list[cel.FunctionDecl]:
    """An older policy may have a resource with one of these names, and keeps it."""
    scripts = [[kind, *more] for kind in (_T.STRING, _T.LIST) for more in ([], [_T.STRING])]
    declared: list[tuple[str, Iterable[Sequence[cel.Type]], Callable[..., Any]]] = [
        ("base64.decode", [[_T.STRING]], _from_base64),
        ("json.decode", [[_T.STRING]], _from_json),
        ("came_from", itertools.product(_JSON_TYPES, [_T.LIST]), came_from),
        ("links", itertools.product(_JSON_TYPES), links),
        ("secrets", itertools.product(_JSON_TYPES), kinds_in),
        ("shell.commands", scripts, shell.commands),
        ("shell.in_javascript", [[_T.STRING]], shell.in_javascript),
        ("shell.patched", [[_T.STRING]], shell.patched),
        ("shell.below", [[_T.STRING, _T.STRING]], shell.below),
    ]
    return [_declare(*one) for one in declared if one[0] not in taken]


def helpers() -> list[cel.FunctionDecl]:
    """No resource can have these names. A new function goes into `newer_helpers`."""
    return [
        _declare("sum", [[_T.LIST]], _sum),
        _declare("coalesce", itertools.product(_JSON_TYPES, repeat=2), _coalesce),
        _declare("pick", [[_T.MAP, _T.LIST]], _pick),
    ]


def _reference(api: str, resource: str, *params: str | int) -> dict[str, list[Any]]:
    return {_REF_MARK: [api, resource, *params]}


def resource_function(name: str, api: str, resource: str, arity: int) -> cel.FunctionDecl:
    """A function that names a resource. It fetches nothing: `as_ref` reads its result."""
    signatures = itertools.product((_T.STRING, _T.INT), repeat=arity)
    return _declare(name, signatures, partial(_reference, api, resource))


def as_ref(value: Any) -> Ref | None:
    if not isinstance(value, dict) or _REF_MARK not in value:
        return None
    api, resource, *params = value[_REF_MARK]
    return Ref(api, resource, tuple(map(str, params)), tuple(params))
