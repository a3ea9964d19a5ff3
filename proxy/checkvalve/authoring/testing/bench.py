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
from checkvalve.core.spine import Share
from checkvalve.engine.admin.runs import RunAdmin
from checkvalve.engine.context import Context
from checkvalve.engine.guards.limits import Limits
from checkvalve.engine.observing import Handled
from checkvalve.engine.pipeline import Engine
from checkvalve.engine.ports import Nobody, Upstream
from checkvalve.engine.recovery import SWEEP_EVERY, Recovery
from checkvalve.engine.turn import Turn
from checkvalve.eventlog.events import Event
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
    events: list[Event] = field(default_factory=list)
    action: str | None = None
    reply: Reply | None = None
    said: str = ""  # the reason, where no event has it

    def latest(self, name: str) -> Any:
        return next((event[name] for event in reversed(self.events) if event.get(name)), None)

    @property
    def reason(self) -> str:
        shadow = self.latest("shadow") or {}
        return str(self.said or shadow.get("reason") or self.latest("reason") or "")

    @property
    def fired(self) -> list[dict[str, Any]]:
        return list(self.latest("fired") or [])


class _PartlyUsed(Limits):
    """Charges a limit's earlier use to each of its counters, when a call first names that one."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.earlier: list[tuple[str, float, float]] = []  # limit, amount, time
        self._charged: set[tuple[int, str]] = set()

    async def load(self, turn: Turn, shares: list[Share]) -> None:
        for share in shares:
            for number, (limit, amount, at) in enumerate(self.earlier):
                if limit == share.limit and (number, share.counter) not in self._charged:
                    self._charged.add((number, share.counter))
                    charge = self.charge(share, f"earlier-{number}", amount)._replace(at=at)
                    await self._context.store.commit([charge])
        await super().load(turn, shares)


@cache
def _vault() -> Vault:
    return Vault("what it seals never leaves this process")


class Bench:
    def __init__(self, policy: Policy, store: MemoryStore, upstream: Upstream) -> None:
        self.store = store
        self.engine = Engine(policy, store, _vault(), upstream, Bounds())
        self.engine.limits = self._limits = _PartlyUsed(self.engine.context)
        self.events: list[Event] = []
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
            await self.engine.context.background.stop(0)
            await self.store.close()

    def use(self, limit: str, amount: float) -> None:
        self._limits.earlier.append((limit, amount, self.store.now()))

    async def label(self, run: str, labels: dict[str, str]) -> None:
        await RunAdmin(self.engine.context, self.engine.run_states).label(run, labels)

    async def remember(self, run: str, values: dict[str, Any]) -> None:
        await self.store.commit(self.engine.run_states.remember(run, values))

    async def call(self, request: Request, caller: Caller, agent: Agent) -> Got:
        start = len(self.events)
        await self.finish(self.engine.handle(request, caller, agent))
        record, headers = self._handled.pop().record, agent.reply.headers
        own = record.id if record else ""
        got = Got(headers.get(CALL_HEADER, own), headers.get(VERDICT_HEADER, ""), reply=agent.reply)
        got.events = [e for e in self.events[start:] if e.get("call") in (own, got.id)]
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
        if self.engine.context.ledger.has_calls:
            return SWEEP_EVERY
        return max(SWEEP_EVERY, (self.store.now() - started) / 8)

    async def _do_chores(self, *, sweep: bool = True) -> None:
        if sweep:
            await self.engine.context.ledger.renew_leases()
            await self._recovery.sweep()
        for _, chore in self.engine.chores:
            await chore()

    async def _rest(self) -> None:
        await asyncio.sleep(_MOMENT)
        while page := await self.store.log(beyond=self._position):
            self.events += [json.loads(entry.value) for entry in page]
            self._position = page[-1].position
