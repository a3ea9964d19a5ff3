"""Every guard, in the order in which they run."""

from checkvalve.core.call import Call
from checkvalve.engine.accounts import sign_in
from checkvalve.engine.guards import (
    beliefs,
    chaos,
    duplicates,
    freezes,
    limits,
    loops,
    memory,
    models,
    preconditions,
    read_back,
    reground,
    reply_checks,
    summaries,
    tools,
    undo,
    upstream_errors,
    workflows,
)
from checkvalve.engine.stages import Guard
from checkvalve.policy.model import Policy

GUARDS = (
    freezes.GUARD,
    loops.GUARD,
    duplicates.GUARD,
    chaos.GUARD,
    tools.GUARD,
    preconditions.GUARD,
    read_back.GUARD,
    models.GUARD,  # this and the next count a reply even if it is then withheld
    limits.GUARD,
    reply_checks.GUARD,
    memory.GUARD,
    workflows.GUARD,
    summaries.GUARD,
    undo.GUARD,  # before beliefs, which use the resources that it has read again
    beliefs.GUARD,
    beliefs.NEARBY_GUARD,
    sign_in.GUARD,  # after beliefs, which show that a read was accepted
    reground.GUARD,
    upstream_errors.GUARD,
)


def guards_for(policy: Policy, call: Call) -> tuple[Guard, ...]:
    """Those that any reading of the call uses."""
    readings = [call, *call.other_readings]
    key = (Guard, call.api, call.effect, frozenset(reading.action for reading in readings))
    if (guards := policy.derived.get(key)) is None:
        api, actions = policy.apis[call.api], list(map(policy.action, readings))
        guards = tuple(
            g for g in GUARDS if any(g.applies(policy, api, a, call.effect) for a in actions)
        )
        if not call.other_readings:  # an agent could make up ever new combinations
            policy.derived[key] = guards
    return guards
