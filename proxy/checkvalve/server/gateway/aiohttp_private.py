"""Every use of a private name of aiohttp. `check` fails at start-up if one has gone.

pyproject.toml has an upper bound on aiohttp for this file's sake.
"""

from collections.abc import Callable

import aiohttp
from aiohttp import http_writer, web

from checkvalve.core.errors import CheckvalveError
from checkvalve.core.http import Headers, Reply

_ADDED_BY_AIOHTTP = ("Content-Type", "Date", "Server")
_NEEDED = {
    http_writer: ["_serialize_headers"],
    aiohttp.ClientSession: ["_prepare_headers"],
    web.StreamResponse: ["_write_headers", "_send_headers_immediately"],
    web.RequestHandler: [
        "_request_count",
        "_current_request",
        "_waiter",
        "_messages",
        "_payload_parser",
    ],
}


def check() -> None:
    for owner, names in _NEEDED.items():
        if missing := [name for name in names if not hasattr(owner, name)]:
            raise CheckvalveError(
                f"aiohttp {aiohttp.__version__} lacks {missing[0]}; install an earlier one"
            )


def send_headers_unchanged(session: aiohttp.ClientSession) -> None:
    """aiohttp keeps one of two headers that differ in case, and drops bytes that are not UTF-8.

    The second is mended for the whole process, and so for replies too.
    """
    check()
    session._prepare_headers = Headers  # type: ignore[method-assign, assignment]
    if not isinstance(http_writer._serialize_headers, _AnyBytes):
        http_writer._serialize_headers = _AnyBytes(http_writer._serialize_headers)


class _AnyBytes:
    def __init__(self, of_ascii: Callable[[str, Headers], bytes]) -> None:
        self._of_ascii = of_ascii

    def __call__(self, status_line: str, headers: Headers) -> bytes:
        if all(map(str.isascii, headers.values())):
            return self._of_ascii(status_line, headers)
        lines = [status_line, *(f"{name}: {value}" for name, value in headers.items())]
        if any("\r" in line or "\n" in line for line in lines):
            raise ValueError("a header holds a line break")
        return "\r\n".join([*lines, "", ""]).encode(errors="surrogateescape")


class VerbatimResponse(web.StreamResponse):
    """Sends the upstream's headers and no others."""

    def __init__(self, head: Reply) -> None:
        super().__init__(status=head.status, reason=head.reason, headers=head.headers)
        self._absent = [name for name in _ADDED_BY_AIOHTTP if name not in head.headers]

    async def _write_headers(self) -> None:
        for name in self._absent:
            self.headers.popall(name, None)
        await super()._write_headers()


class WholeResponse(VerbatimResponse):
    _send_headers_immediately = False  # one packet with the body


def heads_read(connection: web.RequestHandler) -> int:
    return connection._request_count


def expects_head(connection: web.RequestHandler) -> bool:
    """A client may begin its next request while this one is open."""
    request = connection._current_request
    is_past_body = request.content.is_eof() if request else connection._waiter is not None
    return is_past_body and not connection._messages and connection._payload_parser is None
