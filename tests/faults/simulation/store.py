"""Each replica's way to the one real store: delays, errors, strikes and wake-ups."""

import asyncio
import contextlib
import contextvars
import json
import math

from checkvalve.core.errors import StoreError
from checkvalve.core.lifecycle import OPEN, State
from checkvalve.engine.state import keys
from checkvalve.store.base import ASIDE, Append, Conflict, Delete, Index, Put, Store, version_of
from tests.faults.simulation.backends import RETENTION
from tests.faults.simulation.clock import EPOCH
from tests.faults.simulation.faults import CLAIM, name_of
from tests.faults.simulation.history import ATTEMPT, CALL, Clearance, Intent


class SharedStore:
    """Applies operations to the real store, and notes what they did."""

    def __init__(self, world, backend):
        self._world = world
        self.backend = backend
        self.real = backend.store
        self.states = {}  # by call
        self.keys = {}  # all that were ever put
        self.indexes = {}  # all that were ever used
        self.waiters = {}
        self._lingering = {}  # the locks with a time to live: (process, since, ttl)
        self._lowest = {}  # by index: the real store's lowest score, while that cannot change

    def moves(self, ops):
        """The calls that a commit would move: (call, from, to). A new one is from None."""
        for op in ops:
            if type(op) is Put and op.key.startswith("call:"):
                call, state = op.key[5:], State(json.loads(op.value)["state"])
                if self.states.get(call) is not state:
                    yield call, self.states.get(call), state

    def commit(self, process, ops):
        world, moves = self._world, list(self.moves(ops))
        version = self.backend.run(self.real.commit(ops))
        for op in ops:
            if type(op) in (Put, Delete) and op.key.startswith(keys.lock("")):
                self._lingering.pop(op.key, None)
                if type(op) is Put and op.ttl:
                    self._lingering[op.key] = process, world.loop.time(), op.ttl
            if type(op) is Index:
                self.indexes[op.name] = None
                self._lowest.pop(op.name, None)
            elif type(op) is Put:
                self.keys[op.key] = None
                for woken in self.waiters.pop(op.key, ()) if op.wake else ():
                    if not woken.done() and not world.faults.chance(0.03):
                        woken.set_result(None)
        for event in _events(ops):
            self._note(event)
        for call, origin, target in moves:
            self.states[call] = target
            place = _place(origin, target)
            world.note(process.name, call, name_of(place))
            world.outcome.reached[place] += 1
            world.audit.after_move(call, place)
            world.faults.strike(process, place, "after")
        return version

    def awaits_lock(self):
        """A dead process's lingering lock must expire. A live one must give it up itself."""
        now = self._world.loop.time()
        return any(
            now <= since + ttl if process.dead else process.is_busy
            for process, since, ttl in self._lingering.values()
        )

    def age_locks_of_the_dead(self):
        for key, (process, since, _) in self._lingering.items():
            if process.dead:
                self.backend.run(self.real.age(key, self._world.loop.time() - since))

    def _note(self, event):
        history, call, at = self._world.history, event["call"], event["at"] - EPOCH
        if event["kind"] == State.SENDING:
            history.cleared.append((at, event))
            if event["attempt"] == 1:
                history.clearances.pop(call, None)
                history.clearances[call] = Clearance(call, Intent(**event["facts"]["args"]), at)
        elif event["kind"] == State.APPLIED:
            history.applied[call] = self._world.loop.time()
        elif event["kind"] == State.APPROVED and event.get("reviewer"):
            history.lifted.setdefault(call, []).extend(map(" ".join, event["findings"].items()))

    def lowest(self, index):
        if index not in self._lowest:
            first = self.backend.query(self.real.members(index, limit=1))
            self._lowest[index] = first[0][1] if first else math.inf
        return self._lowest[index]

    def known_lowest(self, index):
        return self._lowest.get(index, -math.inf)


def _place(origin, target):
    # An undo that had no effect is claimed anew, under the same id.
    if origin not in OPEN and target is State.CLAIMED:
        return CLAIM
    return (origin or State.CLAIMED, target)


def _events(ops):
    events = (
        json.loads(op.value) for op in ops if type(op) is Append and not op.tag.startswith(ASIDE)
    )
    return [event for event in events if event.get("call")]


class ReplicaStore(Store):
    name = "the simulation's store"

    def __init__(self, world, process):
        super().__init__(RETENTION)
        self._world = world
        self._shared = world.store
        self._process = process

    async def open(self):
        return []

    async def close(self):
        pass

    def now(self):
        return EPOCH + self._world.loop.time()

    async def read(self, keys):
        return await self._query(lambda: self._shared.real.read(keys))

    async def members(self, index, *, up_to=None, **page):
        shared = self._shared
        # Idle sweeps would be most of the work, and the real store has answered them already.
        if up_to is not None and up_to < shared.known_lowest(index):
            return []

        def members():
            if up_to is not None and up_to < shared.lowest(index):
                return []
            return shared.backend.query(shared.real.members(index, up_to=up_to, **page))

        return await self._ask(members)

    async def log(self, **page):
        return await self._query(lambda: self._shared.real.log(**page))

    async def tidy(self):
        pass  # nothing is old enough to be freed

    async def commit(self, ops):
        moves = list(self._shared.moves(ops))
        for call, origin, target in moves:
            if target is State.HELD and call not in self._world.history.approved:
                self._world.history.held_by[call] = ATTEMPT.get()
            if self._world.faults.strike(self._process, _place(origin, target), "before"):
                await asyncio.sleep(0)
        try:
            version = await self._ask(lambda: self._shared.commit(self._process, ops), commit=True)
        except StoreError:
            self._world.history.held_unawares.update(c for c, _, to in moves if to is State.HELD)
            raise
        for event in _events(ops):
            if event["kind"] == State.SENDING:
                CALL.set(event["call"])
        return version

    async def _watch(self, key, version, timeout):
        return version_of((await self.read([key]))[0]) != version

    async def wait(self, key, version, timeout):
        # The base class wakes its waiters in the order of a set, which no seed fixes.
        woken = self._world.loop.create_future()
        self._shared.waiters.setdefault(key, []).append(woken)
        if not await self._watch(key, version, timeout):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await woken

    async def _query(self, operation):
        return await self._ask(lambda: self._shared.backend.query(operation()))

    async def _ask(self, work, *, commit=False):
        """The work is done outside the process, so it goes on if that stops meanwhile."""
        world, loop = self._world, self._world.loop
        fault = world.faults.store_fault(self._process, commit=commit)
        answer = loop.create_future()
        delay = world.rng.uniform(0.0002, 0.003) * (100 if world.faults.chance(0.02) else 1)

        def serve():
            try:
                result = work()
            except Conflict as conflict:
                result = conflict
            if not answer.done():
                answer.set_result(result)

        if fault == "lands later":  # as when a script is still on its way at the timeout
            loop.call_later(world.rng.uniform(0.01, 3), serve, context=contextvars.Context())
        elif fault in (None, "answer lost"):
            loop.call_later(delay, serve, context=contextvars.Context())
        if fault:
            world.note(self._process.name, "store error:", fault)
            if attempt := ATTEMPT.get():
                attempt.met_store_error = True
            await asyncio.sleep(2 * delay)
            raise StoreError(fault)
        if isinstance(result := await answer, Conflict):
            raise result
        return result
