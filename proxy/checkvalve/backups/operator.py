"""What an operator does to a store as a whole. Servers may be up: the fence keeps them out."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from checkvalve.backups import aftermath, archive
from checkvalve.backups.aftermath import Doubts
from checkvalve.backups.archive import Archive, Header
from checkvalve.backups.chain import Chain
from checkvalve.backups.identity import (
    KEY,
    MARK,
    MOVED,
    MOVING_IN,
    PROBLEMS,
    PUT_BACK,
    RESTORING,
    Found,
    Identity,
    Seen,
    Witness,
    find,
    problem_of,
    raise_mark,
    when,
)
from checkvalve.core.errors import CheckvalveError, StoreError, WrongState
from checkvalve.core.ids import new_token
from checkvalve.core.lifecycle import State
from checkvalve.engine.state import keys
from checkvalve.engine.state.ledger import micros
from checkvalve.eventlog import events
from checkvalve.eventlog.events import OperatorEvent
from checkvalve.eventlog.seals import HEAD, read_head
from checkvalve.store.base import ASIDE, Charge, Expect, Index, Op, Put, Store, share_amount
from checkvalve.store.copying import LogRow, Member, Row, Value
from checkvalve.store.vault import Vault

_TAG = f"{events.OPERATORS}:store"
_NOTIFIERS_PLACES = "notices:"  # positions in the log; without one, a notifier starts afresh
_OF_A_SENT_CALL = (keys.call, keys.request, keys.reply, keys.delivery, keys.pending, keys.undo)


class Status(Struct):
    store: str
    problem: str | None  # a few fixed words
    advice: str | None
    changed_at: float | None  # its last logged change
    lost_until: float | None  # the last that a server remembers, if that is later


class Saved(Struct):
    file: str
    store: str
    at: float
    final: bool
    calls: int = 0
    events: int = 0


class Reopened(Struct):
    store: str
    lost_since: float | None  # None after a move, which loses nothing; 0 if all is lost
    lost_until: float | None
    kept: int  # calls that were sent after the backup, and that the store still had
    doubts: Doubts


def _latest_known(found: Found, seen: Seen | None) -> int:
    """The highest mark that the store is known to have had."""
    lost_until = found.identity.lost_until if found.identity else 0
    return max(found.mark, lost_until, seen.mark if seen else 0)


class Operator:
    """The store must be open, with a retention that trims nothing."""

    def __init__(self, store: Store, vault: Vault, witness: Witness, name: str) -> None:
        self._store, self._vault, self._witness, self._name = store, vault, witness, name

    async def status(self) -> Status:
        seen = self._witness.read()  # first: a server may commit and update it between the two
        found = await find(self._store)
        problem = problem_of(found, seen)
        known = _latest_known(found, seen)
        return Status(
            self._store.name,
            problem or None,
            PROBLEMS.get(problem),
            found.mark / 1e6 or None,
            known / 1e6 if known > found.mark else None,
        )

    async def back_up(self, path: Path, *, final: bool) -> Saved:
        store = self._store
        await self._vault.check_to_read(store)
        # A nightly job must not write an emptied store over the last good backup.
        if (status := await self.status()).problem not in (None, MOVED if final else None):
            raise WrongState(f"no backup was made, as {status.advice}")
        header = Header(store.name, store.now(), final)
        saved = Saved(str(path), store.name, header.began_at, final)
        with archive.writing(path, self._vault, header) as add:
            if final:
                await self._close(MOVED)
            before = (await find(store)).identity
            async for rows in store.copier().everything():
                add(rows)
                for row in rows:
                    saved.calls += isinstance(row, Value) and row.key.startswith(keys.call(""))
                    saved.events += isinstance(row, LogRow) and not row.tag.startswith(ASIDE)
            if before and (await find(store)).identity != before:
                raise WrongState("no backup was made, as the store was emptied or restored midway")
        return saved

    async def _close(self, problem: str) -> str:
        """From here on no server commits. Gives the identity's version."""
        seen, found = self._witness.read(), await find(self._store)
        # A restore deletes the mark, and may be cut short: the identity then stands in for it.
        lost_until = _latest_known(found, seen)
        return await self._store.commit([Identity(new_token(), 0, problem, lost_until).put()])

    async def check_move(self, backup: Archive) -> None:
        """Holds stay open in a move, so it must be the first and only use of what was moved."""
        if not backup.header.is_final:
            raise WrongState("--move needs a file from `checkvalve backup --final`")
        status = await self.status()
        if status.problem == MOVING_IN:  # cut short, so no server has used it
            return
        if status.changed_at or status.lost_until or await self._store.log(limit=1):
            raise WrongState(
                f"--move needs a new store, and {status.store} has been used; restore without it"
            )

    async def restore(self, backup: Archive, *, move: bool) -> Reopened:
        store, since = self._store, backup.header.began_at
        status = await self.status()
        version = await self._close(MOVING_IN if move else RESTORING)
        sent = await self._sent_since(since)
        kept = {key(call_id) for call_id in sent for key in _OF_A_SENT_CALL}
        async for page in store.copier().values(keys.client_key("")):
            kept.update(row.key for row in page if json.loads(row.value)[0] in sent)
        await store.copier().clear({KEY, *kept})
        await self._fill(backup, kept)
        await self._sign_as_a_server()
        await aftermath.relink(store, since)
        doubts = Doubts() if move else await aftermath.doubt(store, self._vault, since, self._name)
        why = f"From a backup of {backup.header.store}, made at {when(since)}."
        await self._reopen(version, "store_moved" if move else "store_restored", why)
        return Reopened(store.name, None if move else since, status.lost_until, len(sent), doubts)

    async def accept(self) -> Reopened:
        store, status = self._store, await self.status()
        if status.problem in (RESTORING, MOVING_IN):
            raise WrongState(status.advice)
        await self._sign_as_a_server()
        version, since = await self._close(status.problem or PUT_BACK), await self._last_known()
        doubts = await aftermath.doubt(store, self._vault, since, self._name)
        await self._reopen(version, "store_accepted", f"Its problem: {status.problem or 'none'}.")
        return Reopened(store.name, since, status.lost_until, 0, doubts)

    async def _last_known(self) -> float:
        if mark := (await find(self._store)).mark:
            return mark / 1e6
        head = (await read_head(self._store, self._vault))[1]  # an older version keeps no mark
        return head.seal.last_at if head else 0.0

    async def _sign_as_a_server(self) -> None:
        await self._vault.check_against(self._store)
        if head := (await read_head(self._store, self._vault))[1]:
            self._store.retention = head.retention

    async def _sent_since(self, since: float) -> set[str]:
        """The store may still know of calls that the backup does not. Their retries are coming."""
        sent: set[str] = set()
        try:
            await self._vault.check_to_read(self._store)
        except StoreError:
            raise
        except CheckvalveError:  # it has another key, so its calls would not be recognised
            return sent
        async for page in self._store.copier().values(keys.call("")):
            for row in page:
                with contextlib.suppress(CheckvalveError, ValueError):  # damage may be the reason
                    record = aftermath.record_in(row)
                    was_sent = record.state in (State.SENDING, State.UNKNOWN, State.APPLIED)
                    if was_sent and record.created_at >= since:
                        sent.add(record.id)
        return sent

    async def _fill(self, backup: Archive, kept: set[str]) -> None:
        store, copier = self._store, self._store.copier()
        chain, totals, left_out = Chain(copier, self._vault), _Totals(), {KEY, MARK, HEAD, *kept}
        for rows in backup.pages():
            now, ops = store.now(), list[Op]()
            for row in rows:
                if isinstance(row, Member):
                    ops.append(Index(row.index, row.member, row.score))
                elif isinstance(row, Value) and row.key == HEAD:
                    chain.take_head(row)
                    store.retention = chain.head.retention if chain.head else store.retention
                elif isinstance(row, Value) and row.key not in left_out:
                    ttl = row.expires and row.expires - now
                    if (ttl is None or ttl > 0) and not row.key.startswith(_NOTIFIERS_PLACES):
                        ops.append(Put(row.key, row.value, ttl))
            totals.note(rows)
            if ops:
                await store.commit(ops)
            if logged := [chain.moved(row) for row in rows if isinstance(row, LogRow)]:
                await copier.extend_log(logged)
        await totals.correct(store)
        await store.commit(chain.new_head(store.now()))

    async def _reopen(self, version: str, kind: str, why: str) -> None:
        """Each server takes the new identity on, as it is later than all that they have seen."""
        store = self._store
        found, seen = await find(store), self._witness.read()
        if found.version != version or not found.identity:
            raise WrongState("the store was emptied or restored meanwhile; run this again")
        mark = max(micros(store.now()), _latest_known(found, seen)) + 1
        identity = Identity(new_token(), mark)
        event = OperatorEvent(kind=kind, at=store.now(), by=self._name, why=why)
        logged = events.of_operator(event, _TAG)
        await store.commit([Expect(KEY, version), identity.put(), raise_mark(mark), logged])
        self._witness.update(Seen(identity.id, mark))


class _Totals:
    """A limit's total and its shares are two keys, which a serving Redis gives at two moments."""

    def __init__(self) -> None:
        self._expiries: dict[str, float] = {}
        self._with_shares: set[str] = set()

    def note(self, rows: Sequence[Row]) -> None:
        for row in rows:
            if isinstance(row, Value) and row.key.startswith(keys.counter("")) and row.expires:
                self._expiries[row.key] = row.expires
            elif isinstance(row, Member) and row.index.startswith(keys.counter("")):
                self._with_shares.add(row.index)

    async def correct(self, store: Store) -> None:
        for key in self._with_shares:
            ttl = max(1.0, self._expiries.get(key, store.now() + store.retention) - store.now())
            total = sum(share_amount(share) for share, _ in await store.members(key, limit=2**31))
            # Taking back a share that was never there changes nothing but the shares' expiry.
            expire = Charge(key, "", -1, 1, 1, None, ttl)
            await store.commit([Put(key, repr(total).encode(), ttl), expire])
