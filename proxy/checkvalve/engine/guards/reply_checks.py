"""What follows from a success, before the agent sees it: checks, memory, budgets, steps."""

import contextlib
import dataclasses
import fnmatch
from dataclasses import dataclass, field, replace
from typing import Any

from checkvalve.core.call import Call, Scope
from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Reply, media_type
from checkvalve.core.spine import Machine
from checkvalve.core.values import as_text
from checkvalve.core.verdicts import Facts, Ref, Refusal, Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.guards.freezes import RunStates
from checkvalve.engine.guards.limits import Limits
from checkvalve.engine.guards.state import Refetch
from checkvalve.engine.guards.workflows import Machines
from checkvalve.engine.state import keys
from checkvalve.engine.state.records import Record
from checkvalve.engine.state.rollback_jobs import start_job
from checkvalve.engine.turn import Turn
from checkvalve.eventlog import events
from checkvalve.policy.expressions import EvaluationError, Expression
from checkvalve.policy.model import Action
from checkvalve.policy.schemas import broken_keyword
from checkvalve.policy.workflows import moved
from checkvalve.store.base import Op, Put
from checkvalve.wire.protocols.base import Answer

SUMMARY_HEADER = "Checkvalve-Summary"

_FAILURES = (EvaluationError, Unreadable)


@dataclass(slots=True)
class Checked:
    problem: str = ""  # why the reply is withheld
    summary: Reply | None = None  # what the agent gets in its place
    memory: dict[str, Any] = field(default_factory=dict)
    flows: dict[str, dict[str, Any]] = field(default_factory=dict)  # by workflow and key
    ops: list[Op] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)  # for the event
    after: dict[Ref, Any] | None = None  # the resources, if they were read again


def _is_late(expression: Expression) -> bool:
    return bool(expression.reads.keys() & {"response", "after"})


class Results:
    def __init__(
        self,
        context: Context,
        refetch: Refetch,
        runs: RunStates,
        machines: Machines,
        limits: Limits,
    ) -> None:
        self._context = context
        self.refetch = refetch
        self._runs = runs
        self._machines = machines
        self._limits = limits

    def _actions(self, turn: Turn) -> list[Action]:
        return [self._context.policy.action(call) for call in turn.calls]

    def _has_invariants(self, turn: Turn) -> bool:
        resource = self._context.policy.resource
        return turn.call.effect == "write" and any(
            resource(r).invariants for r in turn.facts.fetched
        )

    def needs_whole(self, turn: Turn, head: Reply | None = None) -> bool:
        """A model's name and a budget alone can also be read from a stream as it passes."""
        if turn.decision and turn.decision.overruled:
            return False
        actions = self._actions(turn)
        if self._has_invariants(turn) or any(action.checks_reply for action in actions):
            return True
        is_stream = head is not None and media_type(head.headers) == "text/event-stream"
        is_watched = head is not None and turn.message.watcher(head) is not None
        return any(action.observes_reply for action in actions) and (is_watched or not is_stream)

    def remembered(self, turn: Turn, checked: Checked, scopes: list[Scope], *, late: bool) -> None:
        """Either the values that are known before sending, or those that need the reply."""
        assert turn.decision is not None
        if turn.decision.overruled:
            return
        for action, scope in zip(self._actions(turn), scopes, strict=True):
            checked.memory |= {
                n: e.value(scope) for n, e in action.remember.items() if _is_late(e) == late
            }
        for step in turn.decision.steps:
            transition = self._context.policy.workflows[step.machine[0]].transitions[
                step.transition
            ]
            scope = {**scopes[step.reading], "flow": turn.facts.machines[step.machine].flow}
            values = {
                n: e.value(scope) for n, e in transition.remember.items() if _is_late(e) == late
            }
            checked.flows[" ".join(step.machine)] = values

    def check_memory(self, turn: Turn) -> None:
        """So that a value which cannot be worked out stops a read before it is sent."""
        assert turn.decision is not None
        self.remembered(turn, Checked(), turn.decision.scopes, late=False)

    def pending(self, turn: Turn) -> Put | None:
        """What the call does if it is applied, sealed now, as a person may be the one to say so."""
        assert turn.decision is not None
        if not turn.decision.steps and not any(action.remember for action in self._actions(turn)):
            return None
        known, steps = Checked(), []
        self.remembered(turn, known, turn.decision.scopes, late=False)
        for step in turn.decision.steps:
            transition = self._context.policy.workflows[step.machine[0]].transitions[
                step.transition
            ]
            machine = turn.facts.machines[step.machine]
            # A value that only the reply can give must not keep what an earlier visit left.
            flow = {k: v for k, v in machine.flow.items() if k not in transition.remember}
            machine = replace(machine, flow=flow | known.flows[" ".join(step.machine)])
            steps.append([dataclasses.asdict(machine), transition.target, transition.action])
        key = keys.pending(turn.call.id)
        return Put(key, self._context.vault.seal(key, {"memory": known.memory, "steps": steps}))

    async def effects(self, record: Record, checked: Checked) -> list[Op]:
        """For the commit that makes the call applied."""
        key, ops = keys.pending(record.id), list(checked.ops)
        if checked.problem or key not in record.sealed:
            return ops
        (entry,) = await self._context.store.read([key])
        if entry is None:  # it has been settled meanwhile, and this commit will fail
            return ops
        pending, now = self._context.vault.open(key, entry.value)[0], self._context.store.now()
        for fields, target, action in pending["steps"]:
            machine = Machine(**fields)
            machine.flow |= checked.flows.get(f"{machine.workflow} {machine.key}", {})
            cause = {"action": action, "agent": record.agent, "run": record.run, "call": record.id}
            stored = await self._machines.stored_state(machine)
            ops += self._machines.save(moved(machine, target, now, **cause), stored, record.run)
        return ops + self._runs.remember(record.run, pending["memory"] | checked.memory)

    async def check(self, turn: Turn, reply: Reply | None) -> Checked:
        """`reply` is None if it broke off or is too large."""
        assert turn.decision is not None
        checked, actions = Checked(), self._actions(turn)
        try:
            answers = [self._answer(turn, reply, call) for call in turn.calls]
            afters = await self._read_again(turn, checked)
            scopes = [
                {**scope, **call.scope(), **answer.scope(), "after": after}
                for scope, call, answer, after in zip(
                    turn.decision.scopes, turn.calls, answers, afters, strict=True
                )
            ]
            checked.ops += self.observe(turn, scopes, {})
            self._verify(turn, checked, answers, scopes)
            if not checked.problem:
                self.remembered(turn, checked, scopes, late=True)
        except (*_FAILURES, Refusal) as error:
            if reply is not None or not all(action.only_summarises for action in actions):
                checked.problem = f"Its result could not be checked. {error}"
            else:
                checked.details["summary"] = {"used": False, "lost": str(error)}
        else:
            is_alone = len(actions) == 1 and not turn.call.shadow
            if reply and turn.action.summary and not checked.problem and is_alone:
                self._summarise(turn, checked, reply, scopes[0])
        checked.problem = turn.api.masker.scrub(checked.problem, turn.decision.scopes)
        if turn.call.shadow:
            if checked.problem:
                would = {"verdict": Verdict.UNVERIFIED, "reason": checked.problem}
                checked.details["shadow"] = would
            checked.problem, checked.summary = "", None
        return checked

    def _answer(self, turn: Turn, reply: Reply | None, call: Call) -> Answer:
        if reply is None:
            raise Unreadable("The reply broke off, or is too large.")
        return turn.message.answer(reply, self._context.bounds, call.operation)

    async def _read_again(self, turn: Turn, checked: Checked) -> list[dict[str, Any]]:
        again = replace(turn, facts=Facts(turn.facts.now))
        afters: list[dict[str, Any]] = [{} for _ in turn.calls]
        if any("after" in action.reads for action in self._actions(turn)):
            await self.refetch.load_state(again)
            checked.after = again.facts.fetched
            afters = [again.facts.state, *again.facts.other_states]
        if self._has_invariants(turn):
            # By the names that they had before: the write may have cut the link to one.
            rest = [ref for ref in turn.facts.fetched if ref not in again.facts.fetched]
            checked.after = again.facts.fetched | await self.refetch.fetch_all(again, rest)
        return afters

    def _verify(
        self, turn: Turn, checked: Checked, answers: list[Answer], scopes: list[Scope]
    ) -> None:
        breaches: list[tuple[str, str]] = []  # what follows, and why
        for action, answer, scope in zip(self._actions(turn), answers, scopes, strict=True):
            if action.response_validator:
                misfit = "The reply does not fit its schema"
                if not answer.is_data:
                    breaches.append(("withhold", f"{misfit}. It is not JSON."))
                elif keyword := broken_keyword(action.response_validator, answer.body):
                    breaches.append(("withhold", f"{misfit}, at `{keyword}`."))
            breaches += [
                (expected.then, why)
                for expected in action.verify
                if (why := expected.breach(scope)) is not None
            ]
        for ref, item in (checked.after or {}).items() if turn.call.effect == "write" else ():
            for invariant in (
                self._context.policy.resource(ref).invariants if item is not None else ()
            ):
                if (why := invariant.breach({"item": item})) is not None:
                    breaches.append(("freeze", f"{ref}: {why}"))
        if breaches:
            reason = turn.api.masker.scrub(" ".join(why for _, why in breaches), scopes)
            checked.problem = f"Its result failed a check, and is withheld. {reason}"
            run, why = turn.call.run, f"Call {turn.call.id} failed a check. {reason}"
            follows = set() if turn.call.shadow else {then for then, _ in breaches}
            if "rollback" in follows:
                checked.ops += start_job(self._context, self._runs, run, "policy", why)
            elif "freeze" in follows:
                checked.ops += self._runs.freeze(run, "policy", why)

    def _summarise(self, turn: Turn, checked: Checked, reply: Reply, scope: Scope) -> None:
        summary = turn.action.summary
        assert summary is not None
        value, lost = summary.shorten(scope)
        checked.details["summary"] = {"name": summary.name, "used": not lost, "lost": lost or None}
        if not lost:
            checked.summary = turn.message.summarised(reply, value)
            checked.summary.headers[SUMMARY_HEADER] = summary.name

    def observe(
        self, turn: Turn, scopes: list[Scope], noted: dict[str, float], *, lenient: bool = False
    ) -> list[Op]:
        """The model and the budgets. `noted` carries over between the events of a stream."""
        assert turn.decision is not None
        ops: list[Op] = []
        skipping = _FAILURES if lenient else ()
        if turn.action.model and "model" not in noted:
            with contextlib.suppress(*skipping):
                if (model := turn.action.model.value(scopes[0])) or not lenient:
                    ops += self.served_by(turn, as_text(model) if model else None)
                    noted["model"] = 1
        for share in turn.decision.shares:
            with contextlib.suppress(*skipping):
                if share.amount is None:
                    # A stream reports what it has used so far, perhaps several times.
                    total = self._context.policy.limits[share.limit].amount(scopes[share.reading])
                    if (more := total - noted.setdefault(share.counter, 0)) > 0:
                        noted[share.counter] = total
                        ops.append(self._limits.charge(share, f"{turn.call.id}+{total}", more))
                        charged = {"limit": share.limit, "counter": share.counter, "adds": more}
                        now = self._context.store.now()
                        ops.append(events.append("charged", turn.record, now, charged))
        return ops

    def served_by(self, turn: Turn, model: str | None) -> list[Op]:
        """A reply that names no model has not shown that it came from an approved one."""
        model = model or "(unnamed)"
        run, name, globs = (
            turn.call.run,
            model[:200].encode(errors="replace"),
            turn.api.approved_models,
        )
        event = events.append(
            "model", turn.record, self._context.store.now(), {"model": model[:200]}
        )
        ops: list[Op] = [Put(keys.model(run), name, self._context.keep), event]
        if globs is not None and not any(fnmatch.fnmatchcase(model, glob) for glob in globs):
            ops.append(Put(keys.unapproved_model(run), name, self._context.keep))
        return ops
