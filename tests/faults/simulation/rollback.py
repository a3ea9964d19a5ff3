"""A second kind of schedule: a run is rolled back while it works, under the same faults."""

import asyncio
import contextlib
import contextvars
import functools
import itertools
import json
from collections import Counter

from checkvalve.core import codec
from checkvalve.core.call import Caller
from checkvalve.core.errors import NotFound, StoreError, WrongState
from checkvalve.core.http import Headers, Request
from checkvalve.core.lifecycle import OPEN, State
from checkvalve.engine.ports import Broken, Nobody, NotSent
from checkvalve.engine.state import keys
from checkvalve.policy.loader import load
from checkvalve.policy.sources import Source
from tests.faults.simulation.audit import STUCK, Audit
from tests.faults.simulation.faults import (
    BY_ROLLBACK,
    CLAIM,
    FATES,
    SEND,
    SIDES,
    STRIKES,
    Faults,
    Plan,
)
from tests.faults.simulation.history import CALL
from tests.faults.simulation.policy import ORIGIN, TIMEOUT
from tests.faults.simulation.promises import TWICE, UNTRUE
from tests.faults.simulation.store import SharedStore
from tests.faults.simulation.upstream import Network, Response
from tests.faults.simulation.world import World

OVERWRITTEN = "an undo overwrites nobody's change"
AFTER_FREEZE = "nothing is sent after the freeze"
LEFT_OUT = "every effect is undone or reported"

RUN = "job"
_PLACES = (
    *BY_ROLLBACK,
    CLAIM,
    SEND,
    (State.CLAIMED, State.SENDING),
    (State.SENDING, State.APPLIED),
)
AIMS = [(place, side, kind) for kind, side, place in itertools.product(STRIKES, SIDES, _PLACES)]

_TEXT = f"""
version: 1
api: bank
upstream: {ORIGIN}
timeout: {TIMEOUT:g}s
holds: {{wait: 0s, release: retry, expires: 60s}}
resources:
  cell: {{read: "GET /cells/{{id}}", watch: [value], precondition: etag}}
actions:
  set:
    match: PUT /cells/{{id}}
    state: {{cell: cell(path.id)}}
    undo:
      send: PUT /cells/${{path.id}}
      json: {{value: "${{state.cell.value}}", undo: "${{args.value}}"}}
  pay:
    match: POST /pay
    rules: [{{hold: args.large}}]
    undo:
      each: "[1, 2]"
      send: POST /unpay
      json: {{undo: "${{args.value}}", part: "${{item}}"}}
"""


@functools.cache
def _policy():
    return load([Source("bank.yaml", _TEXT.encode())])


class _Cells:
    """Every write has a value of its own, by which its undo names it."""

    def __init__(self, world):
        self._world = world
        self.cells = {f"/cells/{n}": {"id": n, "value": "first", "version": 0} for n in "ab"}
        self.landed = {}  # call: what it sent
        self.undone = Counter()  # by value and part
        self.pending = Counter()  # by call

    def set(self, path, value):
        old = self.cells[path]
        self.cells[path] = {**old, "value": value, "version": old["version"] + 1}
        return self.cells[path]

    def write(self, request, call):
        world, sent, cell = self._world, json.loads(request.body), self.cells.get(request.path)
        if cell and request.headers["If-Match"] != f'"{cell["version"]}"':
            return 412, {}
        world.note("upstream", "effect of", call, sent)
        if value := sent.get("undo"):
            self.undone[value, sent.get("part")] += 1
            if self.undone[value, sent.get("part")] > 1:
                world.fail(TWICE, f"{value} was undone twice")
            if not any(s.get("value") == value and "undo" not in s for s in self.landed.values()):
                world.fail(UNTRUE, f"{value} was undone, and had never landed")
            if cell and cell["value"] != value:
                world.fail(OVERWRITTEN, f"the undo of {value} wrote over {cell['value']}")
        self.landed[call] = sent
        return 200, self.set(request.path, sent["value"]) if cell else {"id": call}


class _Network(Network):
    async def open(self, request, connect_timeout):
        world, api, call = self._world, self._world.api, CALL.get()
        is_write = request.method != "GET"
        fate = world.faults.fate(write=is_write)
        if fate == "no connection":
            raise NotSent("connection refused")
        answer, (arrival, latency) = world.loop.create_future(), self.timing(fate)

        def serve():
            if "before" in fate or "reject" in fate:
                result = (400 if "reject" in fate else 503), {}
            else:
                result = api.write(request, call) if is_write else (200, api.cells[request.path])
            api.pending[call] -= is_write
            if not answer.done():
                answer.set_result(result)

        api.pending[call] += is_write
        if is_write and world.faults.strike(self._process, SEND, "before"):
            api.pending[call] -= self._process.dead
            await asyncio.sleep(0)
        world.loop.call_later(arrival, serve, context=contextvars.Context())
        await asyncio.sleep(latency)
        if is_write and world.faults.strike(self._process, SEND, "after"):
            await asyncio.sleep(0)
        if "lost" in fate or fate == "lands later":
            raise Broken("the connection was closed")
        status, data = await answer
        return Response(*((500, {}) if fate == "5xx after" else (status, data)), fate == "cut")


class _Store(SharedStore):
    def _note(self, event):
        world = self._world
        is_ours = event["run"].startswith(RUN) and not event.get("undoes")
        if event["kind"] == State.SENDING and is_ours:
            world.sent.append(event["call"])
            if keys.frozen(RUN) in self.keys:
                world.fail(AFTER_FREEZE, f"{event['call']} was cleared to leave")


class _Audit(Audit):
    def at_end(self):
        world, api = self._world, self._world.api
        if open_calls := [call for call, state in self._store.states.items() if state in OPEN]:
            world.fail(STUCK, f"{open_calls} stayed open")
        locks = [
            key for key in self._store.keys if key.startswith((keys.lock(""), keys.rollback("")))
        ]
        if any(self._store.backend.query(self._store.real.read(locks))):
            world.fail(STUCK, "a lock or the job was left behind")
        said = {call["id"]: call for call in world.report["calls"]}
        for call in dict.fromkeys(world.sent):
            status, sent = said.get(call, {}).get("status"), api.landed.get(call)
            parts = sum(value == sent["value"] for value, _ in api.undone) if sent else 0
            world.outcome.met.add(f"a call was {status or 'without effect'}")
            if sent and not status:
                world.fail(LEFT_OUT, f"{call} took effect, and is not in the report")
            elif (status == "undone") != (parts == (2 if sent and "large" in sent else 1)):
                world.fail(UNTRUE, f"{call} is reported {status}, and {parts} undos landed")
            elif status not in (None, "undone", "changed", "unknown"):
                world.fail(LEFT_OUT, f"with all faults over, {call} is still {status}")


class RollbackWorld(World):
    def _set_up(self, seed, backend):
        rng, (place, side, kind) = self.rng, AIMS[seed % len(AIMS)]
        self.plan = Plan(
            fates=tuple(rng.sample(FATES, rng.choice((1, 2, len(FATES))))),
            write_faults=rng.choice((0.0, 0.0, 0.3)),
            read_faults=rng.choice((0.0, 0.0, 0.1)),
            store_faults=rng.choice((0.0, 0.0, 0.03)),
            stray_strikes=rng.choice((0.0, 0.05)),
        )
        self._trap = {(place, side): kind}
        self.policy, self.faults = _policy(), Faults(self, self.plan)
        self.store, self.api = _Store(self, backend), _Cells(self)
        self.audit, self.sent, self.report = _Audit(self), [], {"calls": []}

    def network(self, process):
        return _Network(self, process)

    def _is_quiet(self):
        paused = any(replica.paused_until >= self.loop.time() for replica in self.replicas)
        states = set(self.store.states.values())
        return OPEN.isdisjoint(states) and not any(self.api.pending.values()) and not paused

    def _start_actors(self):
        agents = [self.spawn(self._agent(run)) for run in (RUN, f"{RUN}.child", "other")]
        self.spawn(self._reviewer())
        self.spawn(self._outsider())
        self.spawn(self._roll_back(self.rng.uniform(0, 3)))  # a second operator
        return [self.spawn(self._operator(agents))]

    async def _agent(self, run):
        rng = self.rng
        for number in range(rng.choice((1, 2, 3))):
            await asyncio.sleep(rng.uniform(0, 0.3))
            sent, route = {"value": f"{run}{number}"}, ("PUT", rng.choice(list(self.api.cells)))
            if rng.random() < 0.5:
                sent["large"], route = rng.random() < 0.4, ("POST", "/pay")
            headers = Headers({"Content-Type": "application/json", "Authorization": "Bearer k"})
            request = Request(route[0], ORIGIN, route[1], headers, json.dumps(sent).encode())
            replica = await self.pick_replica()
            await replica.serve(replica.engine.handle(request, Caller("agent", run), Nobody()), 2)

    async def _outsider(self):
        for number in range(self.rng.choice((0, 1, 2))):
            await asyncio.sleep(self.rng.uniform(0, 1.5))
            self.api.set(self.rng.choice(list(self.api.cells)), f"outside{number}")

    async def _reviewer(self):
        async def go_through(review):
            with contextlib.suppress(StoreError, WrongState):
                for item in await review.items():
                    call = item.id
                    if item.state is State.HELD and not item.behind:
                        await review.approve(call, "reviewer", "")
                    elif item.state is State.UNKNOWN and not self.api.pending[call]:
                        state = State.APPLIED if call in self.api.landed else State.FAILED
                        await review.resolve(call, state, "reviewer", "")

        while True:
            await asyncio.sleep(self.rng.uniform(0.05, 0.4) if self.loop.time() < 2 else 3)
            if not {State.HELD, State.UNKNOWN}.isdisjoint(self.store.states.values()):
                replica = await self.pick_replica()
                await replica.serve(go_through(replica.review), 2)

    async def _roll_back(self, after):
        """The report, if one came."""
        await asyncio.sleep(after)
        replica, reports = await self.pick_replica(), []

        async def ask():
            with contextlib.suppress(StoreError, NotFound):
                reports.append(await replica.engine.rollback.start(RUN, "", "operator", ""))

        await replica.serve(ask(), 60)
        return codec.plain(reports[0]) if reports else None

    async def _operator(self, agents):
        await asyncio.sleep(self.rng.uniform(0.2, 1.5))
        self.faults.set_traps(self._trap)
        await self._roll_back(0)
        await asyncio.gather(*agents)
        await asyncio.sleep(self.rng.uniform(0, 12))
        self.faults.stop()
        for _ in range(2):  # the first may have met a paused process, or an unsettled call
            while not self._is_quiet() or any(replica.dead for replica in self.replicas):  # noqa: ASYNC110
                await asyncio.sleep(3)
            self.report = await self._roll_back(3) or self.report
