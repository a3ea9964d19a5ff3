"""Makes a store that has lost some time safe to use: what may have been sent in it is unknown.

It all runs behind the fence, and can be run again if it is cut short.
"""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from checkvalve.backups.identity import when
from checkvalve.core.lifecycle import LOCKING, OPEN, State
from checkvalve.core.values import Redacted
from checkvalve.engine.guards.undo import Note
from checkvalve.engine.holds import waivers
from checkvalve.engine.rollback.undoing import undo_id
from checkvalve.engine.state import keys
from checkvalve.engine.state.ledger import Ledger
from checkvalve.engine.state.records import KEEP_MARGIN, Record
from checkvalve.eventlog import events
from checkvalve.eventlog.events import OperatorEvent, Waiver
from checkvalve.store.base import TALLY_VERSION, Entry, Index, Op, Put, Store
from checkvalve.store.copying import Value
from checkvalve.store.vault import Vault


class Doubts(Struct):
    unknown: list[str] = []  # calls that now wait in the queue
    undos: int = 0  # applied calls whose undo may have been sent
    waivers: list[str] = []  # that were revoked


def record_in(row: Value) -> Record:
    return Record.decode(Entry(TALLY_VERSION, row.value))


async def relink(store: Store, since: float) -> None:
    """Puts back all that leads to the calls which were open at that time, or began later.

    A serving Redis is copied key by key, so a record may have come without its pointers.
    """
    found: dict[str, Record] = {}
    async for page in store.copier().values(keys.call("")):
        records = map(record_in, page)
        found |= {r.id: r for r in records if r.state in OPEN or r.settled_at >= since}
    claimed: set[str] = set()
    ops: list[Op] = []
    for record in sorted(found.values(), key=lambda record: -record.created_at):
        if record.state in OPEN:
            if claimed.intersection(record.claims):  # its end would free a later call's pointer
                record.claims = []
                ops.append(Put(keys.call(record.id), record.encode()))
            claimed.update(record.claims)
        ops += _pointers(record)
    ops.reverse()  # so that the latest call's pointer stays
    for start in range(0, len(ops), 500):
        await store.commit(ops[start : start + 500])


def _pointers(record: Record) -> Iterator[Op]:
    pointer = record.id.encode()
    yield Index(keys.QUEUE, record.id, record.created_at if record.is_queued else None)
    yield Index(keys.DUE, record.id, record.due_at or None)
    if record.state in OPEN:
        yield from (Put(keys.open_call(name), pointer) for name in record.claims)
        yield from (Put(keys.lock(name), pointer) for name in record.locks)
    if record.state in LOCKING and record.read_back:
        yield Index(record.read_back, record.id, 0)
    if record.state is State.APPLIED:
        for name in (*record.claims, *record.intents):
            yield Put(keys.last_applied(name), pointer, record.keep)


async def doubt(store: Store, vault: Vault, since: float, by: str) -> Doubts:
    """`since` is the last moment that the store knows about."""
    ledger, doubts = Ledger(store), Doubts()
    open_calls: set[str] = set()
    undoable: set[str] = set()
    async for page in store.copier().values(keys.call("")):
        for record in map(record_in, page):
            if record.state in OPEN and not record.is_read:
                open_calls.add(record.id)
            elif record.state is State.APPLIED and record.undo_within:
                undoable.add(record.id)
    for call_id in open_calls:
        if found := await ledger.get(call_id):
            await _make_unknown(ledger, found, since)
    doubts.unknown = [r.id async for r in ledger.queued() if r.state is State.UNKNOWN]
    for call_id in undoable:
        doubts.undos += await _doubt_undo(store, vault, call_id, since)
    doubts.waivers = await _revoke_waivers(store, vault, by)
    return doubts


def _reason(what: str, since: float) -> Redacted:
    lost = f"The store has lost what happened after {when(since)}."
    return Redacted(f"{lost} {what}, and may have been sent since.")


async def _make_unknown(ledger: Ledger, record: Record, since: float) -> None:
    if record.undoes and record.quiet:  # from an earlier restore; a rollback brings it up
        return
    tx = ledger.begin(record)
    changed = tx.record
    # It may have been settled as failed and sent under a new key, so this one makes no resend safe.
    changed.upstream_key, changed.quiet = "", False
    if record.state is not State.UNKNOWN:
        was = "being checked" if record.state is State.CLAIMED else record.state
        changed.state = State.SENDING  # the step that it may have taken in the lost time
        tx.move(State.UNKNOWN, _reason(f"This call was {was} then", since))
        changed.sent_at, changed.attempts = record.sent_at or since, max(1, record.attempts)
        changed.behind, changed.on_retry, changed.status = "", False, 0
    changed.unknown_at = tx.now
    changed.due_at = tx.now if record.read_back else 0.0
    await ledger.commit(tx)


async def _doubt_undo(store: Store, vault: Vault, call_id: str, since: float) -> bool:
    """Its requests become unknown calls, out of the queue until a rollback comes to them."""
    ledger, now = Ledger(store), store.now()
    record, (entry,) = await ledger.get(call_id), await store.read([keys.undo(call_id)])
    if not record or not entry:
        return False
    note, ops = vault.load(keys.undo(call_id), entry, Note), list[Op]()
    ttl = max(0.0, record.sent_at + record.undo_within - now) + KEEP_MARGIN
    for number, request in enumerate(note.requests):
        part = await ledger.get(undo_id(call_id, number))
        if part and part.state in (State.APPLIED, State.UNKNOWN):
            continue
        part = Record(
            id=undo_id(call_id, number),
            state=State.UNKNOWN,
            api=record.api,
            agent=record.agent,
            run=record.run,
            method=request.method,
            url=note.access.base,
            created_at=now,
            keep=record.keep,
            action=record.action,
            undoes=call_id,
            reason=_reason(f"The undo of {call_id} had not been sent by then", since),
            sent_at=since,
            attempts=1,
            unknown_at=now,
            quiet=True,
        )
        ops.append(Put(keys.call(part.id), part.encode(), ttl))
    await store.commit(ops)
    return bool(ops)


async def _revoke_waivers(store: Store, vault: Vault, by: str) -> list[str]:
    """Each may have been used up, or revoked, in the lost time."""
    now, revoked = store.now(), []
    for member, _ in await store.members(waivers.INDEX, above=now, limit=2**31):
        key = waivers.key(member.partition(" ")[0])
        (entry,) = await store.read([key])
        if entry and not (waiver := vault.load(key, entry, Waiver)).revoked_by:
            waiver = replace(waiver, revoked_by=by or "restore")
            # A condition may hold a secret, and there is no policy here to say which.
            logged = replace(waiver, when=waiver.when and "***")
            event = OperatorEvent(kind="waiver_revoked", at=now, by=by, waiver=logged)
            put = vault.put(key, waiver, waiver.expires_at - now + store.retention)
            await store.commit([put, events.of_operator(event, events.WAIVERS)])
            revoked.append(waiver.id)
    return revoked
