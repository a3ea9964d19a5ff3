"""A policy, compiled. The defaults here are those of policy version 1."""

import fnmatch
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from checkvalve.core import stdio, tools
from checkvalve.core.address import BaseUrl
from checkvalve.core.call import Call, Effect
from checkvalve.core.ids import digest
from checkvalve.core.values import ABSENT, dig
from checkvalve.core.verdicts import Ref
from checkvalve.masking.masker import Masker
from checkvalve.masking.scanner import Scanner
from checkvalve.policy.checks import Expectation, Summary
from checkvalve.policy.expressions import Expression, names_read
from checkvalve.policy.limits import Limit
from checkvalve.policy.requests import ComputedRead, ResourceRead
from checkvalve.policy.routes import PROTOCOLS, Pattern, Router
from checkvalve.policy.rules import Rule
from checkvalve.policy.workflows import Transition, Workflow

DAY = 86400.0
UNDO_WITHIN = 7 * DAY


@dataclass(frozen=True)
class Listing:
    pattern: Pattern
    items: Expression
    ref: Expression


@dataclass(frozen=True)
class Resource:
    name: str
    read: ResourceRead
    watch: tuple[str, ...]
    listed_by: tuple[Listing, ...]
    must_read: float | None
    missing: Expression | None
    precondition: bool
    invariants: tuple[Expectation, ...]
    is_text: bool = False

    @property
    def patterns(self) -> list[Pattern]:
        """Of its read, and of the lists that it is in."""
        return [self.read.pattern, *(listing.pattern for listing in self.listed_by)]

    def watched(self, value: Any) -> dict[str, Any] | None:
        """The watched fields that a value has; None for a resource that does not exist."""
        if value is None:
            return None
        return {name: found for name in self.watch if (found := dig(value, name)) is not ABSENT}


@dataclass(frozen=True)
class Loops:
    writes: int = 10
    reads: int = 100
    window: float = 600.0
    then: Literal["block", "freeze", "rollback"] = "block"


@dataclass(frozen=True)
class Reground:
    after: int
    then: Literal["stale", "hold"]


@dataclass(frozen=True)
class Dedupe:
    window: float = DAY
    ignore: tuple[str, ...] = ()
    then: Literal["replay", "block", "hold"] = "replay"
    key: tuple[Expression, ...] = ()
    scope: Literal["identity", "api"] = "identity"
    retry: float = 0.0

    def after(self, seconds: float) -> Literal["replay", "block", "hold"]:
        """What becomes of a repeat that comes so long after the first call's reply."""
        return "replay" if self.retry and seconds < self.retry else self.then


@dataclass(frozen=True)
class Outcome:
    applied: Expression | None = None
    failed: Expression | None = None

    @cached_property
    def expressions(self) -> list[Expression]:
        return [condition for condition in (self.applied, self.failed) if condition]

    @cached_property
    def reads_body(self) -> bool:
        wanted = [condition.reads.get("response", {}) for condition in self.expressions]
        return any(fields is None or fields.keys() & {"body", "error"} for fields in wanted)


@dataclass(frozen=True)
class Reconcile:
    read: ComputedRead
    found: Expression
    settle: float | None
    before: bool = True  # it is also made before each send
    state: dict[str, Expression] = field(default_factory=dict)
    ours: Expression | None = None
    pages: int = 50
    is_sparing: bool = False
    id_field: str = "id"  # of the write's own reply

    @cached_property
    def expressions(self) -> list[Expression]:
        own = [self.found, *self.read.expressions, *self.state.values()]
        return [*own, self.ours] if self.ours else own


@dataclass(frozen=True)
class Undo:
    send: ComputedRead
    each: Expression | None
    when: Expression | None
    within: float
    unchanged: tuple[Expression, ...]
    outcome: Outcome

    @cached_property
    def expressions(self) -> list[Expression]:
        return [*self.send.expressions, *filter(None, (self.each, self.when)), *self.unchanged]


@dataclass(frozen=True)
class Action:
    name: str
    patterns: tuple[Pattern, ...] = ()
    when: Expression | None = None
    effect: Effect | None = None
    validator: Any = None
    state: dict[str, Expression] = field(default_factory=dict)
    vars: dict[str, Expression] = field(default_factory=dict)
    rules: tuple[Rule, ...] = ()  # its API's top-level rules, and then its own
    dedupe: Dedupe | None = None
    repeatable: bool = False  # `dedupe: false`
    outcome: Outcome = Outcome()
    idempotent: bool = False
    upstream_key: str | None = None
    reconcile: Reconcile | None = None
    undo: Undo | None = None
    irreversible: str | None = None
    shadow: bool = False  # its own, its API's or the server's
    loops: Loops | None = None
    response_validator: Any = None
    verify: tuple[Expectation, ...] = ()
    summary: Summary | None = None
    remember: dict[str, Expression] = field(default_factory=dict)
    model: Expression | None = None
    limits: tuple[Limit, ...] = ()
    workflows: tuple[Workflow, ...] = ()
    transitions: tuple[Transition, ...] = ()  # this action's, in those workflows

    @cached_property
    def schema_name(self) -> str:
        return digest(self.validator.schema)[:12] if self.validator else ""

    @cached_property
    def every_rule(self) -> list[Rule]:
        """Its own, and those of its steps in workflows."""
        return [*self.rules, *(rule for step in self.transitions for rule in step.rules)]

    @cached_property
    def _must_succeed(self) -> bool:
        kept = [
            *self.remember.values(),
            *(e for t in self.transitions for e in t.remember.values()),
        ]
        return bool(
            self.response_validator or self.verify or names_read(kept) & {"response", "after"}
        )

    @cached_property
    def checks_reply(self) -> bool:
        """The agent gets no reply before all of it has been seen."""
        return self._must_succeed or self.summary is not None

    @cached_property
    def observes_reply(self) -> bool:
        return self.model is not None or any(limit.is_charged_after for limit in self.limits)

    @cached_property
    def needs_own_reply(self) -> bool:
        """In a batch, another entry's error would hide this one's result from its checks."""
        return self._must_succeed or self.observes_reply

    @cached_property
    def binds_run(self) -> bool:
        """It remembers, and is judged on what the run remembers."""
        return bool(self.remember) and "run" in self.reads

    @cached_property
    def only_summarises(self) -> bool:
        return self.summary is not None and not self._must_succeed and not self.observes_reply

    @cached_property
    def expressions(self) -> list[Expression]:
        found = [*self.state.values(), *self.vars.values(), *self.outcome.expressions]
        for parts in (self.rules, self.verify, self.limits, self.transitions):
            found += [expression for part in parts for expression in part.expressions]
        found += [*self.remember.values(), *filter(None, (self.when, self.model))]
        if self.summary:
            found += [self.summary.value, *self.summary.preserves]
        if self.dedupe:
            found += self.dedupe.key
        if self.reconcile:
            found += self.reconcile.expressions
        return [*found, *self.undo.expressions] if self.undo else found

    @cached_property
    def reads(self) -> frozenset[str]:
        """The names that this action cannot be judged without."""
        needs_args = self.validator is not None or (self.dedupe and self.dedupe.ignore)
        return names_read(self.expressions) | ({"args"} if needs_args else set())

    @cached_property
    def state_fields_read(self) -> list[str]:
        """The fields of resources that the rules turn on: what a reviewer should see first."""
        entries = (e.reads.get("state") or {} for e in self.expressions)
        return sorted(
            {name for read in entries for fields in read.values() for name in fields or ()}
        )

    @cached_property
    def can_hold(self) -> bool:
        holding = any(limit.then == "hold" for limit in self.limits)
        return holding or bool(self.workflows) or any(rule.kind == "hold" for rule in self.rules)


@dataclass(frozen=True)
class Breaker:
    failures: int = 10
    cooldown: float = 30.0


@dataclass(frozen=True)
class Api:
    name: str
    file: str
    upstreams: tuple[BaseUrl, ...]
    replaced: tuple[BaseUrl, ...]  # by --upstream; calls to these go to the replacement
    dialect: str
    unmatched: dict[str, str]
    identity: tuple[Expression, ...]
    timeout: float
    hold_wait: float
    hold_expires: float
    hold_release: Literal["send", "retry"]
    credentials: dict[str, str] | None
    inject: bool
    masker: Masker
    breaker: Breaker | None
    reground: Reground | None
    approved_models: tuple[str, ...] | None
    shadow: bool
    resources: dict[str, Resource]
    actions: dict[str, Action]
    default_action: Action  # stands in for a call that matches none
    certificate: tuple[str, str] | None = None  # the files of a client certificate and its key
    commands: tuple[str, ...] = ()  # globs for how its stdio server is started
    pins_tools: bool = False
    hidden_tools: tuple[str, ...] = ()
    aliases: dict[str, str] = field(default_factory=dict)
    transcript: str = ""  # the format of its conversations, if it is a model's API

    @cached_property
    def is_stdio(self) -> bool:
        return any(stdio.is_stdio(url.origin) for url in self.upstreams)

    @cached_property
    def is_model(self) -> bool:
        """Its calls are the proposals in models' replies."""
        return any(tools.is_model(url.origin) for url in self.upstreams)

    def approves(self, model: str) -> bool:
        globs = self.approved_models
        return globs is None or any(fnmatch.fnmatchcase(model, glob) for glob in globs)

    @cached_property
    def default_base(self) -> BaseUrl | None:
        """Where the gateway and other APIs' policies send their requests."""
        return next((url for url in self.upstreams if "*" not in url.host), None)

    @cached_property
    def _patterns(self) -> list[Pattern]:
        owners: list[Action | Resource] = [*self.actions.values(), *self.resources.values()]
        return [pattern for owner in owners for pattern in owner.patterns]

    @cached_property
    def secret_patterns(self) -> list[Pattern]:
        """Those of which a part of the path is a secret."""
        return [p for p in self._patterns if any(map(self.masker.hides, p.names))]

    @cached_property
    def protocols(self) -> frozenset[str]:
        """Those that the policy names requests in."""
        named = frozenset(pattern.method for pattern in self._patterns) & set(PROTOCOLS)
        if self.is_model:
            return frozenset({tools.PROTOCOL})
        return named | {"mcp"} if self.is_stdio or self.pins_tools or self.hidden_tools else named

    @cached_property
    def reads_run(self) -> bool:
        actions = [self.default_action, *self.actions.values()]
        wanted = (e.reads.get("run", {}) for action in actions for e in action.expressions)
        return any(fields is None or fields.keys() - {"id", "root"} for fields in wanted)

    @cached_property
    def every_call_reads(self) -> frozenset[str]:
        """The names that the top-level rules need."""
        return names_read(e for rule in self.default_action.rules for e in rule.expressions)

    @cached_property
    def identity_reads(self) -> frozenset[str]:
        return names_read(self.identity)

    @cached_property
    def action_router(self) -> Router[Action]:
        router: Router[Action] = Router(self.aliases)
        for action in self.actions.values():
            for pattern in action.patterns:
                router.add(pattern, action)
        return router

    @cached_property
    def resource_router(self) -> Router[tuple[Resource, Listing | None]]:
        router: Router[tuple[Resource, Listing | None]] = Router(self.aliases)
        for resource in self.resources.values():
            router.add(resource.read.pattern, (resource, None))
            for listing in resource.listed_by:
                router.add(listing.pattern, (resource, listing))
        return router


@dataclass(frozen=True)
class Policy:
    """Every API that is guarded."""

    apis: dict[str, Api]
    hash: str
    secret_variables: tuple[str, ...] = ()  # those that `credentials` are filled in from
    limits: dict[str, Limit] = field(default_factory=dict)
    workflows: dict[str, Workflow] = field(default_factory=dict)
    scanner: Scanner = field(default_factory=Scanner)

    @cached_property
    def derived(self) -> dict[Any, Any]:
        """A place for what other modules work out once for each policy."""
        return {}

    @cached_property
    def masker(self) -> Masker:
        """For what belongs to no one API."""
        return Masker((n for api in self.apis.values() for n in api.masker.redact), self.scanner)

    @cached_property
    def tool_apis(self) -> list[Api]:
        return [api for api in self.apis.values() if api.is_model]

    @cached_property
    def regrounds(self) -> bool:
        return any(api.reground for api in self.apis.values())

    @cached_property
    def checks_models(self) -> bool:
        return any(api.approved_models is not None for api in self.apis.values())

    @cached_property
    def remembered(self) -> list[str]:
        """Every name that can be in a run's memory."""
        actions = (action for api in self.apis.values() for action in api.actions.values())
        return sorted({name for action in actions for name in action.remember})

    def action(self, call: Call) -> Action:
        api = self.apis[call.api]
        return api.default_action if call.action is None else api.actions[call.action]

    def resource(self, ref: Ref) -> Resource:
        return self.apis[ref.api].resources[ref.resource]

    @cached_property
    def guarded(self) -> list[tuple[BaseUrl, Api]]:
        """Each guarded URL with its API, the most specific first."""
        pairs = [(url, api) for api in self.apis.values() for url in api.upstreams + api.replaced]
        return sorted(pairs, key=lambda p: (-len(p[0].segments), "*" in p[0].host, not p[0].port))
