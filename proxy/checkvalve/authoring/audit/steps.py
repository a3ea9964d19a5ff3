"""The bound that a workflow puts on one of its actions."""

from checkvalve.authoring.audit.bounds import Bound, Proof, can_fake_failure
from checkvalve.authoring.audit.values import Values
from checkvalve.policy.model import Action, Api, Policy
from checkvalve.policy.workflows import Transition, Workflow

Arrow = tuple[str, str]


def add_workflow(
    proof: Proof, policy: Policy, api: Api, action: Action, workflow: Workflow
) -> None:
    name = f"workflow {workflow.name}"
    own = [t for t in workflow.transitions if (t.api, t.action) == (api.name, action.name)]
    if not (alone := [t for t in own if not _always(policy, t)]):
        held = any(_always(policy, t) == "held" for t in own)
        proof.always = proof.always or ("held" if held else "blocked")
        return
    if any(_action(policy, t).shadow for t in workflow.transitions):
        proof.gaps.append(f"The {name} has a step in shadow mode, which nothing stops.")
        return
    if _may_keep_its_step(policy, action):
        proof.gaps.append(
            f"In the {name}, a call that ran but is unverified, or is taken for failed, moves "
            "nothing, so its step can be made again."
        )
        return
    arrows = [
        (s, t.target) for t in workflow.transitions if not _always(policy, t) for s in t.sources
    ]
    arrows += [(state, d.target) for state, d in workflow.deadlines.items() if d.target]
    if (most := _most_steps(workflow, alone, arrows)) is None:
        proof.gaps.append(f"The {name} lets this step repeat, and has no max_visits.")
        return
    unattended = _reached(workflow.initial, arrows)
    if not any(source in unattended for t in alone for source in t.sources):
        proof.bounds.append(Bound(name, most, "calls", ("approval",)))
    elif (per := Values(action).per([key for t in alone for key in t.key])) is None:
        key = ", ".join(dict.fromkeys(str(key) for t in alone for key in t.key))
        proof.gaps.append(
            f"The {name} allows {most} for each {key}, and the agent can keep choosing a new one."
        )
    else:
        machines = len({tuple(map(str, t.key)) for t in alone})
        # A step that a person approves may open the way again.
        again = (
            ["approval"] if any(_always(policy, t) == "held" for t in workflow.transitions) else []
        )
        proof.bounds.append(Bound(name, most * machines, "calls", (*per, *again)))


def _action(policy: Policy, transition: Transition) -> Action:
    return policy.apis[transition.api].actions[transition.action]


def _always(policy: Policy, transition: Transition) -> str | None:
    action = _action(policy, transition)
    return Values(action).always([*action.rules, *transition.rules])


def _may_keep_its_step(policy: Policy, action: Action) -> bool:
    resources = (resource for api in policy.apis.values() for resource in api.resources.values())
    has_invariants = bool(action.state) and any(resource.invariants for resource in resources)
    return action.needs_own_reply or has_invariants or can_fake_failure(action)


def _most_steps(workflow: Workflow, steps: list[Transition], arrows: list[Arrow]) -> int | None:
    """How often one machine can make these steps with no person in between."""
    looping = {t.target for t in steps if _reached(t.target, arrows) & set(t.sources)}
    once = sum(t.target not in looping for t in steps)
    if not looping:
        return once
    return None if workflow.max_visits is None else once + workflow.max_visits * len(looping)


def _reached(start: str, arrows: list[Arrow]) -> set[str]:
    reached = {start}
    while more := {target for source, target in arrows if source in reached} - reached:
        reached |= more
    return reached
