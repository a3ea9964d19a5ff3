"""What each run last saw of each resource. A write is stale if that has changed since.

The agent's own reads make beliefs, and its own writes move them.
"""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from checkvalve.core.errors import StoreError
from checkvalve.core.http import Reply
from checkvalve.core.ids import digest
from checkvalve.core.lifecycle import State
from checkvalve.core.values import compact
from checkvalve.core.verdicts import Belief, Facts, Ref, Refusal
from checkvalve.engine.context import Context
from checkvalve.engine.guards import state
from checkvalve.engine.stages import Committed, Guard, Matched, ResourceView, Result
from checkvalve.engine.state import keys
from checkvalve.engine.state.transaction import Transaction
from checkvalve.engine.upstream.own_requests import Access
from checkvalve.policy.expressions import FAILURES
from checkvalve.policy.functions import as_ref
from checkvalve.policy.staleness import Watched
from checkvalve.store.base import Op

log = logging.getLogger(__name__)

_LARGEST_VALUE = 64 * 1024  # of a larger resource, only the watched fields are kept
_MOST_UNSAVED = 10_000


class StoredBelief(Struct):
    ref: tuple[str, str, list[str]]
    watched: Watched
    value: Any
    read_at: float  # by the agent
    seen_at: float  # by anyone: the agent, or Checkvalve after the run's own write
    call: str


Beliefs = dict[str, StoredBelief]  # by store key


class _Unsaved(Beliefs):
    """From reads that passed while the store was down."""


def _key(matched: Matched, ref: Ref, identity: str | None) -> str:
    """With no identity, the key for other APIs' calls, which do not carry this one's credential."""
    call, account = matched.call, identity and [identity, matched.base.site]
    return keys.belief(digest(call.run, call.agent, account, ref.api, ref.resource, ref.params))


def _callers_key(matched: Matched, ref: Ref, claimed: str = "") -> str:
    """For whichever credential the run has, or for whichever token that claims this account."""
    call, account = matched.call, matched.account
    whose = account.run or call.run, call.agent, account.chosen, claimed, matched.base.site
    return keys.callers_belief(digest(*whose, ref.api, ref.resource, ref.params))


def _own_keys(matched: Matched, ref: Ref) -> list[str]:
    if ref.api != matched.call.api:
        return [_key(matched, ref, None)]
    claimed = filter(None, [matched.account.claimed])
    return [
        _key(matched, ref, matched.call.identity),
        *(_callers_key(matched, ref, name) for name in claimed),
    ]


def _keys(matched: Matched, ref: Ref) -> list[str]:
    """Every key under which what this call sees is kept."""
    names = _own_keys(matched, ref)
    if ref.api == matched.call.api:
        names.append(_callers_key(matched, ref))
        names += [_key(matched, ref, None)] if len(matched.policy.apis) > 1 else []
    return names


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
    account, places, beliefs = matched.account, {}, {}
    for ref in refs:
        own, borrowed = _own_keys(matched, ref), list[str]()
        if ref.api == matched.call.api:
            if account.released not in ("", matched.call.identity):
                (borrowed if account.is_narrower else own).append(
                    _key(matched, ref, account.released)
                )
            borrowed.append(_callers_key(matched, ref))
        # Another account's read must not satisfy `must_read`, which then stops the write anyway.
        places[ref] = own, borrowed if matched.policy.resource(ref).must_read is None else []
    found = await read(ctx, [name for own, borrowed in places.values() for name in own + borrowed])
    for ref, (own, borrowed) in places.items():
        is_own = any(name in found for name in own)
        if known := [found[name] for name in (own if is_own else borrowed) if name in found]:
            newest = max(known, key=lambda belief: belief.seen_at)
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
            found = await read(ctx, [name for ref in refs for name in _keys(sent, ref)])
        return {name: replace(old, read_at=now, seen_at=now) for name, old in found.items()}
    for view in sent.views:
        may_be_partial = view.listing or (view.operation and view.operation.protocol == "graphql")
        try:
            for ref, value in _shown(ctx, sent, view, reply):
                belief, watch = _belief(sent, ref, value, now), sent.policy.resource(ref).watch
                found |= dict.fromkeys(_keys(sent, ref), belief)
                if may_be_partial and value and len(belief.watched or ()) < len(watch):
                    partial += _keys(sent, ref)
        except FAILURES as error:
            log.warning("call %s gave no belief: %s", sent.call.id, sent.redactor.error(error))
    # What a narrower read leaves out, the agent still believes.
    with contextlib.suppress(StoreError):
        for name, old in (await read(ctx, partial)).items():
            if old.watched is not None:
                new = found[name].watched or {}
                read_at = now if new else old.read_at
                found[name] = replace(found[name], read_at=read_at, watched=old.watched | new)
    return found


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
        moved |= dict.fromkeys(_keys(sent, ref), belief)
    return moved


async def _settle(ctx: Context, sent: Committed, result: Result) -> None:
    if result.withheld:  # a reply that the agent never gets must not count as seen
        return
    if sent.views and result.reply and result.awaited:
        result.seen = await _from_read(ctx, sent, result.reply)
    elif sent.facts.beliefs and result.state is not State.FAILED:
        result.moved = await after_write(ctx, sent, result, sent.facts.beliefs)


def defer(ctx: Context, tx: Transaction, moved: Beliefs) -> None:
    """An unknown write moves beliefs only once it proves applied."""
    if moved:
        tx.keep_while_open(ctx.vault.put(keys.moves(tx.record.id), moved))


async def _applied(ctx: Context, tx: Transaction, result: Result) -> None:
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
