"""Runs one task in one arm, and counts what the agent cannot see."""

import asyncio
import contextlib
import itertools
import re
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tests.benchmarks.long_run.agents import Agent, CarefulAgent, Crash
from tests.benchmarks.long_run.tasks import make_task
from tests.benchmarks.long_run.wire import Connection
from tests.benchmarks.long_run.world import Upstream, World
from tests.support.proxy import Proxy

POLICY = Path(__file__).with_name("policy.yaml").read_text()
# Where the upstream honours keys, the policy says so, and an unknown POST may be sent again.
_KEYED_POLICY = re.sub(r"(match: POST .*)", r"\1\n    upstream_key: Idempotency-Key", POLICY)
HARMS = ("duplicates", "lost updates", "missing")
_AT_ONCE = 16
_UNKNOWN_TOO_LONG = 50  # retries


@dataclass(frozen=True)
class Arm:
    name: str
    api: str = ""  # Checkvalve's name for the upstream, if the calls go through it
    honours_keys: bool = False
    agent: type = Agent


DIRECT = Arm("direct")
KEYS = Arm("per-call keys", honours_keys=True)
CAREFUL = Arm("careful client", honours_keys=True, agent=CarefulAgent)
GUARDED = Arm("Checkvalve", api="guarded")
GUARDED_KEYS = Arm("Checkvalve, keys honoured", api="keyed", honours_keys=True)
UNCONDITIONAL = Arm("Checkvalve, no precondition", api="unconditional")


class Stage:
    """All that an agent can reach. It also plays the crashes, and the person."""

    def __init__(self, world, connection, proxy):
        self.counts = Counter()
        self.id = world.id
        self._world, self._connection, self._proxy = world, connection, proxy
        self._restarts = self._requests = 0
        self._unknown = Counter()

    @contextlib.contextmanager
    def at(self, step):
        self._world.step, self._requests = step, 0
        self._world.edit_from_outside("while thinking")
        yield
        if step.crash_after:
            self._crash(step)

    def _crash(self, step):
        step.crash_after = 0
        self._restarts += step.new_run
        self._world.faults_met += 1
        raise Crash

    def take_repeats(self):
        repeats, self._world.step.repeats = self._world.step.repeats, 0
        self._world.faults_met += bool(repeats)
        return repeats

    def ask_a_person(self):
        """Who looks at the upstream's ledger, and is never wrong."""
        self.counts["person"] += 1
        return bool(self._world.effects(self._world.step))

    async def request(self, method, path, headers=None, body=None):
        world, step = self._world, self._world.step
        headers = {"Authorization": world.name, **(headers or {})}
        if self._proxy:
            headers["Checkvalve-Run"] = f"{world.name}-{self._restarts}"
        answer = await self._connection.request(method, path, headers, body)
        await self._observe(step, body, answer)
        answer.headers = {}
        self._requests += 1
        if self._requests == step.crash_after:
            self._crash(step)
        return answer

    async def _observe(self, step, body, answer):
        verdict = answer.headers.get("checkvalve-verdict", "allowed")
        if verdict == "allowed":
            return
        self.counts["replays" if verdict == "replayed" else "refusals"] += 1
        if verdict == "unknown":
            call = answer.headers["checkvalve-call"]
            self._unknown[call] += 1
            if self._is_stuck(step, answer, self._unknown[call]):
                outcome = "applied" if self.ask_a_person() else "failed"
                await asyncio.to_thread(self._proxy.decide, "resolve", call, outcome=outcome)
        elif body is None or self._world.is_needed_and_safe(step, body):
            self.counts["false refusals"] += 1
            self.counts[f"false: {verdict}: {_without_names(answer.message)}"] += 1

    def _is_stuck(self, step, answer, times):
        """A mail cannot be looked up, so no read-back will settle it."""
        return answer.status == 428 and (step.kind == "mail" or times > _UNKNOWN_TOO_LONG)

    async def count_calls_left_unknown(self):
        """Such a call waits for a person, even if the agent went on and the run ended well."""
        for call in self._unknown:
            item = await asyncio.to_thread(self._proxy.item, call)
            self.counts["person"] += item["state"] == "unknown"


def _without_names(message):
    return re.sub(r"\[.*\]|\bc_\w+|\bw\d+-\d", "…", message.partition(" (Checkvalve")[0])


class Bench:
    def __init__(self, upstream, proxy):
        self._upstream, self._proxy = upstream, proxy
        self._names = (f"w{number}" for number in itertools.count())

    async def runs(self, arm, length, faults, seeds):
        """The counts of each seed's run."""
        slots = asyncio.Semaphore(_AT_ONCE)

        async def one(seed):
            async with slots:
                return await self.run(arm, make_task(seed, length, faults), seed)

        return await asyncio.gather(*map(one, seeds))

    async def run(self, arm, task, seed=0):
        world = World(next(self._names), honours_keys=arm.honours_keys)
        self._upstream.worlds[world.name] = world
        if arm.api:
            connection = Connection(self._proxy.port("gateway"), f"/{arm.api}")
        else:
            connection = Connection(self._upstream.port, "/direct")
        world.on_late = connection.time_out
        stage = Stage(world, connection, self._proxy if arm.api else None)
        with contextlib.closing(connection):
            await arm.agent(stage, seed).do(task)
        await stage.count_calls_left_unknown()
        counts = stage.counts + world.harm(task)
        counts["faults"] = world.faults_met
        counts["correct"] = int(not any(counts[harm] for harm in HARMS))
        counts["unaided"] = int(counts["correct"] and not counts["person"])
        return counts


@contextlib.asynccontextmanager
async def bench(redis=None):
    async with Upstream().serving() as upstream:
        url = f"http://127.0.0.1:{upstream.port}"
        policies = {
            GUARDED.api: (f"{url}/a", POLICY),
            UNCONDITIONAL.api: (f"{url}/b", POLICY.replace("precondition: etag", "")),
            GUARDED_KEYS.api: (f"{url}/c", _KEYED_POLICY),
        }
        with (
            tempfile.TemporaryDirectory() as folder,
            Proxy(Path(folder), policies, redis=redis) as p,
        ):
            yield Bench(upstream, p)
