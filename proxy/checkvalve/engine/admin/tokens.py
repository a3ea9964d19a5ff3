"""The tokens of agents and reviewers. The store holds a keyed hash of each, never the token.

Nothing is cached: a replica that has lost the store cannot know what another has revoked since.
"""

import hmac
import re
import secrets
from typing import Literal

from msgspec.structs import asdict, replace

from checkvalve.core import codec
from checkvalve.core.call import NAME_RULE, Caller
from checkvalve.core.errors import CheckvalveError, StoreError, Unreadable, UsageError
from checkvalve.core.ids import new_id
from checkvalve.eventlog import events
from checkvalve.eventlog.events import Grant, OperatorEvent
from checkvalve.store.base import FORMAT, Conflict, Delete, Entry, Expect, Index, Op, Put, Store
from checkvalve.store.vault import Vault

Kind = Literal["agent", "reviewer"]

_INDEX = "tokens"  # by age
_TOKEN = re.compile(r"cv(t_[0-9a-f]{16})_[0-9a-f]{48}")  # its id, and 192 random bits
_RENEWABLE_FOR = 7 * 86400.0  # after its expiry, as the machine of a `run` may have slept
_PAGE = 1000


def _key(token_id: str) -> str:
    return f"token:{token_id}"


class NoSuchToken(CheckvalveError):
    def __init__(self) -> None:
        # Without the id that was given, which may be a token pasted by mistake.
        super().__init__("no token has that id; see `checkvalve token list`")


class _StoredGrant(Grant):
    hash: str
    format: int


class Tokens:
    def __init__(self, store: Store, vault: Vault) -> None:
        self._store = store
        self._vault = vault

    async def create(self, kind: Kind, name: str, lifetime: float | None) -> tuple[Grant, str]:
        try:
            Caller(name).check()
        except Unreadable:
            raise UsageError(f"the {kind}'s name must be {NAME_RULE}") from None
        now = self._store.now()
        grant = Grant(new_id("t"), kind, name, now, None if lifetime is None else now + lifetime)
        token = f"cv{grant.id}_{secrets.token_hex(24)}"
        stored = _StoredGrant(**asdict(grant), hash=self._hash(grant, token), format=FORMAT)
        event = self._event("token_created", grant)
        await self._store.commit([self._put(stored), Index(_INDEX, grant.id, now), event])
        return grant, token

    async def verify(self, token: str) -> Grant | None:
        if not (parts := _TOKEN.fullmatch(token)):
            return None
        (entry,) = await self._store.read([_key(parts[1])])
        if entry is None:
            return None
        grant = _decode(entry)
        genuine = hmac.compare_digest(grant.hash, self._hash(grant, token))
        return grant if genuine and self._is_live(grant) else None

    async def live(self) -> list[Grant]:
        """The oldest first."""
        ids: list[str] = []
        while page := await self._store.members(_INDEX, offset=len(ids), limit=_PAGE):
            ids += [token_id for token_id, _ in page]
        entries = await self._store.read([_key(token_id) for token_id in ids])
        if gone := [name for name, entry in zip(ids, entries, strict=True) if entry is None]:
            await self._store.commit([Index(_INDEX, token_id, None) for token_id in gone])
        return list(filter(self._is_live, (_shown(_decode(entry)) for entry in entries if entry)))

    async def renew(self, token_id: str, lifetime: float) -> Grant:
        while True:
            entry = await self._entry(token_id)
            grant = replace(_decode(entry), expires_at=self._store.now() + lifetime)
            ops: list[Op] = [self._put(grant), self._event("token_renewed", grant)]
            try:  # never over a revocation
                await self._store.commit([Expect(_key(token_id), entry.version), *ops])
            except Conflict:
                continue
            return _shown(grant)

    async def revoke(self, token_id: str) -> Grant:
        grant = _decode(await self._entry(token_id))
        event = self._event("token_revoked", grant)
        await self._store.commit([Delete(_key(token_id)), Index(_INDEX, token_id, None), event])
        return _shown(grant)

    def _event(self, kind: str, grant: Grant) -> Op:
        return events.of_operator(
            OperatorEvent(kind=kind, at=self._store.now(), grant=_shown(grant)), events.TOKENS
        )

    async def _entry(self, token_id: str) -> Entry:
        (entry,) = await self._store.read([_key(token_id)])
        if entry is None:
            raise NoSuchToken
        return entry

    def _hash(self, grant: Grant, token: str) -> str:
        """Covers the holder too, so that one who can write to the store cannot change it."""
        return self._vault.name("token", grant.kind, grant.name, token)

    def _is_live(self, grant: Grant) -> bool:
        return grant.expires_at is None or self._store.now() < grant.expires_at

    def _put(self, grant: _StoredGrant) -> Put:
        ttl = grant.expires_at and grant.expires_at - self._store.now() + _RENEWABLE_FOR
        return Put(_key(grant.id), codec.encode(grant), ttl)


def _decode(entry: Entry) -> _StoredGrant:
    grant = codec.decode(entry.value, _StoredGrant)
    if grant.format != FORMAT:
        raise StoreError("a token was written by a newer version of Checkvalve")
    return grant


def _shown(grant: Grant) -> Grant:
    """Without its hash."""
    return Grant(grant.id, grant.kind, grant.name, grant.created_at, grant.expires_at)
