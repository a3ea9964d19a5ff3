"""Tells the gateway, which has the log, of the hosts that agents call and no policy names."""

import asyncio
import logging
import time

from checkvalve.server.note import Note
from checkvalve.server.proxy import logins
from checkvalve.server.proxy.logins import Login

log = logging.getLogger(__name__)

_AGAIN_AFTER = 3600.0
_MOST = 10_000  # in that time, so that a crawler cannot fill the log


class Visits:
    """Each host once an hour for each run. No call waits for its report."""

    def __init__(self, gateway: tuple[str, int], secret: str) -> None:
        self._gateway, self._secret = gateway, secret
        self._told: set[tuple[str, str, str]] = set()
        self._since = time.monotonic()
        self._waiting: asyncio.Queue[Note] = asyncio.Queue(_MOST)

    def note(self, login: Login, origin: str, verdict: str) -> None:
        if time.monotonic() - self._since > _AGAIN_AFTER:
            self._told, self._since = set(), time.monotonic()
        visit = login.user[:300], origin[:300], verdict
        if visit in self._told or len(self._told) >= _MOST or self._waiting.full():
            return
        self._told.add(visit)
        if len(self._told) == _MOST:
            log.warning("no more unknown hosts are logged this hour, after %d", _MOST)
        self._waiting.put_nowait(
            Note("", user=visit[0], token=login.token, question=True, visit=visit[1:])
        )

    async def report(self) -> None:
        while True:
            note = await self._waiting.get()
            if await logins.ask(note, self._gateway, self._secret) != b"204" and note.visit:
                self._told.discard((note.user, *note.visit))  # so the next call tries again
