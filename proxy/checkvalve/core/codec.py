"""Typed values to and from the JSON that is stored or served.

The text is ASCII, as Python's own json writes it. msgspec's is several times as fast, but refuses
the lone surrogates that agents send, escapes less, and writes infinity as null. So its text is used
only where none of that can have happened.
"""

import json
from typing import Any, TypeVar

import msgspec

from checkvalve.core.values import compact

T = TypeVar("T")


def _as_base(odd: Any) -> Any:
    """For our own subclasses of text and of numbers."""
    return type(odd).__mro__[1](odd)


_quickly = msgspec.json.Encoder(enc_hook=_as_base).encode


def plain(value: Any) -> Any:
    """As JSON data."""
    return msgspec.to_builtins(value, enc_hook=_as_base)


def encode(value: Any) -> bytes:
    """Not for digests: a number may be spelt in more than one way."""
    try:
        text = _quickly(value)
        if text.isascii() and b"null" not in text and b"\x7f" not in text:
            return text
    except (TypeError, ValueError):
        pass
    return compact(plain(value)).encode()


def decode(text: bytes, kind: type[T]) -> T:
    return msgspec.convert(json.loads(text), kind)
