"""What a policy asks of a reply. Pure, like the decision before it."""

from dataclasses import dataclass
from typing import Any, Literal

from checkvalve.core.call import Scope
from checkvalve.policy.expressions import FAILURES, Expression
from checkvalve.policy.templates import Template


@dataclass(frozen=True)
class Expectation:
    """An entry of `verify`, or a resource's invariant."""

    expect: Expression
    reason: Template
    then: Literal["withhold", "freeze", "rollback"]

    @property
    def expressions(self) -> list[Expression]:
        return [self.expect, *self.reason.expressions]


@dataclass(frozen=True)
class Summary:
    name: str
    value: Expression
    preserves: tuple[Expression, ...]

    def shorten(self, scope: Scope) -> tuple[Any, str]:
        """The summary, and what it would lose; if anything, it is not to be used."""
        try:
            value = self.value.value(scope)
            lost = [c.source for c in self.preserves if not c.holds({**scope, "summary": value})]
        except FAILURES as error:
            return None, str(error)
        return value, "; ".join(lost)
