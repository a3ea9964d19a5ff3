"""What a link needs to know of a JSON-RPC line. Judging one is the engine's work."""

import json
import re
from typing import Any

from checkvalve.core.http import Headers, Reply
from checkvalve.core.values import compact, dig

META = "io.modelcontextprotocol/"

_SCALAR = rb'\s*(?:"(?:[^"\\]|\\.)*"|-?[0-9]+)\s*'
_ID = rb'\s*"id"\s*:(' + _SCALAR + rb")"
_OTHER = rb'\s*"(?:jsonrpc|method)"\s*:' + _SCALAR
_ID_FIRST = re.compile(rb"\s*\{(?:" + _OTHER + rb",)*" + _ID + rb",")
_ID_LAST = re.compile(rb"," + _ID + rb"(?:," + _OTHER + rb")*\}\s*$")


def parse(line: bytes) -> Any:
    """None if it is not JSON."""
    try:
        return json.loads(line.decode(errors="replace"))
    except (ValueError, RecursionError):
        return None


def request_id(message: Any) -> str | int | None:
    """None unless the message awaits an answer."""
    is_request = isinstance(message, dict) and "method" in message
    return message["id"] if is_request and type(message.get("id")) in (str, int) else None


def meta_of(message: Any) -> dict[str, Any]:
    meta = dig(message, "params._meta")
    return meta if isinstance(meta, dict) else {}


def id_in(excerpt: bytes) -> Any:
    """Of a line that was too long to keep. SDKs write the id before or after the payload."""
    found = _ID_FIRST.match(excerpt) or _ID_LAST.search(excerpt)
    return parse(found[1]) if found else None


def has_method(excerpt: bytes) -> bool:
    return bool(re.match(rb'\s*\{(?:\s*"\w+"\s*:' + _SCALAR + rb',)*\s*"method"', excerpt))


def error(to: Any, text: str, code: int = -32000) -> bytes:
    return compact({"jsonrpc": "2.0", "id": to, "error": {"code": code, "message": text}}).encode()


class Whole:
    """A reply that is all there, as the engine reads one."""

    def __init__(self, body: bytes, status: int = 200) -> None:
        headers = Headers({"Content-Type": "application/json", "Content-Length": str(len(body))})
        self.head, self._body = Reply(status, headers), body

    async def read(self) -> bytes:
        piece, self._body = self._body, b""
        return piece

    def close(self) -> None:
        return
