"""The real engine, between a scripted agent and a scripted upstream."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Coroutine
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, TypeVar

from checkvalve.authoring.testing.clock import MemoryStore
from checkvalve.core.call import Caller
from checkvalve.core.http import CALL_HEADER, VERDICT_HEADER, Bounds, Headers, Reply, Request
from checkvalve.engine.admin import runs
from checkvalve.engine.build import Engine
from checkvalve.engine.guards import limits, memory
from checkvalve.engine.observing import Handled
from checkvalve.engine.ports import Nobody, Upstream
from checkvalve.engine.recovery import SWEEP_EVERY, Recovery
from checkvalve.eventlog.events import CallEvent, LoggedRule, Unenforced, from_json
from checkvalve.policy.model import Policy
from checkvalve.store.vault import Vault

T = TypeVar("T")

_MOMENT = 0.001


class Agent(Nobody):
    """Keeps the reply that it is given."""

    def __init__(self) -> None:
        self.connected = True
        self.reply = Reply(0, Headers())

    def hang_up(self) -> None:
        self.connected = False

    async def send(self, reply: Reply) -> bool:
        self.reply = replace(reply)
        return self.connected

    async def begin(self, head: Reply) -> None:
        self.reply = replace(head)

    async def write(self, piece: bytes) -> bool:
        self.reply.body += piece
        return self.connected

    async def end(self, piece: bytes) -> bool:
        return await self.write(piece)


@dataclass
class Got:
    """What came of one call, or of its approval."""

    id: str  # as the agent was told it: for a duplicate, the first call's
    verdict: str
    events: list[CallEvent] = field(default_factory=list)
    action: str | None = None
    reply: Reply | None = None
    said: str = ""  # the reason, where no event has it

    @property
    def shadow(self) -> Unenforced | None:
        return next((event.shadow for event in reversed(self.events) if event.shadow), None)

    @property
    def reason(self) -> str:
        latest = next((event.reason for event in reversed(self.events) if event.reason), "")
        return self.said or (self.shadow.reason if self.shadow else latest)

    @property
    def fired(self) -> list[LoggedRule]:
        return next((event.fired for event in reversed(self.events) if event.fired), [])


@cache
def _vault() -> Vault:
    return Vault("what it seals never leaves this process")


class Bench:
    """An engine in memory, with the means to call it and to let time pass."""

    def __init__(self, policy: Policy, store: MemoryStore, upstream: Upstream) -> None:
        self.store = store
        self.engine = Engine(policy, store, _vault(), upstream, Bounds())
        self.ctx = self.engine.context
        self.events: list[CallEvent] = []
        self._position: str | None = None
        self._recovery = Recovery(self.engine)
        self._handled: list[Handled] = []
        self.engine.observers.append(self._handled.append)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self.store.open()
        try:
            yield
        finally:
            await self.ctx.background.stop(0)
            await self.store.close()

    def use(self, limit: str, amount: float) -> None:
        self.ctx.local(limits.PriorUse).append((limit, amount, self.store.now(), set()))

    async def label(self, run: str, labels: dict[str, str]) -> None:
        await runs.label(self.ctx, run, labels)

    async def remember(self, run: str, values: dict[str, Any]) -> None:
        await self.store.commit(memory.puts(self.ctx, run, values))

    async def call(self, request: Request, caller: Caller, agent: Agent) -> Got:
        start = len(self.events)
        await self.finish(self.engine.handle(request, caller, agent))
        record, headers = self._handled.pop().record, agent.reply.headers
        own = record.id if record else ""
        got = Got(headers.get(CALL_HEADER, own), headers.get(VERDICT_HEADER, ""), reply=agent.reply)
        got.events = [e for e in self.events[start:] if e.call in (own, got.id)]
        if record:
            got.action = record.action
        else:  # no API took it, so nothing was logged
            got.said = json.loads(agent.reply.body)["message"]
        return got

    async def finish(self, work: Coroutine[Any, Any, T]) -> T:
        """Lets time pass until the work is done, and all that it set off has come to rest."""
        task, started = asyncio.ensure_future(work), self.store.now()
        while not (await asyncio.wait([task], timeout=self._stride(started)))[0]:
            await self._do_chores()
        await self._do_chores(sweep=False)  # a rollback that the work asked for
        await self._rest()
        return task.result()

    async def wait(self, seconds: float) -> None:
        await self.finish(asyncio.sleep(seconds))
        await self._do_chores()
        await self._rest()

    def _stride(self, started: float) -> float:
        """A server sweeps every second. Here the gaps grow, or a week would take minutes."""
        if self.ctx.ledger.has_calls:
            return SWEEP_EVERY
        return max(SWEEP_EVERY, (self.store.now() - started) / 8)

    async def _do_chores(self, *, sweep: bool = True) -> None:
        if sweep:
            await self.ctx.ledger.renew_leases()
            await self._recovery.sweep()
        for _, chore in self.engine.chores:
            await chore()

    async def _rest(self) -> None:
        await asyncio.sleep(_MOMENT)
        while page := await self.store.log(beyond=self._position):
            logged = (from_json(json.loads(entry.value)) for entry in page)
            self.events += [event for event in logged if isinstance(event, CallEvent)]
            self._position = page[-1].position
