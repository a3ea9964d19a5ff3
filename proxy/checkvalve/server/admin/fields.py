"""Reads a request's fields, and writes a reply.

A field that a route does not know is refused. Its sender meant something by it, such as a smaller
amount, and must not be told that this was done.
"""

import contextlib
import math
from collections.abc import Collection, Iterable
from typing import Any

from aiohttp import web

from checkvalve.core import codec
from checkvalve.core.errors import UsageError
from checkvalve.engine.context import Context
from checkvalve.policy.redactor import Redactor

_LONGEST_TEXT = 2000


def as_json(view: object) -> web.Response:
    return web.json_response(codec.plain(view))


def _check_names(given: Iterable[str], known: Collection[str], what: str) -> None:
    for name in given:
        if name not in known:
            takes = ", ".join(known) or "none"
            raise UsageError(f"there is no {what} {name[:100]!r} here; this route takes: {takes}")


async def any_fields(request: web.Request) -> dict[str, Any]:
    try:
        body: Any = await request.json() if request.body_exists else {}
    except ValueError:
        body = None
    if not isinstance(body, dict):
        raise UsageError("the body must be a JSON object")
    return body


async def body_fields(request: web.Request, *known: str) -> dict[str, Any]:
    _check_names(body := await any_fields(request), known, "field")
    return body


def all_text(body: dict[str, Any]) -> dict[str, str]:
    if not all(isinstance(value, str) for value in body.values()):
        raise UsageError("the body must be a JSON object whose values are text")
    if any(len(value) > _LONGEST_TEXT for value in body.values()):
        raise UsageError(f"a value has at most {_LONGEST_TEXT} characters")
    return body


async def text_fields(request: web.Request, *known: str) -> dict[str, str]:
    return all_text(await body_fields(request, *known))


def note_in(ctx: Context, body: dict[str, str]) -> str:
    """Without secrets, as it is stored, logged and told to others."""
    return str(Redactor(ctx.policy).fields(body.get("note", ""), clip=False))


def check_query(request: web.Request, *known: str) -> None:
    _check_names(request.query, known, "parameter")


def flag(request: web.Request, name: str) -> bool:
    """On if it is there, unless its value says no."""
    return request.query.get(name, "0").lower() not in ("0", "false", "no", "off")


def whole_number(request: web.Request, name: str, default: int, least: int = 0) -> int:
    text = request.query.get(name, str(default))
    if not (text.isdecimal() and len(text) < 7 and int(text) >= least):
        raise UsageError(f"{name} must be a whole number from {least}, and below a million")
    return int(text)


def unix_time(request: web.Request, name: str) -> float | None:
    if name not in request.query:
        return None
    with contextlib.suppress(ValueError):
        if math.isfinite(at := float(request.query[name])):
            return at
    raise UsageError(f"{name} must be a Unix time")
