"""What waivers take from a proof. A waiver lifts holds, and so every bound that ends in one."""

import time
from collections.abc import Sequence
from dataclasses import replace

from checkvalve.authoring.audit.bounds import Bound, Proof
from checkvalve.engine.admin.views import WaiverView
from checkvalve.policy.model import Action


def in_force(waivers: Sequence[WaiverView]) -> list[WaiverView]:
    """Pending ones count if there are several for an action: together they may be enough."""
    actions = [waiver.action for waiver in waivers]
    return [w for w in waivers if w.state == "active" or actions.count(w.action) > 1]


def despite(proof: Proof, name: str, action: Action, waivers: list[WaiverView]) -> Proof:
    """It takes each waiver at its widest, as no condition is proved to be narrow."""
    own = [waiver for waiver in waivers if waiver.action == name]
    steps = {f"{t.api}.{t.action}" for workflow in action.workflows for t in workflow.transitions}
    bounds = proof.bounds
    if any(waiver.action in steps for waiver in waivers):  # that step may now need no person
        bounds = [bound for bound in bounds if "approval" not in bound.per]
    if not own or proof.always == "blocked":
        return replace(proof, bounds=bounds)
    left = [waiver.uses - waiver.used for waiver in own if waiver.uses]
    if len(left) < len(own):
        bounds = [bound for bound in bounds if bound.then != "held"]
        return Proof(
            None, bounds, [*proof.gaps, "A waiver lifts its holds for any number of calls."]
        )
    if proof.always:
        return Proof(None, [Bound("waivers", sum(left), "calls", then="held")])
    return replace(proof, bounds=bounds, waived=sum(left))


def in_words(waiver: WaiverView) -> str:
    scope = [
        f"{waiver.uses - waiver.used} more calls" if waiver.uses else "any number of calls",
        waiver.agent and f"by {waiver.agent}",
        waiver.run and f"in {waiver.run}",
        waiver.when and f"when `{waiver.when}`",
        time.strftime("until %Y-%m-%d %H:%M UTC", time.gmtime(waiver.expires_at)),
    ]
    calls = " ".join(filter(None, scope))
    return f"The waiver {waiver.id} by {waiver.author} is for {calls}: {waiver.note}"
