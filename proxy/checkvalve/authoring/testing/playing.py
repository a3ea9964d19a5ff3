"""Plays one test's steps, up to the first that does not come out as wanted."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any

from checkvalve.authoring.testing.bench import Agent, Bench, Got
from checkvalve.authoring.testing.clock import InstantLoop, MemoryStore
from checkvalve.authoring.testing.comparing import Difference, differences
from checkvalve.authoring.testing.requests import Line, build
from checkvalve.authoring.testing.script import LAST, SPEAKERS, Script, Step, numbered
from checkvalve.authoring.testing.talking import MODEL, Model, Talk, with_model
from checkvalve.authoring.testing.upstream import MARK, Planned, ScriptedUpstream, tool_result
from checkvalve.core import tools
from checkvalve.core.call import Caller
from checkvalve.core.errors import CheckvalveError, Unreadable, WrongState
from checkvalve.core.http import Bounds, Reply, Request
from checkvalve.core.lifecycle import State
from checkvalve.core.run_sources import Dividing
from checkvalve.core.values import as_text, parse_duration, shown
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine.admin.items import revision
from checkvalve.engine.admin.review import Review
from checkvalve.engine.guards import workflows
from checkvalve.engine.proposals import handing
from checkvalve.eventlog.events import CallEvent
from checkvalve.policy.workflows import moved
from checkvalve.wire.protocols.tool import result_reply

Data = dict[str, Any]
Differences = list[Difference]

_REVIEWER = "reviewer"


@dataclass(frozen=True)
class Failure:
    line: int
    step: str
    wanted: str
    got: str
    hint: str = ""


@dataclass
class Result:
    file: str
    line: int
    name: str
    failures: list[Failure] = field(default_factory=list)
    seconds: float = 0.0
    events: list[CallEvent] = field(default_factory=list)


def play(script: Script, name: str) -> Result:
    started = time.perf_counter()
    result = Result(script.document.file, script.document.line(("tests", name)), name)

    async def steps() -> None:
        has_talk = any(step.kind in SPEAKERS for step in script.tests[name])
        await _Player(script, has_talk).play(script.tests[name], result)

    with asyncio.Runner(loop_factory=InstantLoop) as runner:
        runner.run(steps())
    result.seconds = time.perf_counter() - started
    return result


class _Player:
    def __init__(self, script: Script, has_talk: bool) -> None:
        store = MemoryStore(script.start)
        self._script = script
        self._upstream = ScriptedUpstream(script.policy, script.upstream, store.now)
        self._model = Model(self._upstream)
        policy = with_model(script.policy) if has_talk else script.policy
        self._bench = Bench(policy, store, self._model)
        self._bench.ctx.dividing = Dividing(conversations=has_talk)
        self._talks: dict[tuple[str, str], Talk] = {}  # by agent and run
        self._review = Review(self._bench.ctx)
        self._ids: dict[str, str] = {}  # by the names that steps gave
        self._marks = itertools.count(1)

    async def play(self, steps: list[Step], result: Result) -> None:
        async with self._bench.running():
            for step in steps:
                if found := await self._take(step):
                    result.failures = [self._failure(step, difference) for difference in found]
                    break
        result.events = [event for event in self._bench.events if event.api != MODEL]

    async def _take(self, step: Step) -> Differences:
        """Each kind of step in `schema.json` has its method here, such as `_wait_step`."""
        take: Callable[[Data], Awaitable[Differences | None]] = getattr(self, f"_{step.kind}_step")
        try:
            found = await take(step.data) or []
        except CheckvalveError as error:
            found = [Difference(step.kind, f"to {step.kind}", str(error))]
        if found and (names := dict.fromkeys(map(str, self._upstream.unanswered))):
            hint = (
                f"Checkvalve itself asked for {', '.join(names)}; `upstream` has no reply for it."
            )
            found[-1] = replace(found[-1], hint=hint)
        return found

    def _failure(self, step: Step, found: Difference) -> Failure:
        line = self._script.document.line((*step.path, found.key))
        subject = step.data.get("call", step.data[step.kind])
        title = f"{step.kind} {subject}" if isinstance(subject, str) else step.kind
        return Failure(line, title, found.wanted, found.got, found.hint)

    async def _call_step(self, step: Data) -> Differences:
        for number in range(1, int(step.get("times", 1)) + 1):
            if found := await self._call(numbered(step, number)):
                which = f" (call {number} of {step['times']})" if "times" in step else ""
                return [replace(one, wanted=one.wanted + which) for one in found]
        self._ids[step.get("name", LAST)] = self._ids[LAST]
        return []

    _again_step = _call_step

    async def _call(self, step: Data) -> Differences:
        request, agent = build(step, self._script.policy, self._script.api), Agent()
        mark = request.headers.setdefault(MARK, f"test-{next(self._marks)}")
        self._upstream.planned[mark] = Planned(
            [step["reply"]] if "reply" in step else [],
            step.get("changes", {}),
            agent.hang_up if step.get("hangs_up") else None,
        )
        talk = self._talks.get((step["agent"], step["run"]))
        got = await (
            self._in_talk(talk, step, request, agent) if talk else self._alone(step, request, agent)
        )
        self._ids[LAST] = got.id
        if tools.is_model(request.origin) and got.verdict == Verdict.ALLOWED:
            self._upstream.arrived += self._upstream.read(request)[1]
        body = self._body(request, agent.reply) if "receives" in step else None
        return list(differences(step, got, await self._outcome(got.id), body))

    async def _alone(self, step: Data, request: Request, agent: Agent) -> Got:
        got = await self._bench.call(request, Caller(step["agent"], step["run"]), agent)
        is_handed = tools.is_model(request.origin) and got.verdict == Verdict.ALLOWED
        if is_handed and (result := tool_result(step.get("reply", {}))):
            await self._bench.finish(handing.conclude(self._bench.ctx, got.id, result))
        return got

    async def _in_talk(self, talk: Talk, step: Data, request: Request, agent: Agent) -> Got:
        """The model proposes the call, or the tool that makes it, and is given its result."""
        line = Line.parse(step["call"], self._script.policy)
        name = step.get("tool", line.name if line.operation else "request")
        got = await talk.propose(name, self._upstream.read(request)[1][0].args)
        if got.verdict != Verdict.ALLOWED:
            return got
        if tools.is_model(request.origin):
            result = tool_result(step.get("reply", {}))
        else:
            got = await self._bench.call(request, talk.caller, agent)
            text = as_text(self._body(request, agent.reply))
            result = result_reply(text, is_error=agent.reply.status >= 400)
        if result:
            await talk.report(result)
        return got

    async def _user_step(self, step: Data) -> None:
        role, who = "user" if "user" in step else "system", (step["agent"], step["run"])
        if who not in self._talks:
            Caller(*who).check()
            self._talks[who] = Talk(self._bench, self._model, *who)
        await self._talks[who].say(role, step[role])

    _system_step = _user_step

    def _body(self, request: Request, reply: Reply) -> Any:
        """As a policy would see it in `response.body`."""
        with contextlib.suppress(Unreadable, Refusal):
            message, arrivals = self._upstream.read(request)
            return message.answer(reply, Bounds(), arrivals[0].operation).body
        return reply.body.decode(errors="replace")

    async def _outcome(self, call_id: str) -> str:
        record = await self._bench.ctx.ledger.get(call_id)
        return record.state if record else ""

    async def _upstream_step(self, step: Data) -> None:
        self._upstream.set(step["upstream"])

    async def _edit_step(self, step: Data) -> None:
        self._upstream.edit(step["edit"])

    async def _wait_step(self, step: Data) -> None:
        await self._bench.wait(parse_duration(step["wait"]))

    async def _approve_step(self, step: Data) -> Differences:
        call_id, start = self._ids[step["approve"]], len(self._bench.events)
        record = await self._bench.ctx.ledger.get(call_id)
        seen = revision(record) if record else ""
        approval = self._review.approve(call_id, *_reviewer(step), proven=True, shown=seen)
        try:
            view = await self._bench.finish(approval)
        except WrongState as error:
            got = Got(call_id, "refused", said=str(error))
        else:
            was_sent = view.state in (State.APPLIED, State.FAILED)
            verdict = view.verdict or (Verdict.ALLOWED if was_sent else view.state)
            events = [e for e in self._bench.events[start:] if e.call == call_id]
            got = Got(call_id, verdict, events, said=view.reason)
        record = await self._bench.ctx.ledger.get(call_id)
        wanted = {"expect": "approved" if record and record.on_retry else "allowed", **step}
        return list(differences(wanted, got, await self._outcome(call_id), None))

    async def _deny_step(self, step: Data) -> None:
        await self._bench.finish(self._review.deny(self._ids[step["deny"]], *_reviewer(step)))

    async def _resolve_step(self, step: Data) -> None:
        call_id = self._ids[step["resolve"]]
        await self._bench.finish(self._review.resolve(call_id, State(step["as"]), *_reviewer(step)))
        await self._bench.wait(1)  # the calls that were held behind it go on at the next sweep

    async def _sent_step(self, step: Data) -> Differences:
        arrived, found = self._upstream.arrived, []
        for line, wanted in step["sent"].items():
            if (count := sum(arrival.fits(line) for arrival in arrived)) != wanted:
                hint = f"It got: {', '.join(map(str, arrived[-20:])) or 'nothing'}."
                found.append(Difference("sent", f"{wanted} of {line}", str(count), hint))
        return found

    async def _queue_step(self, step: Data) -> Differences:
        items = await self._review.items()
        got = " ".join([str(len(items)), *(f"[{i.kind}: {i.reason}]" for i in items)])
        wanted = f"{step['queue']} in the queue"
        return [] if len(items) == step["queue"] else [Difference("queue", wanted, got)]

    async def _workflow_step(self, step: Data) -> Differences:
        name = (step["workflow"], str(step["key"]))
        state = (await workflows.load(self._bench.ctx, [name]))[name].state
        return [] if state == step["state"] else [Difference("state", step["state"], state)]

    async def _label_step(self, step: Data) -> None:
        labels = {name: as_text(value) for name, value in step["label"].items()}
        await self._bench.label(step["run"], labels)

    async def _remember_step(self, step: Data) -> None:
        talks = [talk.run for (_, run), talk in self._talks.items() if run == step["run"]]
        for run in (step["run"], *talks):
            await self._bench.remember(run, step["remember"])

    async def _used_step(self, step: Data) -> None:
        for limit, amount in step["used"].items():
            self._bench.use(limit, amount)

    async def _place_step(self, step: Data) -> None:
        name, ctx = (step["place"], str(step["key"])), self._bench.ctx
        machine = (await workflows.load(ctx, [name]))[name]
        machine.flow |= step.get("flow", {})
        placed = moved(machine, step["state"], ctx.store.now(), by="the test")
        await ctx.store.commit(await workflows.replace_stored(ctx, placed))

    async def _rollback_step(self, step: Data) -> Differences:
        to = self._ids[step["to"]] if "to" in step else ""
        report = await self._bench.finish(
            self._bench.engine.rollback.start(step["run"], to, _REVIEWER, "")
        )
        statuses = [call.status for call in report.calls]
        if statuses == step["rollback"]:
            return []
        got = " ".join([shown(statuses, 2000), *filter(None, (c.reason for c in report.calls))])
        return [Difference("rollback", shown(step["rollback"], 2000), got)]


def _reviewer(step: Data) -> tuple[str, str]:
    return step.get("by", _REVIEWER), step.get("note", "")
