"""Writes that are equal but for their credentials: one account's retry, or two accounts' calls.

Each write joins a list of its run's lookalikes, and one of its account's if its token names one.
An earlier call on those lists is

- this call's own, if the tokens name one account and the upstream has accepted this one, or if the
  run and the Idempotency-Key are the same;
- otherwise a reason to hold it, for as long as it could be the retry of that call.
"""

import asyncio
import functools
from collections.abc import Mapping
from typing import NamedTuple

from checkvalve.core import codec
from checkvalve.core.ids import digest
from checkvalve.core.lifecycle import LOCKING, OPEN, OWNED, State
from checkvalve.core.verdicts import Finding
from checkvalve.engine.accounts.sign_in import accepted_key, vouched_key
from checkvalve.engine.context import Context
from checkvalve.engine.stages import Matched, Repeat
from checkvalve.engine.state import keys
from checkvalve.engine.state.claims import Claim, Waited
from checkvalve.engine.state.records import Record
from checkvalve.policy.model import DAY
from checkvalve.store.base import Entry, Expect, Op, Put, version_of

_DOUBT = "lookalike "  # and the earlier call's id, as a finding's id
_PATIENCE = 5.0  # with a call in flight: once its agent has the reply, no doubt is left
_DELIVERY_TAKES = 0.25  # to be stored, after the outcome
_MOST_FINISHED = 16
_MAY_LIE_UNREAD = 60.0  # a request, while this process is stalled


class _Listed(NamedTuple):
    call: str
    identity: str
    claimed: str
    key: str  # a digest of its run and Idempotency-Key
    is_issued: bool = False


class Lookalike(NamedTuple):
    record: Record
    same_claim: bool
    same_key: bool
    other_claim: bool


class Found(NamedTuple):
    others: list[Lookalike]  # the newest first
    ops: list[Op]  # put this call on the lists, unless they have changed meanwhile


def keys_of(matched: Matched) -> tuple[str, ...]:
    account, content = matched.account, matched.names.content
    return _lists(account.run, matched.call.agent, account.claimed, content) if content else ()


@functools.lru_cache(maxsize=256)  # a call asks three times
def _lists(run: str, agent: str, claimed: str, content: str) -> tuple[str, ...]:
    owners = [[run, agent], *filter(None, [claimed])]
    return tuple(keys.lookalikes(digest(owner, content)) for owner in owners)


async def find(
    ctx: Context,
    matched: Matched,
    stored: Mapping[str, Entry | None],
    client_key: str,
    more_lists: tuple[str, ...] = (),
) -> Found:
    call, account, found = matched.call, matched.account, Found([], [])
    key = digest(account.run, call.agent, client_key)[:16] if client_key else ""
    own, seen = _Listed(call.id, call.identity, account.claimed, key, account.is_issued), {call.id}
    keep = max(ctx.keep, matched.api.hold_expires)
    for is_of_account, name in enumerate(keys_of(matched) + more_lists):
        entry, kept = stored[name], [own]
        listed = codec.decode(entry.value, list[_Listed]) if entry else []
        records = await ctx.ledger.get_many([it.call for it in listed]) if listed else []
        for it, record in zip(listed, records, strict=True):
            if record is None or record.id == call.id:
                continue
            is_of_use = record.state in (State.APPLIED, State.DENIED) and (
                len(kept) < _MOST_FINISHED or not (is_of_account or record.awaited)
            )
            if record.state not in OPEN and not is_of_use:
                continue
            kept.append(it)
            is_other = it.identity != call.identity or account.in_params
            if is_other and call.fingerprint not in record.claims[:1] and it.call not in seen:
                seen.add(it.call)
                same = bool(own.claimed) and it.claimed == own.claimed
                differs = bool(own.claimed and it.claimed) and not same
                # Two sign-ins may be one person's or not, so their calls stay in doubt.
                is_apart = differs or (own.is_issued and it.is_issued and not same)
                same_key = bool(key) and it.key == key and not is_apart
                found.others.append(Lookalike(record, same, same_key, differs))
                if record.state in (State.HELD, State.APPROVED):  # its release changes no list
                    found.ops.append(Expect(keys.call(record.id), record.version))
        found.ops.extend([Expect(name, version_of(entry)), Put(name, codec.encode(kept), keep)])
    return found


async def await_flight(ctx: Context, found: Found, since: float) -> bool:
    """Waits a while for a lookalike that is about to be answered. Says whether it has waited."""
    now = ctx.store.now()
    for record, *_ in found.others if now - since < _PATIENCE else ():
        if record.state in OWNED:
            await ctx.store.wait(keys.call(record.id), record.version, since + _PATIENCE - now)
            return True
        is_fresh = record.awaited and now - record.settled_at < _DELIVERY_TAKES
        if is_fresh and await is_unanswered(ctx, record):
            await asyncio.sleep(_DELIVERY_TAKES / 10)
            return True
    return False


async def doubts_after_waiting(
    ctx: Context, matched: Matched, claim: Claim, known: list[Finding]
) -> list[Finding]:
    """For a call that was held, or whose agent has left: that agent may have asked again.

    So an equal call that has taken effect since is a doubt, even if its reply was delivered.
    """
    own, names, since = claim.record, keys_of(matched), ctx.store.now()
    if not names or matched.call.shadow:
        return known
    lists = (_lists(run, own.agent, "", matched.names.content)[0] for run in claim.waited.runs)
    more = tuple(name for name in lists if name not in names)
    while True:
        stored = dict(zip(names + more, await ctx.store.read([*names, *more]), strict=True))
        found = await find(ctx, matched, stored, "", more)
        if not await await_flight(ctx, found, since):
            break
    # A reviewer has seen the doubts from its arrival. Nobody reviews a hold behind an unknown call.
    asked_at = own.created_at - (0.0 if own.approved else _MAY_LIE_UNREAD)
    doubts = {each.id: each for each in [*known, *await _old_doubts(ctx, claim.waited.doubted)]}
    for record, _, _, other_claim in found.others:
        overtook = record.state is State.APPLIED and record.settled_at > asked_at
        if not other_claim and (overtook or record.state in LOCKING):
            doubts[_DOUBT + record.id] = doubt(record)
    return list(doubts.values())


def to_remember(matched: Matched, claim: Claim, *, is_behind: bool) -> Waited:
    """A hold behind an unknown call ends with no reviewer, so its doubts must last until then."""
    runs = dict.fromkeys([*claim.waited.runs, matched.account.run])
    doubted = [each.id.removeprefix(_DOUBT) for each in claim.doubts if is_behind]
    return Waited(list(runs), doubted)


async def _old_doubts(ctx: Context, doubted: list[str]) -> list[Finding]:
    """After a day, no look would raise them again, and the other call's record may be gone."""
    records = await ctx.ledger.get_many(doubted) if doubted else []
    day_ago = ctx.store.now() - DAY
    return [
        _doubt(name, "which may have taken effect")
        for name, it in zip(doubted, records, strict=True)
        if it is None or (it.state is State.APPLIED and it.settled_at <= day_ago)
    ]


async def has_overtaken(ctx: Context, matched: Matched, waiting: Record) -> bool:
    """This credential's equal call has taken effect since, and no approval covers that."""
    [entry] = await ctx.store.read([keys.last_applied(matched.call.fingerprint)])
    last = await ctx.ledger.get(entry.value.decode()) if entry else None
    if last is None or _DOUBT + last.id in waiting.approved:
        return False
    return last.state is State.APPLIED and last.settled_at > waiting.created_at


async def is_accepted(ctx: Context, matched: Matched) -> bool:
    account, names = matched.account, [accepted_key(matched)]
    if account.claimed == matched.call.identity:  # the claim is an exchange's, and not the token's
        return True
    if account.token:
        names += [vouched_key(account.token), vouched_key(account.token, matched.api.name)]
    return any(await ctx.store.read(names))


async def was_supplanted(ctx: Context, matched: Matched, record: Record) -> bool:
    """The call was sent under a later credential, and the upstream has not accepted this one."""
    later = record.claims[2:]
    is_earlier = bool(later) and matched.call.fingerprint not in later
    return is_earlier and not await is_accepted(ctx, matched)


async def is_unanswered(ctx: Context, record: Record) -> bool:
    """It may have taken effect, and no agent knows that."""
    if record.state is not State.APPLIED:
        return record.state in LOCKING
    is_recent = ctx.store.now() - record.settled_at < DAY
    return is_recent and (await ctx.replies.deliveries(record, ""))[0] is None


def doubt(record: Record) -> Repeat:
    ended = "which took effect" if record.state is State.APPLIED else "whose outcome is not known"
    return _doubt(record.id, ended)


def _doubt(call_id: str, ended: str) -> Repeat:
    reason = (
        f"But for its credential it equals call {call_id}, {ended}. If both are for one "
        "account, as after a refreshed token, sending this one would do it twice."
    )
    return Repeat(_DOUBT + call_id, reason, repeats=call_id)


def is_in_doubt(held: Record) -> bool:
    return any(name.startswith(_DOUBT) for name in held.findings)


async def is_held_needlessly(ctx: Context, held: Record) -> bool:
    """It was held only for lookalikes, and they have had no effect after all."""
    if not held.findings or not all(name.startswith(_DOUBT) for name in held.findings):
        return False
    others = await ctx.ledger.get_many([name.removeprefix(_DOUBT) for name in held.findings])
    return all(other and other.state not in (*OPEN, State.APPLIED) for other in others)
