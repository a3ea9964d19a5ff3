"""The bounds that rules and limits put on one action."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from checkvalve.authoring.audit.values import Values
from checkvalve.core.values import ABSENT, exact_duration
from checkvalve.policy.expressions import Expression
from checkvalve.policy.limits import Limit, number
from checkvalve.policy.model import Action

_STOPS = {"hold": "held", "block": "blocked", "freeze": "frozen"}


@dataclass(frozen=True)
class Bound:
    source: str  # such as `limit stripe.daily_refunds`
    most: float
    of: str  # `calls`, or the expression that is summed
    per: tuple[str, ...] = ()
    window: float | None = None
    then: str = "blocked"  # what becomes of the call that would exceed it
    ends_calls: bool = True  # false for a sum to which a call may add nothing

    def __str__(self) -> str:
        spans = [*self.per, *([exact_duration(self.window)] if self.window else [])]
        scope = "".join(f" per {span}" for span in spans) or " in all"
        if self.of == "calls":
            return f"{number(self.most)} call{'' if self.most == 1 else 's'}{scope}"
        return f"{number(self.most)}{scope} ({self.of})"

    def is_within(self, other: "Bound") -> bool:
        """It makes the other say nothing new."""
        return (
            self.of == other.of
            and self.most <= other.most
            and set(self.per) <= set(other.per)
            and (self.window or math.inf) >= (other.window or math.inf)
        )


@dataclass
class Proof:
    always: str | None = None  # `held` or `blocked`, if no call is sent unattended
    bounds: list[Bound] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    waived: int = 0  # calls that may pass a bound that holds
    # These prove nothing, as only `checkvalve run` keeps an agent from naming a new run.
    per_run: list[Bound] = field(default_factory=list)

    @property
    def is_bounded(self) -> bool:
        return bool(self.always or self.bounds)

    def tightest(self) -> list[Bound]:
        kept: list[Bound] = []
        for bound in self.bounds:
            if not any(other.is_within(bound) for other in kept):
                kept = [*(other for other in kept if not bound.is_within(other)), bound]
        return kept


def can_fake_failure(action: Action) -> bool:
    """A call that counts as failed gives back its share of a limit, and its workflow step."""
    failed = action.outcome.failed
    if failed is None or "response" in failed.reads:
        return False
    return Values(action).constant(failed) is not False


def add_limit(proof: Proof, action: Action, limit: Limit) -> None:
    values, name = Values(action), f"limit {limit.name}"
    step: Any = values.constant(limit.sum) if limit.sum else 1
    least = step if type(step) in (int, float) else 0
    if limit.sum and step is ABSENT:
        least = values.least(limit.sum)
    if least > limit.max + 1e-9:  # not even one call fits, whatever its counter
        proof.always = proof.always or ("held" if limit.then == "hold" else "blocked")
        return
    if gap := _why_no_bound(values, limit, limit.per, step, least):
        proof.gaps.append(f"The {name} {gap}")
    keys = [key for key in limit.per if values.inputs(key) != {("run", "root")}]
    if not (_why_no_bound(values, limit, keys, step, least) or can_fake_failure(action)):
        most, of = limit.max, str(limit.sum) if limit.sum else ""
        if step is not ABSENT:
            most, of = math.floor((limit.max + 1e-9) / least), "calls"
        per = (*(["run"] if gap else ()), *(values.per(keys) or ()))
        found = proof.per_run if gap else proof.bounds
        found.append(Bound(name, most, of, per, limit.window, _STOPS[limit.then], least > 0))


def _why_no_bound(
    values: Values, limit: Limit, keys: Sequence[Expression], step: Any, least: float
) -> str:
    if free := [str(key) for key in keys if values.per([key]) is None]:
        return (
            f"is {number(limit.max)} for each {free[0]}, and the agent can keep choosing a new one."
        )
    if limit.is_charged_after:
        return "is charged afterwards, so one call, or many at once, can pass it by any amount."
    if limit.sum is None or least > 0:
        return ""
    if step is not ABSENT:
        return "adds nothing for any call."
    if values.has_free_branch(limit.sum):
        return f"counts some calls as 0 by `{limit.sum!s}`, and those are free."
    if limit.writes_only and not values.measures(limit.sum):
        return (
            f"sums `{limit.sum!s}` over every write, but nothing shows that this action "
            "takes that value, so a call can give 0. If it does, name it under `actions`."
        )
    return ""
