"""How a rollback is asked for, by a person or in the commit of a call that broke the policy."""

from typing import Any

from checkvalve.core.values import compact
from checkvalve.engine.context import Context
from checkvalve.engine.guards.freezes import RunStates
from checkvalve.engine.state import keys
from checkvalve.eventlog import events
from checkvalve.store.base import Index, Op, Put


def start_job(
    context: Context, states: RunStates, run: str, by: str, why: str, to: str = ""
) -> list[Op]:
    """The job's own Put is the first."""
    job = {"run": run, "by": by, "why": why, "to": to}
    return [
        Put(keys.rollback(run), compact(job).encode()),
        Index(keys.ROLLBACKS, run, 0),
        *states.freeze(run, by, f"It was rolled back. {why}".strip()),
        job_event(context, "rollback", job),
    ]


def job_event(context: Context, kind: str, details: dict[str, Any]) -> Op:
    tag, now = events.around(details["run"]), context.store.now()
    return events.other(kind, tag, now, {**details, "policy": context.policy.hash})
