"""The count of an agent's holds, while some are on their way to the store."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from checkvalve.core.http import Bounds
from checkvalve.core.lifecycle import OPEN
from checkvalve.core.verdicts import Refusal
from checkvalve.engine.state.hold_quota import HoldQuota


class Holds:
    """Stands in for the store and the ledger, so that a test can order their answers."""

    def __init__(self, **bounds):
        self.quota, self.bounds = HoldQuota(), Bounds(**bounds)
        self.index, self.time = {}, 100.0
        self.has_read, self.may_answer = asyncio.Event(), asyncio.Event()
        self.may_answer.set()

    def now(self):
        return self.time

    async def members(self, index, limit):
        found = list(self.index.items())
        self.has_read.set()
        await self.may_answer.wait()
        return found

    async def get_many(self, names):
        return [SimpleNamespace(state=next(iter(OPEN))) for _ in names]

    def place(self, name):
        record = SimpleNamespace(id=name, agent="a", expires_at=0)
        claim = SimpleNamespace(record=record, expects=[], ledger=self)
        request = SimpleNamespace(target="/", headers={}, body=b"123456789")
        return self.quota.place(self, self.bounds, claim, request)

    async def hold(self, name):
        async with self.place(name):
            self.index[name] = 10


@pytest.mark.parametrize("bound", [{"holds": 2}, {"held_size": 20}])
async def test_a_hold_that_is_stored_but_not_yet_confirmed_counts_once(bound):
    holds = Holds(**bound)
    async with holds.place("first"):
        holds.index["first"] = 10
        holds.time += 2
        await holds.hold("second")
    with pytest.raises(Refusal):
        await holds.hold("third")
    del holds.index["first"]
    await holds.hold("third")


@pytest.mark.parametrize("bound", [{"holds": 1}, {"held_size": 10}])
async def test_a_hold_that_is_stored_during_a_recount_still_counts(bound):
    holds = Holds(**bound)
    async with contextlib.AsyncExitStack() as first:
        await first.enter_async_context(holds.place("first"))
        holds.has_read.clear()
        holds.may_answer.clear()
        second = asyncio.create_task(holds.hold("second"))
        await holds.has_read.wait()
        holds.index["first"] = 10
    holds.may_answer.set()
    with pytest.raises(Refusal):
        await second
