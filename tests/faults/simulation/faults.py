"""Which faults a schedule gets. Each seed aims one strike at one transition, and adds others."""

import itertools
from dataclasses import dataclass, field, replace

from checkvalve.core.lifecycle import TRANSITIONS, State
from checkvalve.engine.state.ledger import LEASE
from tests.faults.simulation.policy import ACTIONS, Extras, Limit

CLAIM, SEND = "claim", "send"  # places to strike that are no transition
BY_ROLLBACK = ((State.APPLIED, State.UNDONE), (State.APPROVED, State.DENIED))
PLACES = (*(place for place in TRANSITIONS if place not in BY_ROLLBACK), CLAIM, SEND)
SIDES = ("before", "after")
STRIKES = ("crash", "long pause", "short pause")
AIMS = [(place, side, kind) for kind, side, place in itertools.product(STRIKES, SIDES, PLACES)]

# What becomes of a request to the upstream, other than a prompt answer.
FATES = (
    *("no connection", "rejected", "5xx before", "lost before"),
    *("5xx after", "lost after", "cut", "slow", "late", "late rejection", "lands later"),
)
_STORM = 40.0  # no fault begins after this
_MOST_STRIKES = 3


@dataclass(frozen=True)
class Plan:
    actions: tuple = ACTIONS
    amounts: tuple = (10, 10, 10, 30, 45, 60, 60, 13)
    fates: tuple = FATES
    write_faults: float = 0.3
    read_faults: float = 0.05
    store_faults: float = 0.02
    stray_strikes: float = 0.03
    approves: float = 0.75
    reviewer_starts: float = 0.0
    sources: tuple = ("a", "b")
    looks: float = 0.5  # that an agent reads before it writes
    repeats: float = 0.2  # that it makes a call again after a definite answer
    outside_writes: int = 0
    extras: Extras = field(default_factory=Extras)
    starts: tuple = (0.005, 0.1, 3)  # within how long an agent begins
    intents: tuple = (1, 1, 2)  # how many an agent has
    # Each happens once, at a place and side: a strike, or "upstream outage".
    traps: dict = field(default_factory=dict)


_NO_CLEAR_ANSWER = ("5xx before", "lost before", "5xx after", "lost after", "cut", "lands later")
# Situations that chance alone would seldom put together.
_THEMES = (
    {},
    {  # calls that a read-back cannot tell apart
        "actions": ("payout",),
        "amounts": (10,),
        "fates": _NO_CLEAR_ANSWER,
        "write_faults": 0.8,
    },
    {  # the same, taking turns
        "actions": ("refund",),
        "amounts": (10,),
        "sources": ("a",),
        "fates": _NO_CLEAR_ANSWER,
        "write_faults": 0.8,
    },
    {  # beliefs that go stale
        "actions": ("refund", "transfer", "edit"),
        "amounts": (10, 45),
        "looks": 1.0,
        "outside_writes": 4,
    },
    {  # resends, while the state moves
        "actions": ("order",),
        "amounts": (10, 60),
        "fates": _NO_CLEAR_ANSWER,
        "write_faults": 0.7,
        "outside_writes": 3,
    },
    {"actions": ("transfer",), "amounts": (10, 45, 45), "looks": 0.0},  # contended locks
    {"actions": ("note", "setting"), "amounts": (10,), "repeats": 0.8},
)

_COUNT = Limit("few_calls", 2)
_RATE = Limit("call_rate", 2, window=6.0)
_SUM = Limit("total_each", 65, sums=True, per_source=True)
_FLOW = Limit("recent_sum", 60, ("note", "payout", "order"), sums=True, window=15.0)
_ASKS = Limit("sum_unasked", 40, sums=True, per_source=True, then="hold")
_ASKS_LATELY = Limit("calls_unasked", 1, window=10.0, then="hold")
# All at once, with no lock to put them in a row, and too much for a limit together.
_RUSH = {
    "actions": ("note", "payout", "setting"),
    "amounts": (30, 35, 40),
    "sources": ("a",),
    "looks": 0.0,
    "starts": (0.002,),
}
_EXTRAS = (
    Extras((_COUNT,)),
    Extras((_RATE, _SUM)),
    Extras((_FLOW, Limit("many_calls", 4))),
    Extras((_ASKS, Limit("many_calls", 4))),
    Extras((_ASKS_LATELY, _SUM)),
    Extras((_ASKS,), release="retry"),
    Extras(release="retry"),
    Extras(workflow=True),
    Extras(workflow=True),
    Extras(workflow=True, release="retry"),
    Extras((_FLOW,), workflow=True),
    Extras((_ASKS,), workflow=True),
)


def with_extras(count):
    """The first seeds whose policy has limits, a workflow or `release: retry`."""
    return list(itertools.islice(filter(_has_extras, itertools.count()), count))


def _has_extras(seed):
    return seed // len(AIMS) % 20 >= 10  # ten laps without, and then ten with


def _leading_to(place):
    """Changes to the plan that make a rare place likely."""
    held = {"amounts": (60,), "approves": 1.0}
    with_state = {"actions": ("refund", "transfer", "edit")}
    claim = (State.CLAIMED, State.SENDING)
    approval = (State.HELD, State.APPROVED)

    def writes(*fates):
        return {"amounts": (10, 10, 30), "fates": fates, "write_faults": 0.7}

    return {
        (State.CLAIMED, State.REFUSED): {**with_state, "amounts": (13, 45, 45)},
        (State.CLAIMED, State.HELD): held,
        (State.CLAIMED, State.ABANDONED): {**with_state, "traps": {(CLAIM, "after"): "crash"}},
        (State.CLAIMED, State.APPROVED): {
            **held,
            **with_state,
            "traps": {((State.APPROVED, State.CLAIMED), "after"): "long pause"},
        },
        approval: held,
        (State.HELD, State.DENIED): {**held, "approves": 0.0},
        (State.HELD, State.EXPIRED): {**held, "reviewer_starts": 23.0},
        (State.APPROVED, State.CLAIMED): held,
        (State.APPROVED, State.EXPIRED): {
            **held,
            "traps": {(approval, "after"): "upstream outage"},
        },
        (State.SENDING, State.FAILED): writes("rejected", "no connection"),
        (State.SENDING, State.UNKNOWN): writes(*FATES[2:6]),
        (State.SENDING, State.APPROVED): {**writes("no connection"), **held},
        (State.UNKNOWN, State.APPLIED): writes("5xx after", "lost after", "late", "lands later"),
        (State.UNKNOWN, State.FAILED): writes("5xx before", "lost before", "late rejection"),
        (State.UNKNOWN, State.SENDING): {
            **writes("lost before", "lost after", "lands later"),
            "amounts": (10, 10, 60),
            "actions": ("setting", "order"),
            "reviewer_starts": 4.0,
        },
        (State.UNKNOWN, State.APPROVED): {
            **held,
            "actions": ("note", "refund", "transfer"),
            "traps": {(claim, "after"): "long pause"},
        },
    }.get(place, {})


VARIED = 10**9  # the seeds from here on have MCP, GraphQL or changing tokens
_VARIANTS = [
    Extras(protocol=protocol, tokens=tokens)
    for protocol, tokens in itertools.product(("", "mcp", "graphql"), ("", "opaque", "jwt"))
]
_QUEUE = {  # writes that wait behind an unknown one
    "actions": ("edit",),
    "amounts": (10,),
    "looks": 0.0,
    "fates": _NO_CLEAR_ANSWER,
    "write_faults": 0.6,
    "intents": (3,),
    "starts": (8,),
    "reviewer_starts": 5.0,
}


def _varied(seed, plan):
    extras = _VARIANTS[seed % len(_VARIANTS)]
    if extras.tokens:  # after a denial or an answer, a call under a new opaque token is a new one
        return replace(plan, extras=extras, amounts=(10, 10, 30, 45), repeats=0.0)
    return replace(plan, extras=extras, **({} if extras.protocol else _QUEUE))


def make_plan(seed, rng):
    """Most kinds of fault are off in any one schedule, so that the others go deep."""
    plan = Plan(
        actions=tuple(rng.sample(ACTIONS, rng.choice((1, 1, 2, 3)))),
        fates=tuple(rng.sample(FATES, rng.choice((1, 2, 4, len(FATES))))),
        write_faults=rng.choice((0.0, 0.3, 0.6)),
        read_faults=rng.choice((0.0, 0.0, 0.15)),
        store_faults=rng.choice((0.0, 0.0, 0.02, 0.1)),
        stray_strikes=rng.choice((0.0, 0.03, 0.15)),
        reviewer_starts=rng.choice((0.0, 0.0, 8.0)),
        outside_writes=rng.choice((0, 0, 1, 3)),
    )
    lap, aim = divmod(seed, len(AIMS))
    place, side, kind = AIMS[aim]
    directed = _leading_to(place) if lap % 2 == 0 else {}
    plan = replace(plan, **(directed or rng.choice(_THEMES)))
    if seed >= VARIED:
        plan = _varied(seed, plan)
    elif _has_extras(seed):
        plan = replace(plan, extras=rng.choice(_EXTRAS), intents=(1, 2, 3))
        if plan.extras.limits and not directed and rng.random() < 0.5:
            plan = replace(plan, **_RUSH)
    return replace(plan, traps={(place, side): kind, **plan.traps})


class Faults:
    def __init__(self, world, plan):
        self._world = world
        self._rng = world.rng
        self._plan = plan
        self._traps = dict(plan.traps)
        self._strays = 0
        self._calm_at = _STORM
        self._outages = {}  # by "store", "upstream" or a replica's name: (start, end)
        for what in ("store", "upstream", "replica0"):
            if self._rng.random() < 0.1:
                start = self._rng.uniform(0, self._rng.choice((0.5, 5)))
                self._outages[what] = (start, start + self._rng.choice((0.3, 3, LEASE + 4)))

    @property
    def active(self):
        return self._world.loop.time() < self._calm_at

    def set_traps(self, traps):
        self._traps |= traps

    def stop(self):
        self._calm_at = min(self._calm_at, self._world.loop.time())

    def chance(self, probability):
        return probability > 0 and self.active and self._rng.random() < probability

    def is_down(self, what):
        start, end = self._outages.get(what, (0, 0))
        return start <= self._world.loop.time() < min(end, self._calm_at)

    def store_fault(self, process, *, commit):
        if self.is_down("store") or self.is_down(process.name):
            return "down"
        if not self.chance(self._plan.store_faults):
            return None
        return self._rng.choice(("not applied", "answer lost", "lands later")) if commit else "down"

    def fate(self, *, write):
        if self.is_down("upstream"):
            return "no connection"
        if write:
            return (
                self._rng.choice(self._plan.fates) if self.chance(self._plan.write_faults) else ""
            )
        if self.chance(self._plan.read_faults):
            return self._rng.choice(("no connection", "5xx before", "lost before", "slow"))
        return ""

    def strike(self, process, place, side):
        """Says whether the process was stopped. It runs on until its task next waits."""
        world, now = self._world, self._world.loop.time()
        if not self.active or process.dead or process.paused_until > now:
            return False
        kind = self._traps.pop((place, side), None)
        if not kind and self._strays < _MOST_STRIKES and self.chance(self._plan.stray_strikes):
            self._strays += 1
            kind = self._rng.choice(STRIKES)
        if not kind:
            return False
        world.note(process.name, kind, side, name_of(place))
        if kind == "upstream outage":
            self._outages["upstream"] = (now, now + 30)
            return False
        world.outcome.struck[place, side, kind] += 1
        if kind == "crash":
            world.crash(process)
        else:
            low, high = (LEASE + 0.5, 2.5 * LEASE) if kind == "long pause" else (0.05, LEASE - 1)
            process.pauses.append((now, self._rng.uniform(low, high)))
            process.paused_until = sum(process.pauses[-1])
        return True


def name_of(place):
    return place if isinstance(place, str) else " -> ".join(place)
