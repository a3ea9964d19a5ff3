"""Asks the upstream whether an unknown write took effect."""

import asyncio
import contextlib
import re
from typing import Any

from checkvalve.core.call import Scope
from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Reply
from checkvalve.core.ids import digest
from checkvalve.core.lifecycle import State
from checkvalve.core.spine import Machine, Share, Step
from checkvalve.core.values import canonical, rough_duration
from checkvalve.core.verdicts import Decision, Refusal, Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.guards.reply_checks import Checked, Results
from checkvalve.engine.guards.undo import UndoNotes
from checkvalve.engine.ports import Broken, NotSent
from checkvalve.engine.request.parse import Intake
from checkvalve.engine.send.settle import Result, Settling, item_name
from checkvalve.engine.state import keys
from checkvalve.engine.state.ledger import micros
from checkvalve.engine.state.records import Record
from checkvalve.engine.turn import Turn
from checkvalve.engine.upstream.own_requests import OwnReads
from checkvalve.policy.expressions import EvaluationError
from checkvalve.policy.requests import Read
from checkvalve.store.base import Conflict, Expect, version_of

_BASELINE_TIMEOUT = 3.0  # it stands between the re-fetch and the send
_LONGEST_PAUSE = 300.0
_FAILURES = (NotSent, Broken, Unreadable, EvaluationError, Refusal)


class ReadBack:
    def __init__(
        self,
        context: Context,
        intake: Intake,
        settling: Settling,
        own_reads: OwnReads,
        results: Results,
        notes: UndoNotes,
    ) -> None:
        self._notes = notes
        self._own_reads = own_reads
        self._results = results
        self._context = context
        self._intake = intake
        self._settling = settling
        self._running: dict[tuple[str, str | None], asyncio.Task[None]] = {}

    async def before_sending(self, turn: Turn) -> tuple[str, list[str] | None]:
        """The index that rivals share, and the items that match already and so cannot be ours."""
        turn.call.sent_at = self._context.store.now()
        read = self._read(turn)
        # Rivals ask the same question, but for a Unix time in it.
        question = canonical([read.method, read.path, read.query, read.json, read.form])
        question = re.sub(r"\b(?:1[6-9]|2[0-9])[0-9]{8}\b", "", question)
        index = "readback:" + digest(turn.api.name, turn.base.site, question)
        try:
            items = _found(turn, await self._ask(turn, read, _BASELINE_TIMEOUT))
        except _FAILURES:
            return index, None  # only extra evidence: ownership and `found` still decide
        return index, [item_name(item) for item in items]

    def _read(self, turn: Turn) -> Read:
        if turn.action.reconcile is None:
            raise Refusal(Verdict.BLOCKED, "The policy has no read-back for it any more.")
        return turn.action.reconcile.read.fill(turn.scope())

    async def _ask(self, turn: Turn, read: Read, timeout: float = 30) -> Scope:
        answer = await self._own_reads.ask(turn, turn.api, read, timeout=timeout, breaker=False)
        status = answer.head.status
        assert turn.action.reconcile is not None
        wanted = turn.action.reconcile.found.reads.get("response") or {}
        # An error holds no items, but proves nothing, unless `found` looks at it.
        if status in (404, 410) and "status" in wanted:
            return answer.scope()
        if not 200 <= status < 300:
            raise Broken(f"{turn.api.name} answered {status}")
        if answer.error and "error" not in wanted:
            raise Broken(f"{turn.api.name} answered with an error")
        return answer.scope()

    async def run(self, record: Record) -> None:
        """Retries that arrive together share one read-back."""
        key = (record.id, record.version)
        if key not in self._running:
            self._running[key] = self._context.background.spawn(self._run(record), drain=False)
            self._running[key].add_done_callback(lambda _: self._running.pop(key))
        await asyncio.shield(self._running[key])

    async def _run(self, record: Record) -> None:
        with contextlib.suppress(Conflict), self._context.one_policy():
            try:
                evidence = await self._look(record)
            except _FAILURES as error:
                evidence = f"The read-back failed: {str(error).rstrip('.')}."
            if evidence:
                await self._context.ledger.update(record, evidence=evidence)

    async def postpone(self, record: Record) -> Record:
        """Books the next background read-back. The commit also keeps other replicas off."""
        pause = min(2.0 ** min(record.read_backs, 10), _LONGEST_PAUSE)
        due_at = self._context.store.now() + pause
        return await self._context.ledger.update(
            record, due_at=due_at, read_backs=record.read_backs + 1
        )

    async def _revive(self, record: Record) -> tuple[Turn, list[str] | None]:
        turn, kept = await self._intake.revive(record)
        turn.facts.state = kept["state"]
        machines = [Machine(**fields) for fields in kept["machines"]]
        turn.facts.machines = {(machine.workflow, machine.key): machine for machine in machines}
        scopes = [
            {**call.scope(), "state": kept["state"], "vars": kept["vars"]} for call in turn.calls
        ]
        turn.decision = Decision(Verdict.ALLOWED, scopes=scopes)
        if kept["policy"] == turn.policy_hash:  # these point into the policy that they were made by
            turn.decision.steps = [Step(tuple(name), *rest) for name, *rest in kept["steps"]]
            turn.decision.shares = [Share(*fields) for fields in kept["shares"]]
        return turn, kept.get("before")

    async def _look(self, record: Record) -> str:
        """Settles the call, or says why it cannot."""
        turn, before = await self._revive(record)
        asked_at = self._context.store.now()
        response = await self._ask(turn, self._read(turn))
        items = {item_name(item): item for item in _found(turn, response)}
        names = [name for name in items if name not in (before or ())]
        # Rivals first: one that finishes in between has become an owner by the second read.
        contested = await self._contested(record, response) if names else set()
        owner_keys = [keys.item_owner(record.read_back, name) for name in names]
        unowned, *owner_ids = await self._context.store.read(
            [keys.unowned_item(record.read_back), *owner_keys]
        )
        owners = await self._context.ledger.get_many(
            [e.value.decode() if e else "" for e in owner_ids]
        )
        entries = dict(zip(names, owner_ids, strict=True))
        # New since this call was sent, and yet named by a call that was over by then.
        older = [
            name
            for name, owner in zip(names, owners, strict=True)
            if before is not None and owner and owner.settled_at < record.sent_at
        ]
        # A record read by itself has been changed anew. A list may only have been slow to show it.
        itself = item_name(response["response"]["body"])
        free = [
            name for name in names if entries[name] is None or (name in older and name == itself)
        ]

        if len(free) > 1:
            return f"The read-back found {len(free)} items that may be its effect."
        if free and free[0] in contested:
            return "The read-back found one item, which another open call may have made."
        # What was made before this call began is in `before`, if that could be read.
        if free and unowned and (before is None or int(unowned.value) >= micros(record.created_at)):
            return "The read-back found one item, which a call whose reply was lost may have made."
        if free:
            item = items[free[0]]
            reply = turn.message.reply_of(item)
            result = Result(State.APPLIED, "A read-back found its effect.", 200, reply, made=item)
            if turn.action.state or self._results.needs_whole(turn):
                result.checked = await self._check(turn, reply)
                result.reply = result.checked.summary and turn.message.to_store(
                    result.checked.summary, self._context.bounds
                )
                result.reply = result.reply or reply
            await self._notes.take(turn, reply, result.checked)
            await self._settling.settle(
                record,
                result,
                [Expect(keys.item_owner(record.read_back, free[0]), version_of(entries[free[0]]))],
            )
            return ""
        if older:
            return "The read-back found an item that is new, but that an earlier call also names."
        assert turn.action.reconcile is not None
        settle = turn.action.reconcile.settle
        if settle is None or asked_at - record.unknown_at < settle:
            return "The read-back found nothing, so far."
        reason = f"A read-back found no effect {rough_duration(asked_at - record.sent_at)} later."
        await self._settling.settle(record, Result(State.FAILED, reason))
        return ""

    async def _check(self, turn: Turn, reply: Reply) -> Checked:
        """What was found is checked as the reply would have been."""
        if any(
            resource.invariants
            for api in self._context.policy.apis.values()
            for resource in api.resources.values()
        ):
            state = turn.facts.state
            await self._results.refetch.load_state(turn)  # to learn which resources it names
            turn.facts.state = state
        return (
            await self._results.check(turn, reply) if self._results.needs_whole(turn) else Checked()
        )

    async def _contested(self, record: Record, response: Scope) -> set[str]:
        """The items that other open calls with this read-back would take for theirs."""
        members = await self._context.store.members(record.read_back, limit=100_000)
        contested: set[str] = set()
        for rival in await self._context.ledger.get_many([m for m, _ in members if m != record.id]):
            if rival is None or not rival.read_back or rival.settled_at:
                continue
            with contextlib.suppress(*_FAILURES):
                turn, before = await self._revive(rival)
                names = {item_name(item) for item in _found(turn, response)}
                contested |= names - set(before or ())
        return contested


def _found(turn: Turn, response: Scope) -> list[Any]:
    assert turn.action.reconcile is not None
    items = turn.action.reconcile.found.value({**turn.scope(), **response})
    if not isinstance(items, list):
        raise turn.action.reconcile.found.failure("it is no list")
    return items
