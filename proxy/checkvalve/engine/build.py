"""The engine as a server sees it."""

import functools
from collections.abc import Awaitable, Callable

from checkvalve.core.call import Caller
from checkvalve.core.http import Bounds, Request
from checkvalve.engine import pipeline
from checkvalve.engine.context import Context
from checkvalve.engine.conversations import stored
from checkvalve.engine.observing import Handled, Observed, Observer
from checkvalve.engine.ports import Client, Upstream
from checkvalve.engine.proposals import handing
from checkvalve.engine.request import crowding
from checkvalve.engine.rollback import runner
from checkvalve.policy.model import Policy
from checkvalve.store.base import Store
from checkvalve.store.vault import Vault


class Engine:
    def __init__(
        self, policy: Policy, store: Store, vault: Vault, upstream: Upstream, bounds: Bounds
    ) -> None:
        self.context = Context(policy, store, vault, upstream, bounds)
        self.rollback = runner.Rollback(self.context)
        self.observers: list[Observer] = [functools.partial(crowding.watch_models, self.context)]
        # `Recovery` does each every so many seconds.
        self.chores: list[tuple[float, Callable[[], Awaitable[None]]]] = [
            (runner.SWEEP_EVERY, self.rollback.sweep),
            (stored.SWEEP_EVERY, functools.partial(stored.sweep, self.context)),
            (handing.SWEEP_EVERY, functools.partial(handing.sweep, self.context)),
        ]

    async def handle(
        self, request: Request, caller: Caller, client: Client, *, websocket: bool = False
    ) -> None:
        ctx = self.context
        started, observed = ctx.store.now(), Observed(client)
        try:
            with ctx.one_policy():
                await pipeline.handle(ctx, request, caller, observed, websocket, self.handle)
        finally:
            answer = observed.record, observed.verdict, observed.status
            handled = Handled(request.headers, *answer, started, ctx.store.now())
            for observer in self.observers:
                observer(handled)
