"""Who a client of the proxy port says it is. The gateway, which has the store, checks that."""

import asyncio
import base64
import contextlib
from dataclasses import dataclass, field
from urllib.parse import unquote

from mitmproxy import http

from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.server.note import AGENT_HEADER, NOTE_HEADER, TOKEN_HEADER, Note
from checkvalve.store.base import TIMEOUT


@dataclass(frozen=True, slots=True)
class Login:
    user: str = ""
    token: str = field(default="", repr=False)

    def __bool__(self) -> bool:
        return bool(self.user or self.token)

    def updated(self, request: http.Request) -> "Login":
        """What a request says takes the place of what its tunnel said."""
        user = password = ""
        scheme, _, encoded = request.headers.get("Proxy-Authorization", "").partition(" ")
        if scheme.lower() == "basic":
            with contextlib.suppress(ValueError):
                pair = base64.b64decode(encoded).decode(errors="replace")
                user, _, password = pair.partition(":")
                user = unquote(user)  # axios leaves it escaped, and no name has a %
        return Login(user or self.user, request.headers.get(TOKEN_HEADER) or password or self.token)

    def named(self, request: http.Request) -> "Login":
        """For a request that the gateway will not see."""
        return Login(self.user or request.headers.get(AGENT_HEADER, ""), self.token)


async def ask(note: Note, gateway: tuple[str, int], secret: str) -> bytes:
    """The status of the gateway's answer; empty if there was none."""
    question = f"GET / HTTP/1.0\r\n{NOTE_HEADER}: {note.encode(secret)}\r\n\r\n".encode()
    with contextlib.suppress(OSError):  # a timeout too
        async with asyncio.timeout(2 * TIMEOUT):
            reader, writer = await asyncio.open_connection(*gateway)
            with contextlib.closing(writer):
                writer.write(question)
                return b"".join((await reader.readline()).split()[1:2])
    return b""


async def check(login: Login, gateway: tuple[str, int], secret: str) -> None:
    """Raises a Refusal unless the token is that agent's."""
    status = await ask(Note("", user=login.user, token=login.token, question=True), gateway, secret)
    if status == b"403":
        reason = "A host that no policy names needs the agent's token before the tunnel is opened."
        raise Refusal(Verdict.BLOCKED, reason)
    if status != b"204":
        raise Refusal(Verdict.UNAVAILABLE, "The agent's token could not be checked.")
