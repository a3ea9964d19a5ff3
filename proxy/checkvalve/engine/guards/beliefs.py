"""What each run last saw of each resource. A write is stale if that has changed since.

The agent's own reads make beliefs, and its own writes move them.

A write may also change a resource *nearby*, which its action's `state` does not name. Such a one is
known by the write's path, or by a field such as `charge` or `charge_id` in its arguments or in a
resource that it does name. It is read before the write too, and its belief moves only if it was
right until then.

To a far upstream, the read after a write *trails*: the reply does not wait for it. The write's
locks linger meanwhile, so the next write to the resource does.

A conversation may resume from an older turn, so its beliefs keep their earlier versions. What any
conversation sees also goes under a *shared* key, for the calls that are linked to none.
"""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from checkvalve.core.errors import StoreError, Unreadable
from checkvalve.core.http import Reply
from checkvalve.core.lifecycle import State
from checkvalve.core.links import Link, Place
from checkvalve.core.values import compact
from checkvalve.core.verdicts import Belief, Facts, Ref, Refusal
from checkvalve.engine.accounts import belief_keys
from checkvalve.engine.context import Context
from checkvalve.engine.guards import locks, state
from checkvalve.engine.stages import Committed, Guard, Judged, Matched, ResourceView, Result
from checkvalve.engine.state import keys
from checkvalve.engine.state.beliefs import Beliefs, Sight, StoredBelief
from checkvalve.engine.state.ledger import micros
from checkvalve.engine.state.transaction import Transaction
from checkvalve.engine.upstream.exchanges import Quickest
from checkvalve.engine.upstream.own_requests import Access
from checkvalve.masking.names import bare
from checkvalve.policy.expressions import FAILURES
from checkvalve.policy.functions.declared import as_ref
from checkvalve.policy.staleness import changes
from checkvalve.store.base import Conflict, Delete, Op, Put, unchanged

log = logging.getLogger(__name__)

_LARGEST_VALUE = 64 * 1024  # of a larger resource, only the watched fields are kept
_MOST_UNSAVED = 10_000
_MOST_NEARBY = 8
_MOST_FIELDS = 200
_LONGEST_PATH = 12
_NEARBY_TIMEOUT = 3.0  # the read stands between the re-fetch and the send
_JUST_ARRIVED = 0.25
FAR = 0.02  # a read that is quicker is not worth a second commit


class _Unsaved(Beliefs):
    """From reads that passed while the store was down."""


def _place(matched: Matched) -> Place | None:
    link = matched.call.link
    return link.fit.place if link and link.fit else None


async def read(ctx: Context, names: Sequence[str]) -> Beliefs:
    entries = zip(names, await ctx.store.read(names) if names else [], strict=True)
    found = {name: ctx.vault.load(name, entry, StoredBelief) for name, entry in entries if entry}
    unsaved = ctx.local(_Unsaved)
    for name in unsaved.keys() & names:
        if name not in found or found[name].seen_at < unsaved[name].seen_at:
            found[name] = unsaved[name]
    return found


async def load(ctx: Context, matched: Matched, facts: Facts) -> None:
    facts.beliefs = await believed(ctx, matched, facts.fetched)


async def believed(ctx: Context, matched: Matched, refs: Iterable[Ref]) -> dict[Ref, Belief]:
    """The account's own beliefs. Where it has none, the run's under another credential count."""
    places, beliefs = {ref: belief_keys.consulted(matched, ref) for ref in refs}, {}
    latest = await read(ctx, [name for kinds in places.values() for k in kinds for name in k])
    found = {name: then for name, b in latest.items() if (then := b.at(_place(matched)))}
    for ref, kinds in places.items():
        own, unlinked, borrowed = ([found[n] for n in names if n in found] for names in kinds)
        if known := own or unlinked or borrowed:
            newest, is_own = max(known, key=lambda belief: belief.seen_at), own or unlinked
            beliefs[ref] = Belief(newest.watched, newest.read_at, newest.call, not is_own)
    return beliefs


def puts(ctx: Context, beliefs: Beliefs) -> list[Op]:
    return [ctx.vault.put(key, belief, ctx.keep) for key, belief in beliefs.items()]


async def save(ctx: Context, beliefs: Beliefs, ops: list[Op]) -> None:
    try:
        await ctx.store.commit([*puts(ctx, beliefs), *ops])
    except StoreError:
        if len(unsaved := ctx.local(_Unsaved)) < _MOST_UNSAVED:
            unsaved.update(beliefs)


async def save_unsaved(ctx: Context) -> None:
    if unsaved := ctx.local(_Unsaved):
        newest = await read(ctx, list(unsaved)[:500])
        await ctx.store.commit(puts(ctx, newest))
        for name, saved in newest.items():
            if unsaved[name].seen_at <= saved.seen_at:
                del unsaved[name]


def _belief(sent: Matched, ref: Ref, value: Any, now: float) -> StoredBelief:
    watched = sent.policy.resource(ref).watched(value)
    kept = value if len(compact(value)) <= _LARGEST_VALUE else watched
    return StoredBelief(
        (ref.api, ref.resource, list(ref.params)), watched, kept, now, now, sent.call.id
    )


async def _from_read(ctx: Context, sent: Matched, reply: Reply) -> Beliefs:
    now, found, partial = ctx.store.now(), Beliefs(), list[str]()
    if reply.status == 304:
        refs = [Ref(sent.api.name, v.resource.name, v.params) for v in sent.views if not v.listing]
        with contextlib.suppress(StoreError):
            found = await read(
                ctx, [name for ref in refs for name in belief_keys.written(sent, ref)]
            )
        return {name: replace(old, read_at=now, seen_at=now) for name, old in found.items()}
    for view in sent.views:
        may_be_partial = view.listing or (view.operation and view.operation.protocol == "graphql")
        try:
            for ref, value in _shown(ctx, sent, view, reply):
                belief, watch = _belief(sent, ref, value, now), sent.policy.resource(ref).watch
                found |= dict.fromkeys(belief_keys.written(sent, ref), belief)
                if may_be_partial and value and len(belief.watched or ()) < len(watch):
                    partial += belief_keys.written(sent, ref)
        except FAILURES as error:
            log.warning("call %s gave no belief: %s", sent.call.id, sent.redactor.error(error))
    # What a narrower read leaves out, the agent still believes.
    with contextlib.suppress(StoreError):
        for name, latest in (await read(ctx, partial)).items():
            if (old := latest.at(_place(sent))) and old.watched is not None:
                new = found[name].watched or {}
                read_at = now if new else old.read_at
                found[name] = replace(found[name], read_at=read_at, watched=old.watched | new)
    return await _in_conversation(ctx, sent, found)


async def _in_conversation(ctx: Context, sent: Matched, found: Beliefs) -> Beliefs:
    """Dates the beliefs of a linked call by its turn, and notes what the call has shown."""
    if not (link := sent.call.link) or not link.fits:
        return found
    own = dict(found)
    for ref in dict.fromkeys(belief.about for belief in found.values()):
        shared, must_read = belief_keys.shared(sent, link, ref), sent.policy.resource(ref).must_read
        each = zip(link.fits, sent.alternatives, strict=False)
        offered = {fit.turn: belief_keys.of_run(one, ref) for fit, one in each}
        belief = own.pop(shared) if offered else replace(own.pop(shared), value=None)
        sent.sights.append(Sight(belief, shared, must_read is not None, offered))
    old, point = Beliefs(), link.fits[0].place.point
    with contextlib.suppress(StoreError):
        old = await read(ctx, list(own))
    return found | {k: replace(new, point=point).after(old.get(k)) for k, new in own.items()}


def _shown(
    ctx: Context, sent: Matched, view: ResourceView, reply: Reply
) -> Iterator[tuple[Ref, Any]]:
    listing, answer = view.listing, sent.message.answer(reply, ctx.bounds, view.operation)
    if listing is None:
        exists, value = state.interpret(view.resource, answer)
        if exists is not None:
            yield Ref(sent.api.name, view.resource.name, view.params), value
    elif answer.is_data:
        inputs = sent.payload.inputs({*listing.items.reads, *listing.ref.reads} - {"args"})
        scope = {**sent.call.scope(), **inputs, **answer.scope(), "path": view.path}
        scope["args"] = (view.operation and view.operation.args) or sent.call.args
        if not isinstance(items := listing.items.value(scope), list):
            raise listing.items.failure("it is no list")
        for item in items:
            if ref := as_ref(listing.ref.value({**scope, "item": item})):
                yield ref, item


def _take_from_reply(ctx: Context, sent: Committed, result: Result) -> None:
    """A reply with the same fields and id as a resource is that resource, and saves a read."""
    if result.state is not State.APPLIED or result.reply is None:
        return
    try:
        replied = sent.answer(ctx, result.reply).value
    except Unreadable:
        return
    if not isinstance(replied, dict) or replied.get("id") is None:
        return
    for ref, before in sent.facts.fetched.items():
        if ref.api != sent.api.name or not isinstance(before, dict):
            continue
        # A reply may give only an id where a read gives the whole nested thing.
        watched = {name.partition(".")[0] for name in sent.policy.resource(ref).watch}
        is_alike = all(type(before.get(name)) is type(replied.get(name)) for name in watched)
        if is_alike and before.keys() == replied.keys() and before["id"] == replied["id"]:
            result.after.fetched.setdefault(ref, replied)


async def after_write(
    ctx: Context, sent: Committed, result: Result, beliefs: dict[Ref, Belief]
) -> Beliefs:
    """If the resources cannot be read again, the beliefs stay, and the next write is stale."""
    now, moved = ctx.store.now(), Beliefs()
    try:
        await state.fetch(ctx, Access.of(sent), beliefs, result.after)
    except (Refusal, *FAILURES):
        return {}
    reply = result.reply if result.state is State.APPLIED else None
    for ref, old in beliefs.items():
        belief = _belief(sent, ref, state.as_left(ctx, sent, ref, result.after, reply), now)
        belief.read_at = old.read_at
        if old.watched is not None and belief.watched is not None:
            belief.watched = {k: v for k, v in belief.watched.items() if k in old.watched}
        moved |= dict.fromkeys(belief_keys.written(sent, ref), belief)
    return await _in_conversation(ctx, sent, moved)


async def _settle(ctx: Context, sent: Committed, result: Result) -> None:
    if result.withheld:  # a reply that the agent never gets must not count as seen
        return
    if sent.views and result.reply and result.awaited:
        result.seen = await _from_read(ctx, sent, result.reply)
    elif sent.facts.beliefs and result.state is not State.FAILED:
        _take_from_reply(ctx, sent, result)
        moving = after_write(ctx, sent, result, sent.facts.beliefs)
        if _may_trail(ctx, sent, result):
            result.trailing, result.lingering = ctx.background.spawn(moving), _locked(sent)
        else:
            result.moved = await moving
    if sent.call.link and sent.is_write and result.state is State.APPLIED:
        result.moved |= await _move_shared(ctx, sent, result, sent.call.link)


async def _move_shared(ctx: Context, sent: Committed, result: Result, link: Link) -> Beliefs:
    """A conversation may write to what only others have read."""
    unread = sent.facts.fetched.keys() - sent.facts.beliefs.keys()
    refs, moved = {belief_keys.shared(sent, link, ref): ref for ref in unread}, Beliefs()
    with contextlib.suppress(Refusal, StoreError, *FAILURES):
        if known := await read(ctx, list(refs)):
            _take_from_reply(ctx, sent, result)
            await state.fetch(ctx, Access.of(sent), map(refs.get, known), result.after)
        for key, old in known.items():
            new = _belief(sent, refs[key], result.after.fetched[refs[key]], ctx.store.now())
            moved[key] = replace(new, read_at=old.read_at)
    return moved


def _may_trail(ctx: Context, sent: Committed, result: Result) -> bool:
    believed, quickest = sent.facts.beliefs.keys(), ctx.local(Quickest)
    return (
        result.state is State.APPLIED
        and not sent.alternatives  # their sights are stored before the agent has the reply
        and not sent.nearby  # the reply waits for those anyway
        and any(quickest.get(r.api, 0) >= FAR for r in believed - result.after.fetched.keys())
        and set(_locked(sent)) <= set(sent.record.locks)
    )


def _locked(sent: Committed) -> list[str]:
    return list(map(keys.resource_name, sent.facts.beliefs))


async def finish_trailing(ctx: Context, sent: Committed, reading: asyncio.Task[Beliefs]) -> None:
    """Once the outcome is stored: moves the beliefs, and gives up the locks that linger."""
    moved, own = await reading, sent.record.id.encode()
    record = await ctx.ledger.get(sent.record.id)
    if record is None or record.state is not State.APPLIED:
        return
    held = list(map(keys.lock, _locked(sent)))
    while True:
        entries = await ctx.store.read(names := [*held, *moved])
        mine = [k for k, e in zip(held, entries, strict=False) if e and e.value == own]
        ops = unchanged(names, entries)
        ops += [op for key in mine for op in (Put(key, own, wake=True), Delete(key))]
        if mine == held:  # else another write may have come before the read
            seen = await read(ctx, list(moved))  # the run may have looked again since
            newer = {k: b for k, b in moved.items() if k not in seen or seen[k].seen_at < b.seen_at}
            ops += puts(ctx, newer)
        with contextlib.suppress(Conflict):
            await ctx.store.commit(ops)
            return


def defer(ctx: Context, tx: Transaction, moved: Beliefs) -> None:
    """An unknown write moves beliefs only once it proves applied."""
    if moved:
        tx.keep_while_open(ctx.vault.put(keys.moves(tx.record.id), moved))


async def _applied(ctx: Context, tx: Transaction, result: Result) -> None:
    tx.lingering = [name for name in result.lingering if name in tx.before.locks]
    moved, key = result.moved, keys.moves(tx.record.id)
    if not moved and not result.withheld and key in tx.record.sealed:
        deferred = await ctx.unseal(key, Beliefs) or {}
        current = await read(ctx, list(deferred))
        # Not where the run has looked again since.
        moved = {k: deferred[k] for k, now in current.items() if now.seen_at < deferred[k].seen_at}
    tx.add(*puts(ctx, moved))


GUARD = Guard(
    lambda policy, api, action, effect: action.state if effect == "write" else api.resources,
    settle=_settle,
    applied=_applied,
    outlasts_shadow=True,
)


def _likely_nearby(plan: Matched, fetched: Iterable[Any]) -> Iterator[Ref]:
    api, path = plan.api, tuple(filter(None, plan.call.path.split("/")))[:_LONGEST_PATH]
    for size in range(len(path), 0, -1):
        for (resource, listing), parts in api.resource_router.find("GET", path[:size]):
            if not listing and (params := resource.read.recognise(parts, {})) is not None:
                yield Ref(api.name, resource.name, params, params)
    by_id = {bare(name): name for name, it in api.resources.items() if len(it.read.params) == 1}
    for data in (plan.call.args, *fetched):
        fields = data.items() if isinstance(data, dict) else ()
        for field, value in itertools.islice(fields, _MOST_FIELDS):
            if type(value) in (str, int) and (
                name := by_id.get(bare(field[:80]).removesuffix("id"))
            ):
                yield Ref(api.name, name, (str(value),), (value,))


def _nearby(plan: Matched, fetched: dict[Ref, Any]) -> list[Ref]:
    likely, resources = _likely_nearby(plan, fetched.values()), plan.api.resources
    refs = [ref for ref in likely if ref not in fetched and resources[ref.resource].watch]
    return list(dict.fromkeys(refs))[:_MOST_NEARBY]


def _looks_on_arrival(matched: Matched) -> bool:
    """With no `state`, all that is nearby is known by then, and needs no read of its own."""
    return not (matched.action.state or matched.call.other_readings or matched.is_large)


def _nearby_keys(matched: Matched) -> list[str]:
    refs = _nearby(matched, {}) if _looks_on_arrival(matched) else []
    return [name for ref in refs for names in belief_keys.consulted(matched, ref) for name in names]


def _had_none_nearby(ctx: Context, plan: Judged, tx: Transaction) -> bool:
    """The call's first read of the store found no such belief, and it has not waited since."""
    if not _looks_on_arrival(plan) or tx.before.version or ctx.local(_Unsaved):
        return False
    has_any = any(entry and key.startswith(keys.belief("")) for key, entry in plan.stored.items())
    return not has_any and ctx.store.now() - plan.call.time < _JUST_ARRIVED


async def _read_nearby(ctx: Context, plan: Judged, tx: Transaction) -> None:
    if _had_none_nearby(ctx, plan, tx):
        return
    if not (known := await believed(ctx, plan, _nearby(plan, plan.facts.fetched))):
        return
    resources, before = plan.api.resources, Facts(0)
    if await locks.outwait_lingering(ctx, map(keys.resource_name, known)):
        known = await believed(ctx, plan, known)
    with contextlib.suppress(Refusal, TimeoutError, *FAILURES):
        async with asyncio.timeout(_NEARBY_TIMEOUT):
            await state.fetch(ctx, Access.of(plan), known, before)
    for ref, value in before.fetched.items():
        resource = resources[ref.resource]
        if not changes(resource, known[ref].watched, resource.watched(value), plan.api.masker):
            plan.nearby[ref] = known[ref]


async def _move_nearby(ctx: Context, sent: Committed, result: Result) -> None:
    if not sent.nearby or result.withheld or result.state is not State.APPLIED:
        return
    moved = await after_write(ctx, sent, dataclasses.replace(result, after=Facts(0)), sent.nearby)
    # The write had no lock on these, so another call's change must not pass for its own.
    names = list(map(keys.resource_name, sent.nearby))
    with contextlib.suppress(StoreError):
        found = await ctx.store.read([*map(keys.lock, names), *map(keys.last_write, names)])
        held, writes = found[: len(names)], found[len(names) :]
        began = micros(sent.record.created_at)
        if not any(held) and not any(entry and int(entry.value) >= began for entry in writes):
            result.moved |= moved


NEARBY_GUARD = Guard(
    lambda policy, api, action, effect: effect == "write" and api.resources,
    keys=_nearby_keys,
    commit=_read_nearby,
    settle=_move_nearby,
)
