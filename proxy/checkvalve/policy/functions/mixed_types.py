"""Arithmetic for operands whose types differ only because of how JSON holds them.

A price of 46.0 comes as the integer 46, and a time or duration that is kept in `vars` as seconds.
CEL has no operator for such a pair, and refuses a second declaration of one. So an expression is
checked as usual, and run in this environment only if it meets such a pair.
"""

import itertools
import math
import operator
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from cel_expr_python import cel

_T = cel.Type
_NUMBERS = [(_T.INT, _T.DOUBLE), (_T.DOUBLE, _T.INT)]
_TIMES = [
    pair
    for number, time in itertools.product((_T.INT, _T.DOUBLE), (_T.TIMESTAMP, _T.DURATION))
    for pair in ((number, time), (time, number))
]
_OPERATORS: dict[str, tuple[Callable[..., Any], list[Any]]] = {
    "_+_": (operator.add, _NUMBERS + _TIMES),
    "_-_": (operator.sub, _NUMBERS + _TIMES),
    "_*_": (operator.mul, _NUMBERS),
    "_/_": (operator.truediv, _NUMBERS),
    "_%_": (math.fmod, [*_NUMBERS, (_T.DOUBLE, _T.DOUBLE)]),
    "_<_": (operator.lt, _TIMES),
    "_<=_": (operator.le, _TIMES),
    "_>_": (operator.gt, _TIMES),
    "_>=_": (operator.ge, _TIMES),
}
_OF_A_WHOLE_NUMBER: dict[str, Callable[[int], Any]] = {
    **dict.fromkeys(("math.ceil", "math.floor", "math.round", "math.trunc"), float),
    **dict.fromkeys(("math.isInf", "math.isNaN"), lambda _: False),
    "math.isFinite": lambda _: True,
}


def _seconds(value: Any) -> Any:
    if isinstance(value, datetime | timedelta):
        value = value.timestamp() if isinstance(value, datetime) else value.total_seconds()
        return int(value) if value.is_integer() else value
    return value


def _apply(function: Callable[..., Any], *operands: Any) -> Any:
    return function(*map(_seconds, operands))


def config() -> cel.EnvConfig:
    names = "".join(f"  - name: '{name}'\n" for name in _OPERATORS)
    return cel.NewEnvConfigFromYaml(f"stdlib:\n  exclude_functions:\n{names}")


def operators() -> list[cel.FunctionDecl]:
    whole = {name: (function, [(_T.INT,)]) for name, function in _OF_A_WHOLE_NUMBER.items()}
    return [
        cel.FunctionDecl(
            name,
            [
                cel.Overload(
                    f"mixed{name}{at}", _T.DYN, list(types), impl=partial(_apply, function)
                )
                for at, types in enumerate(signatures)
            ],
        )
        for name, (function, signatures) in (_OPERATORS | whole).items()
    ]
