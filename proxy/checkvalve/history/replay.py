"""Decides recorded calls again under another policy, each on the facts that were recorded for it.

One call's new verdict changes nothing for the next: nobody knows what the agent would have done.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct

from checkvalve.core.address import BaseUrl
from checkvalve.core.http import Bounds
from checkvalve.core.values import ABSENT
from checkvalve.core.verdicts import Decision, Fired, Refusal, Verdict
from checkvalve.engine.errors import refusal_for
from checkvalve.engine.evaluate import evaluate
from checkvalve.engine.request.matching import Matcher
from checkvalve.engine.request.routing import Route
from checkvalve.engine.stages import Judged
from checkvalve.engine.state.runs import lineage
from checkvalve.eventlog.events import CallEvent
from checkvalve.eventlog.facts import RecordedFacts
from checkvalve.eventlog.lost import NotRecorded
from checkvalve.eventlog.origins import RecordedOrigins
from checkvalve.eventlog.request import RecordedRequest
from checkvalve.policy.expressions import FAILURES
from checkvalve.policy.model import Action, Policy
from checkvalve.wire.payload import Payload

_DECIDING = ("read", "sending", "held", "refused")
_MOST_GAPS = 1000  # a fact's name may be the agent's own text


class Change(Struct):
    id: str
    at: float
    run: str
    agent: str
    api: str
    action: str | None
    operation: str | None
    method: str
    url: str
    args: Any
    was: str
    now: str
    rules: list[str]
    reason: str


class Gap(Struct):
    """Calls that could not be decided, as a fact was not recorded."""

    action: str
    rule: str | None  # that reads the fact
    problem: str
    example: str
    calls: int = 0
    otherwise_changed: int = 0


class RuleCount(Struct):
    rule: str
    was: str
    now: str
    calls: int


class Summary(Struct):
    policy: str
    calls: int
    changed: int
    rules: list[RuleCount]
    not_recorded: list[Gap]
    no_policy: dict[str, int]
    stopped_early: dict[str, int]


def _judge(policy: Policy, event: CallEvent, model: str) -> tuple[Judged, list[NotRecorded]]:
    """With the facts that a check after the rules lacked. Raises as the matcher does."""
    request = RecordedRequest(policy, event)
    call, route = (
        request.call(),
        Route(policy.apis[event.api], BaseUrl("https", "", None, request.logged.base)),
    )
    matcher = Matcher(policy, route, request, Payload(call.request, Bounds()))
    matched = matcher.match(
        call, request.message(call.request.path), websocket=request.logged.websocket
    )
    facts = RecordedFacts(policy, matched.call, request.facts, model)
    facts.facts.origins = RecordedOrigins(request.facts.origins, event.link)
    try:
        evaluate(matched, facts).send(None)  # recorded facts never wait, so it needs no event loop
    except StopIteration as done:
        return done.value, facts.doubts
    raise RuntimeError("a replay waited for something")


def _stopped(error: Exception) -> Decision:
    """For a call that does not get as far as its rules."""
    stop = refusal_for(error)
    name = "schema" if stop.verdict is Verdict.INVALID else "error"
    return Decision(stop.verdict, stop.reason, fired=[Fired(name, stop.verdict, "")])


def _reader(action: Action, fact: str) -> str | None:
    """The first of the action's rules or values that names the fact."""
    readers = [(f"vars.{name}", [expression]) for name, expression in action.vars.items()]
    for name, expressions in [*readers, *((r.name, r.expressions) for r in action.every_rule)]:
        for expression in expressions:
            reads: Any = expression.reads
            for step in fact.split("."):
                reads = reads.get(step, ABSENT) if isinstance(reads, dict) else reads
            if reads is not ABSENT:
                return name
    return None


class Replay:
    def __init__(self, policy: Policy) -> None:
        for api in policy.apis.values():
            for action in (api.default_action, *api.actions.values()):
                for expression in action.expressions:
                    expression.spare_null_checks()
        self._policy = policy
        self._calls = self._changed = 0
        self._rules: Counter[tuple[str, str, str]] = Counter()
        self._gaps: dict[tuple[str, str | None, str], Gap] = {}
        self._unguarded: Counter[str] = Counter()
        self._undecided: Counter[str] = Counter()
        self._unapproved: dict[str, tuple[str, float]] = {}  # by run: a model, and since when

    def changes(self, events: Iterable[CallEvent]) -> Iterator[Change]:
        for event in events:
            api = self._policy.apis.get(event.api)
            if event.model and api and not api.approves(event.model):
                self._unapproved.setdefault(event.run, (event.model, event.at))
            elif event.decided and event.kind in _DECIDING:
                if api is None:
                    self._unguarded[event.api] += 1
                elif (decision := self.decide(event)) and decision.verdict != event.decided:
                    yield self._change(event, decision)
            elif event.kind in ("refused", "replayed") and not event.undoes:
                self._undecided[event.verdict or ""] += 1

    def _unapproved_model(self, event: CallEvent) -> str:
        recorded = event.facts.unapproved_model if event.facts else ""
        checking = [api for api in self._policy.apis.values() if api.approved_models is not None]
        is_still = recorded and checking and not any(api.approves(recorded) for api in checking)
        if event.policy == self._policy.hash or is_still:
            return recorded
        began = event.facts.request.began if event.facts and event.facts.request else 0
        served = filter(None, map(self._unapproved.get, lineage(event.run)))
        return next((model for model, at in served if at < began), "")

    def decide(self, event: CallEvent) -> Decision | None:
        """None, and a gap is noted, if the verdict rests on what was not recorded."""
        self._calls += 1
        try:
            judged, doubts = _judge(self._policy, event, self._unapproved_model(event))
        except NotRecorded as gap:
            self._note_gap(event, None, gap, None)
            return None
        except (Refusal, *FAILURES) as error:
            return _stopped(error)
        action = self._policy.action(judged.call)
        if isinstance(judged.stop, NotRecorded):
            self._note_gap(event, action, judged.stop, None)
            return None
        decision = (
            _stopped(judged.stop) if judged.stop and not judged.is_decided else judged.decision
        )
        # Only a limit that freezes is stronger than a block.
        may_freeze = any(self._policy.limits[s.limit].then == "freeze" for s in decision.shares)
        if doubts and (may_freeze or decision.verdict not in (Verdict.BLOCKED, Verdict.INVALID)):
            self._note_gap(event, action, doubts[0], decision.verdict)
            return None
        return decision

    def _note_gap(
        self, event: CallEvent, action: Action | None, gap: NotRecorded, otherwise: Verdict | None
    ) -> None:
        if event.policy == self._policy.hash:
            return  # the same policy on the same facts, whatever they were
        name = ".".join(filter(None, (event.api, action.name if action else event.action)))
        key = name, _reader(action, gap.fact) if action else None, str(gap)
        if key not in self._gaps and len(self._gaps) >= _MOST_GAPS:
            key = name, None, "other facts were not recorded"
        entry = self._gaps.setdefault(key, Gap(*key, event.call))
        entry.calls += 1
        entry.otherwise_changed += otherwise not in (None, event.decided)

    def _change(self, e: CallEvent, decision: Decision) -> Change:
        was, now = e.decided or "", decision.verdict
        began = [f.name for f in decision.fired if f.verdict == now and not f.shadow]
        ceased = [f.name for f in e.fired if not f.shadow]
        rules = list(dict.fromkeys(ceased if now is Verdict.ALLOWED else began)) or ["error"]
        self._changed += 1
        self._rules.update((rule, was, now) for rule in rules)
        call = e.call, e.at, e.run, e.agent, e.api, e.action, e.operation, e.method, e.url, e.args
        return Change(*call, was, now, rules, decision.reason)

    def summary(self) -> Summary:
        rules = [RuleCount(*change, calls) for change, calls in self._rules.most_common()]
        gaps = sorted(self._gaps.values(), key=lambda gap: -gap.calls)
        left_out = dict(self._unguarded), dict(self._undecided)
        return Summary(self._policy.hash, self._calls, self._changed, rules, gaps, *left_out)
