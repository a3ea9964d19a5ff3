"""Typed values to and from the JSON that is stored or served.

The text goes through Python's own json. Agents send lone surrogates, and msgspec's refuses them.
"""

import json
from typing import Any, TypeVar

import msgspec

from checkvalve.core.values import compact

T = TypeVar("T")


def plain(value: Any) -> Any:
    """As JSON data. The hook is for our own subclasses of text and of numbers."""
    return msgspec.to_builtins(value, enc_hook=lambda odd: type(odd).__mro__[1](odd))


def encode(value: Any) -> bytes:
    return compact(plain(value)).encode()


def decode(text: bytes, kind: type[T]) -> T:
    return msgspec.convert(json.loads(text), kind)
