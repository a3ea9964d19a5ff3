"""Tickets and sessions. They are in the store, sealed, so that they work at every replica."""

import re
import secrets
from typing import NamedTuple

from checkvalve.engine.context import Context
from checkvalve.store.base import Conflict, Delete, Expect, Put

TICKET_LIFE = 300.0
SESSION_LIFE = 12 * 3600.0

_TICKET, _SESSION = "cvk", "cvs"


class Session(NamedTuple):
    token: str  # checked at each request, so that revoking it ends the session
    name: str  # for the record, if it is the admin token
    expires_at: float


class Sessions:
    def __init__(self, context: Context) -> None:
        self._store = context.store
        self._vault = context.vault

    async def issue_ticket(self, token: str, name: str) -> str:
        ticket, put = self._new(_TICKET, token, name, TICKET_LIFE)
        await self._store.commit([put])
        return ticket

    async def redeem(self, ticket: str) -> str | None:
        if not (found := await self._read(_TICKET, ticket)):
            return None
        session, unused = found
        secret, put = self._new(_SESSION, session.token, session.name, SESSION_LIFE)
        try:
            await self._store.commit([unused, Delete(unused.key), put])
        except Conflict:
            return None
        return secret

    async def find(self, secret: str) -> Session | None:
        found = await self._read(_SESSION, secret)
        return found[0] if found else None

    async def end(self, secret: str) -> None:
        await self._store.commit([Delete(self._key(secret))])

    def _new(self, kind: str, token: str, name: str, life: float) -> tuple[str, Put]:
        secret = f"{kind}_{secrets.token_hex(24)}"
        key, session = self._key(secret), Session(token, name, self._store.now() + life)
        return secret, Put(key, self._vault.seal(key, session), life)

    async def _read(self, kind: str, secret: str) -> tuple[Session, Expect] | None:
        if not re.fullmatch(kind + "_[0-9a-f]{48}", secret):
            return None
        key = self._key(secret)
        (entry,) = await self._store.read([key])
        if entry is None:
            return None
        session = Session(*self._vault.open(key, entry.value)[0])
        is_live = self._store.now() < session.expires_at
        return (session, Expect(key, entry.version)) if is_live else None

    def _key(self, secret: str) -> str:
        return f"console:{self._vault.name(secret)}"
