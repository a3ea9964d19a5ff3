"""Notices a run that seems to hold many customers' work, and advises once on dividing it."""

import contextlib
import logging
import re
from collections import deque
from dataclasses import dataclass, field

from checkvalve.core.call import Call
from checkvalve.engine.context import Context
from checkvalve.engine.observing import Handled
from checkvalve.engine.request.child_runs import TRACE
from checkvalve.engine.state import keys
from checkvalve.store.base import Conflict, Expect, Put

log = logging.getLogger(__name__)

_CUSTOMER = re.compile(r"(?i)(x-)?(customer|tenant|user|session|conversation|thread)([-_]?id)?")
_IN_PATH = re.compile(r"/(?:customers|tenants|users)/([^/]+)")
_MANY = 5  # customers in one run, or questions to a model at once
_RETURNING = 3  # customers that the run has come back to after another
_MOST_WATCHED = 1000


@dataclass
class _Customers:
    """Of one run. A batch takes its customers one by one, and a service comes back to them."""

    seen: set[str] = field(default_factory=set)
    returned: set[str] = field(default_factory=set)
    last: str = ""
    answered: deque[float] = field(default_factory=lambda: deque(maxlen=_MANY))  # by a model


class _Crowds(dict[str, _Customers]):
    is_logged = False

    def __init__(self) -> None:
        self.reported: set[str] = set()

    def of(self, run: str) -> _Customers:
        if run not in self and len(self) >= _MOST_WATCHED:
            self.reported.discard(oldest := next(iter(self)))
            del self[oldest]
        return self.get(run) or self.setdefault(run, _Customers())


def watch_customers(ctx: Context, call: Call) -> None:
    """For a call that nothing has given a run of its own."""
    headers = call.request.headers
    named = [(n, v) for n, v in (*call.args.items(), *headers.items()) if _CUSTOMER.fullmatch(n)]
    found = _IN_PATH.search(call.path) or TRACE.match(headers.get("traceparent", ""))
    field_name, value = named[0] if named else ("", found and found[1])
    if type(value) not in (str, int) or call.run in (crowds := ctx.local(_Crowds)).reported:
        return
    run, who = crowds.of(call.run), str(value)[:64]
    if who in run.seen and who != run.last:
        run.returned.add(who)
    if len(run.seen) < _MOST_WATCHED:
        run.seen.add(who)
    run.last = who
    if len(run.seen) >= _MANY and len(run.returned) >= _RETURNING:
        is_header = field_name in headers and field_name not in call.args
        _report(ctx, call.run, f"header:{field_name}" if is_header else "request")


def watch_models(ctx: Context, handled: Handled) -> None:
    """Many questions to a model at once are many conversations."""
    record = handled.record
    api = ctx.policy.apis.get(record.api) if record else None
    if (
        record
        and api
        and api.transcript
        and not ctx.dividing.conversations
        and "." not in record.run
    ):
        answered = ctx.local(_Crowds).of(record.run).answered
        answered.append(handled.ended)
        if len(answered) == _MANY and handled.started < answered[0]:
            _report(ctx, record.run, "request")


def _report(ctx: Context, run: str, source: str) -> None:
    if run in (crowds := ctx.local(_Crowds)).reported or ctx.dividing.sources:
        return
    crowds.reported.add(run)
    advice = (
        f"the run {run} seems to hold many customers' work, so they share its beliefs, loop stops "
        f"and rollback; give each a run of its own with --run-from {source}"
        + ("" if ctx.dividing.conversations else " or --conversations")
    )

    async def say_once() -> None:
        key = keys.advice(run)
        with contextlib.suppress(Conflict):
            await ctx.store.commit([Expect(key, None), Put(key, advice.encode(), ctx.keep)])
            if not crowds.is_logged:
                crowds.is_logged = True
                log.warning("%s", advice)

    ctx.background.spawn(say_once())
