"""Limits: what a call adds to each counter, and whether that is too much."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from checkvalve.core.call import Scope
from checkvalve.core.ids import digest
from checkvalve.core.values import exact_duration
from checkvalve.core.verdicts import Share
from checkvalve.policy.expressions import EvaluationError, Expression, key_text

_ROUNDING = 1e-9  # sums of prices are not exact


@dataclass(frozen=True)
class Limit:
    name: str  # with its API's, as in `stripe.daily_refunds`
    max: float
    sum: Expression | None
    per: tuple[Expression, ...]
    window: float | None
    then: Literal["block", "hold", "freeze"]
    writes_only: bool  # it names no actions
    once: Expression | None = None
    estimate: Expression | None = None  # for a reply that is too large to be read

    @cached_property
    def expressions(self) -> list[Expression]:
        return [*self.per, *filter(None, (self.sum, self.once, self.estimate))]

    @cached_property
    def is_charged_after(self) -> bool:
        return self.sum is not None and "response" in self.sum.reads

    def amount(self, scope: Scope) -> float:
        amount: Any = self.sum.value(scope) if self.sum else 1
        if self.sum and (type(amount) not in (int, float) or not 0 <= amount < 2**53):
            raise self.sum.failure("a sum must be a number, and not negative")
        return float(amount)

    def share(self, scope: Scope, reading: int) -> Share:
        try:
            key = [key_text(expression, scope) for expression in self.per]
            amount = None if self.is_charged_after else self.amount(scope)
        except EvaluationError as error:
            raise EvaluationError(
                f"The limit {self.name} cannot count this call. {error}", error.detail
            ) from None
        counter = digest(self.name, key, self.window is None)
        return Share(counter, self.name, ", ".join(key), amount, reading)

    def is_exceeded(self, share: Share, used: float) -> bool:
        """What is charged afterwards stops calls once it is used up."""
        if share.amount is None:
            return used >= self.max - _ROUNDING
        return used + share.amount > self.max + _ROUNDING

    def why_exceeded(self, share: Share, used: float) -> str:
        window = f" in {exact_duration(self.window)}" if self.window else ""
        whose = f" for {share.per[:100]}" if share.per else ""
        asked = "" if share.amount is None else f", and this call adds {number(share.amount)}"
        limit = f"The limit {self.name} is {number(self.max)}{window}{whose}"
        return f"{limit}; {number(used)} is used{asked}."


def number(value: float) -> str:
    return f"{value:.9f}".rstrip("0").rstrip(".")
