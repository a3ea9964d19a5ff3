"""A rule: a condition, and the reason that is given when it speaks against a call."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from checkvalve.core.verdicts import Fired, Verdict
from checkvalve.policy.expressions import Expression
from checkvalve.policy.templates import Template


@dataclass(frozen=True)
class Rule:
    kind: Literal["block", "require", "hold"]
    condition: Expression
    reason: Template
    reviewers: tuple[str, ...] = ()
    approvals: int = 1
    shadow: bool = False
    name: str = ""  # such as `stripe.refund#2`
    place: str = ""  # file and line
    is_top_level: bool = False

    def __str__(self) -> str:
        return f"{self.kind}: {self.condition}"

    def fired(self, verdict: Verdict, reason: str) -> Fired:
        return Fired(self.name, verdict, reason, str(self), self.shadow)

    @cached_property
    def expressions(self) -> list[Expression]:
        return [self.condition, *self.reason.expressions]
