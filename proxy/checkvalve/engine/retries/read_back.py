"""Asks the upstream whether an unknown write took effect."""

import asyncio
import contextlib
from dataclasses import replace

from checkvalve.core.call import Scope
from checkvalve.core.lifecycle import State
from checkvalve.core.values import Redacted, rough_duration
from checkvalve.core.verdicts import Decision, Facts, Refusal, Share, Step, Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.guards import beliefs, state
from checkvalve.engine.guards.read_back import (
    NO_ANSWER,
    WHOLE_PAGE,
    found,
    item_name,
    pages,
    rule_for,
    rule_of,
)
from checkvalve.engine.request.parse import revive
from checkvalve.engine.send import inspection
from checkvalve.engine.send.settle import ask_guards, store_outcome
from checkvalve.engine.stages import Committed, Result
from checkvalve.engine.state import keys
from checkvalve.engine.state.ledger import micros
from checkvalve.engine.state.records import Record
from checkvalve.engine.upstream.own_requests import Access
from checkvalve.policy.functions.declared import as_ref
from checkvalve.policy.redactor import Redactor
from checkvalve.store.base import Conflict, Expect, version_of

_LONGEST_PAUSE = 300.0
_LONGEST_SPARING_PAUSE = 6 * 3600.0


class _Running(dict[tuple[str, str | None], asyncio.Task[None]]):
    """By call and version, so that retries which arrive together share one read-back."""


async def run(ctx: Context, record: Record) -> None:
    key, running = (record.id, record.version), ctx.local(_Running)
    if key not in running:
        running[key] = ctx.background.spawn(_run(ctx, record), drain=False)
        running[key].add_done_callback(lambda _: running.pop(key))
    await asyncio.shield(running[key])


async def _run(ctx: Context, record: Record) -> None:
    with contextlib.suppress(Conflict), ctx.one_policy():
        redactor = Redactor(ctx.policy, record.api)
        try:
            sent, before = await as_sent(ctx, record)
            redactor = sent.redactor
            evidence = await _look(ctx, sent, before)
        except NO_ANSWER as error:
            evidence = f"The read-back failed: {redactor.error(error).rstrip('.')}."
        if evidence:
            tx = ctx.ledger.begin(record)
            tx.record.evidence = evidence
            await ctx.ledger.commit(tx)


async def postpone(ctx: Context, record: Record) -> Record:
    """Books the next background read-back. The commit also keeps other replicas off."""
    tx = ctx.ledger.begin(record)
    rule, doubled = rule_for(ctx, record), 2.0 ** min(record.read_backs, 10)
    if rule and rule.is_sparing:
        tx.record.due_at = tx.now + min(doubled * _LONGEST_PAUSE, _LONGEST_SPARING_PAUSE)
    else:
        tx.record.due_at = tx.now + min(doubled, _LONGEST_PAUSE)
    tx.record.read_backs += 1
    return await ctx.ledger.commit(tx)


async def as_sent(ctx: Context, record: Record) -> tuple[Committed, list[str] | None]:
    """The call as it was at its send, and the items that matched before that."""
    matched, kept = await revive(ctx, record)
    machines = {(machine.workflow, machine.key): machine for machine in kept.machines}
    scopes = [{**call.scope(), "state": kept.state, "vars": kept.vars} for call in matched.calls]
    decision = Decision(Verdict.ALLOWED, scopes=scopes)
    if kept.policy == matched.policy.hash:
        decision.steps = [Step(*fields) for fields in kept.steps]
        decision.shares = [Share(*fields) for fields in kept.shares]
    judged = matched.judged(
        Facts(record.created_at, kept.state, machines=machines), decision=decision
    )
    return judged.committed(record, matched.call.request), kept.before


async def with_beliefs(ctx: Context, sent: Committed) -> Committed:
    """`as_sent` has none, and a late result must move them. They stay out if a read fails."""
    with contextlib.suppress(*NO_ANSWER):
        named = (await state.load(ctx, sent, Facts(0))).fetched
        believed = await beliefs.believed(ctx, sent, named)
        return replace(sent, facts=replace(sent.facts, beliefs=believed))
    return sent


async def _look(ctx: Context, sent: Committed, before: list[str] | None) -> str:
    """Settles the call, or says why it cannot."""
    record, asked_at = sent.record, ctx.store.now()
    async with contextlib.aclosing(
        pages(ctx, sent, is_known=WHOLE_PAGE in (before or ()))
    ) as responses:
        async for response in responses:
            if (evidence := await _look_at(ctx, sent, before, response)) is not None:
                return evidence
    settle, is_running = rule_of(sent).settle, await ctx.store.read([keys.task_handle(record.id)])
    if settle is None or asked_at - record.unknown_at < settle or any(is_running):
        return "The read-back found nothing, so far."
    later = rough_duration(asked_at - record.sent_at)
    result = Result(State.FAILED, Redacted(f"A read-back found no effect {later} later."))
    await store_outcome(ctx, ctx.ledger.begin(record), result)
    return ""


async def _look_at(
    ctx: Context, sent: Committed, before: list[str] | None, response: Scope
) -> str | None:
    """The same for one page. None if that has nothing to say about the call."""
    record, items = sent.record, found(sent, response)
    names = [name for name in items if name not in (before or ())]
    if names and rule_of(sent).ours:
        names = await _ours(ctx, sent, {name: items[name] for name in names})
        if not names:  # never a reason to settle it as failed: the owner may only be unreadable
            return "The read-back found an item like its effect, which may be someone else's."
    # Other open calls first: one that finishes in between has become an owner by the second read.
    contested = await _contested(ctx, record, response) if names else set()
    owner_keys = [keys.item_owner(record.read_back, name) for name in names]
    unowned, *owned = await ctx.store.read([keys.unowned_item(record.read_back), *owner_keys])
    owners = await ctx.ledger.get_many([entry.value.decode() if entry else "" for entry in owned])
    entries = dict(zip(names, owned, strict=True))
    # New since this call was sent, and yet named by a call that was over by then.
    older = [
        name
        for name, owner in zip(names, owners, strict=True)
        if before is not None and owner and owner.settled_at < record.sent_at
    ]
    # A record that is read by itself has then been changed anew. A list may only have been slow.
    itself = item_name(response["response"]["body"])
    free = [name for name in names if entries[name] is None or (name in older and name == itself)]
    if len(free) > 1:
        return f"The read-back found {len(free)} items that may be its effect."
    if free and free[0] in contested:
        return "The read-back found one item, which another open call may have made."
    # What was made before this call began is in `before`, if that could be read.
    if free and unowned and (before is None or int(unowned.value) >= micros(record.created_at)):
        return "The read-back found one item, which a call whose reply was lost may have made."
    if free:
        result = await _as_applied(ctx, sent, items[free[0]])
        result.ops.append(
            Expect(keys.item_owner(record.read_back, free[0]), version_of(entries[free[0]]))
        )
    elif older:
        return "The read-back found an item that is new, but that an earlier call also names."
    else:
        return None
    await store_outcome(ctx, ctx.ledger.begin(record), result)
    return ""


async def _ours(ctx: Context, sent: Committed, items: dict[str, object]) -> list[str]:
    """Those that the policy takes for the caller's. A resource that cannot be read is null."""
    rule, facts = rule_of(sent), Facts(0)
    assert rule.ours is not None
    scope = {**sent.scope(), "state": dict(sent.scope()["state"])}
    for name, expression in rule.state.items():
        ref = as_ref(expression.value(scope))
        with contextlib.suppress(Refusal):
            await state.fetch(ctx, Access.of(sent), [ref], facts)
        scope["state"][name] = facts.fetched.get(ref) if ref else None
    return [name for name, item in items.items() if rule.ours.holds({**scope, "item": item})]


async def _as_applied(ctx: Context, sent: Committed, item: object) -> Result:
    """What was found is checked as the reply would have been."""
    reply = sent.message.reply_of(item)
    result = Result(State.APPLIED, Redacted("A read-back found its effect."), 200, reply, made=item)
    resources = (r for api in sent.policy.apis.values() for r in api.resources.values())
    if sent.action.state and any(resource.invariants for resource in resources):
        named = await state.load(ctx, sent, Facts(0))  # to learn which resources it names
        sent = replace(sent, facts=replace(sent.facts, fetched=named.fetched))
    if inspection.needs_whole(sent, reply):
        await inspection.inspect(ctx, sent, result)
    result.to_replay = (
        sent.message.to_store(result.summary, ctx.bounds) if result.summary else reply
    )
    await ask_guards(ctx, sent, result)
    return result


async def _contested(ctx: Context, record: Record, response: Scope) -> set[str]:
    """The items that other open calls with this read-back would take for theirs."""
    members = await ctx.store.members(record.read_back, limit=100_000)
    contested: set[str] = set()
    for other in await ctx.ledger.get_many([name for name, _ in members if name != record.id]):
        if other and other.read_back and not other.settled_at:
            with contextlib.suppress(*NO_ANSWER):
                sent, before = await as_sent(ctx, other)
                contested |= found(sent, response).keys() - set(before or ())
    return contested
