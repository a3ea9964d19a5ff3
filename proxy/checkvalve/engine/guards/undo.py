"""Notes how to take a call back, at the moment that it is applied.

The note has the finished requests, so a later change of the policy does not change them.
"""

import asyncio
import contextlib
from dataclasses import astuple
from typing import Any

from msgspec import Struct, field

from checkvalve.core.call import Call, Scope
from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Reply
from checkvalve.core.lifecycle import State
from checkvalve.core.verdicts import Facts, Machine, Ref, Refusal
from checkvalve.engine.context import Context
from checkvalve.engine.guards import state
from checkvalve.engine.stages import Committed, Guard, Judged, Matched, Result
from checkvalve.engine.state import keys
from checkvalve.engine.state.records import KEEP_MARGIN
from checkvalve.engine.state.transaction import Transaction
from checkvalve.engine.upstream.own_requests import Access
from checkvalve.policy import undoing
from checkvalve.policy.expressions import FAILURES, names_read
from checkvalve.policy.model import UNDO_WITHIN, Undo
from checkvalve.policy.requests import Read
from checkvalve.policy.undoing import Snapshot
from checkvalve.store.base import Put

_PAUSES = (0.1, 0.4)  # before reading again what failed, or is not shown yet


class StoredAccess(Struct):
    """Where the call went, and with which credential. Empty if its undo sends nothing."""

    base: str = ""
    origin: str = ""
    target: str = ""
    headers: list[tuple[str, str]] = []
    tokens: list[tuple[str, Any]] = []
    identity: str = ""
    protocol: str = ""


class Note(Struct, kw_only=True):
    """Sealed, as it holds the call's credential."""

    obstacle: list[str] = []  # a status and a reason, if there is no undo
    requests: list[Read] = []
    snapshots: list[tuple[tuple[str, str, tuple[str, ...], tuple[Any, ...]], Snapshot]] = []
    aims: list[list[int]] = []  # for each request, which of the snapshots it writes to
    secrets: list[str] = []  # that the requests may hold under other names
    machines: list[Machine] = []  # as they were before the call
    access: StoredAccess = field(default_factory=StoredAccess)

    @property
    def refs(self) -> list[Ref]:
        return [Ref(*fields) for fields, _ in self.snapshots]

    def at_stake(self, number: int) -> list[int]:
        """The snapshots to check before this request: not those that only earlier ones wrote to."""
        earlier, later = (
            {at for aims in part for at in aims}
            for part in (self.aims[:number], self.aims[number:])
        )
        return [at for at in range(len(self.snapshots)) if at in later or at not in earlier]

    def moved_by(self, number: int) -> list[int]:
        """What this request may have changed, of what the next ones must check."""
        others = {at for aims in self.aims for at in aims} - set(self.aims[number])
        return [at for at in self.at_stake(number + 1) if at not in others]


class _Irreversible(Exception):
    pass


def put(ctx: Context, call_id: str, note: Note, within: float) -> Put:
    return ctx.vault.put(keys.undo(call_id), note, within + KEEP_MARGIN)


def _writes(matched: Matched) -> list[tuple[int, Call]]:
    """Each operation that writes; of several ways to read one request, the main one."""
    parts = [(at, c) for at, c in enumerate(matched.calls) if c.operation and c.effect == "write"]
    return parts or ([(0, matched.call)] if matched.is_write else [])


def _window(matched: Matched) -> float:
    """For how long the call can be undone; 0 if it cannot. A read has only its workflow step."""
    undos = [matched.policy.action(call).undo for _, call in _writes(matched)]
    if not undos:
        return UNDO_WITHIN if any(action.workflows for action in matched.actions) else 0.0
    return min(undo.within if undo else 0.0 for undo in undos)


async def _commit(ctx: Context, plan: Judged, tx: Transaction) -> None:
    if within := _window(plan):
        tx.record.undo_within, tx.record.keep = within, max(tx.record.keep, within + KEEP_MARGIN)


async def _settle(ctx: Context, sent: Committed, result: Result) -> None:
    if result.state is not State.APPLIED or not sent.record.undo_within or not _window(sent):
        return
    try:
        note = await _work_out(ctx, sent, result) if _writes(sent) else Note()
        steps = [] if result.withheld else sent.decision.steps
        note.machines = [sent.facts.machines[step.machine] for step in steps]
    except _Irreversible as why:
        note = Note(obstacle=["irreversible", str(why)])
    except (Refusal, *FAILURES) as error:
        cause = sent.redactor.seeing(sent.decision.scopes).error(error)
        note = Note(obstacle=["unknown", f"Its undo could not be worked out. {cause}"])
    result.if_applied.append(put(ctx, sent.call.id, note, sent.record.undo_within))


async def _work_out(ctx: Context, sent: Committed, result: Result) -> Note:
    writes, access, after = _writes(sent), Access.of(sent), result.after
    actions = [sent.policy.action(call) for _, call in writes]
    undos = [action.undo for action in actions if action.undo]
    afters: list[Scope] = [{} for _ in sent.calls]
    # After a read-back, nothing says any more which resources the call named.
    if not sent.facts.fetched or any("after" in names_read(undo.expressions) for undo in undos):
        await state.load(ctx, sent, after)
        afters = [after.state, *after.other_states]
    existed = sent.facts.fetched or dict(after.fetched)
    note, refs = Note(), dict.fromkeys(existed)
    for (at, call), action, undo in reversed(list(zip(writes, actions, undos, strict=True))):
        scope = {**sent.decision.scopes[at], **call.scope(), "after": afters[at]}
        scope |= _response(ctx, sent, result.reply, call, undo)
        if undo.when and not undo.when.holds(scope):
            raise _Irreversible(action.irreversible or f"It is not so that `{undo.when.source}`.")
        note.requests += undoing.requests_of(undo, scope)
        refs |= dict.fromkeys(undoing.named_unchanged(undo, scope))
        note.secrets += sorted(sent.redactor.seeing(scope).secrets())
    aims = [list(undoing.aimed_at(sent.api, request)) for request in note.requests]
    refs |= dict.fromkeys(ref for aimed in aims for ref in aimed)
    note.aims = [[list(refs).index(ref) for ref in aimed] for aimed in aims]
    pairs = zip(note.requests, aims, strict=True)
    made = [ref for request, aimed in pairs if request.method == "DELETE" for ref in aimed]
    await _read(ctx, access, list(refs), made, after)
    for ref in refs:
        resource = sent.policy.resource(ref)
        # Of what the call made, or the policy does not watch, every field counts.
        is_whole = not resource.watch or existed.get(ref) is None
        fields = undoing.fields_at_stake(resource, undos, note.requests)
        value = state.as_left(ctx, sent, ref, after, result.reply)
        note.snapshots.append((astuple(ref), Snapshot.of(value, fields, is_whole)))
    call, client = sent.call, (list(access.headers.items()), access.tokens)
    where = call.base, call.request.origin, call.request.target
    note.access = StoredAccess(*where, *client, call.identity, access.protocol)
    return note


async def _read(
    ctx: Context, access: Access, refs: list[Ref], made: list[Ref], into: Facts
) -> None:
    """One bad moment of the upstream must not cost the call its undo."""
    for pause in _PAUSES:
        with contextlib.suppress(Refusal):
            await state.fetch(ctx, access, refs, into)
            if not (unseen := {ref for ref in made if into.fetched[ref] is None}):
                return
            into.fetched = {ref: value for ref, value in into.fetched.items() if ref not in unseen}
        await asyncio.sleep(pause)
    await state.fetch(ctx, access, refs, into)


def _response(ctx: Context, sent: Matched, reply: Reply | None, call: Call, undo: Undo) -> Scope:
    try:
        if reply is None:
            raise Unreadable("The reply broke off, or is too large.")
        return sent.answer(ctx, reply, call).scope()
    except Unreadable:
        if "response" in names_read(undo.expressions):
            raise
        return {}


GUARD = Guard(
    lambda policy, api, action, effect: action.undo or action.workflows,
    commit=_commit,
    settle=_settle,
    outlasts_shadow=True,
)
