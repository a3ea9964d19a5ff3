"""Builds and runs one schedule."""

import asyncio
import contextlib
import contextvars
import functools
import logging
import random
import traceback
from collections import Counter
from dataclasses import dataclass, field
from unittest import mock

from checkvalve.core import ids
from checkvalve.core.http import Bounds
from checkvalve.core.lifecycle import OPEN
from checkvalve.engine.admin.review import Review
from checkvalve.engine.build import Engine
from checkvalve.engine.recovery import Recovery
from checkvalve.engine.send.forward import _LATE_REPLY_WAIT
from checkvalve.engine.state import keys
from checkvalve.store.vault import Vault
from tests.faults.simulation.actors import Agent, Reviewer, make_scripts, write_from_outside
from tests.faults.simulation.audit import STUCK, Audit
from tests.faults.simulation.clock import Process, VirtualLoop
from tests.faults.simulation.faults import Faults, make_plan
from tests.faults.simulation.history import History
from tests.faults.simulation.limits import Limits
from tests.faults.simulation.policy import policy
from tests.faults.simulation.promises import Promises
from tests.faults.simulation.store import ReplicaStore, SharedStore
from tests.faults.simulation.upstream import Bank, Network
from tests.faults.simulation.workflow import Workflow

CRASHED = "no unexpected error"

_DEADLINE = 300.0  # minutes after the last fault, and sooner than any key that matters expires


@dataclass
class Outcome:
    seed: int
    broken: str = ""  # the first check that failed
    why: str = ""
    steps: list = field(default_factory=list)
    reached: Counter = field(default_factory=Counter)  # by place
    struck: Counter = field(default_factory=Counter)  # by place, side and kind
    limits: set = field(default_factory=set)  # the known ones that it met
    met: set = field(default_factory=set)  # situations of the policy's limits and workflow

    @property
    def trace(self):
        return [f"{at:10.6f} {' '.join(map(str, words))}".rstrip() for at, words in self.steps]


@functools.cache
def _vault():
    return Vault("the simulation's secret")


class Replica(Process):
    def __init__(self, world, name):
        super().__init__(name)
        self._world = world
        self.killed = world.loop.create_future()
        store, network = ReplicaStore(world, self), world.network(self)
        self.engine = Engine(world.policy, store, world.vault, network, Bounds())
        self.review = Review(self.engine.context)
        start = Recovery(self.engine).start
        world.loop.call_later(world.rng.random(), start, context=self.context())

    @property
    def is_busy(self):
        """With work that a clean stop would wait for, such as the read after a write."""
        return any(self.engine.context.background._tasks.values())

    async def serve(self, work, patience):
        """Runs work in this process. The caller leaves if it dies or takes too long."""
        task = self._world.spawn(work, self.context())
        await asyncio.wait([task, self.killed], timeout=patience, return_when="FIRST_COMPLETED")


class World:
    def __init__(self, seed, backend):
        self.outcome = Outcome(seed)
        self.rng = random.Random(seed)
        self.loop = VirtualLoop(self.rng, self.on_error)
        backend.reset(self.loop.time)
        self.vault = _vault()
        self.history = History()
        self._set_up(seed, backend)
        self.replicas = [Replica(self, f"replica{n}") for n in range(self.rng.choice((2, 2, 3)))]
        self._over = False
        self._interruption = None

    def _set_up(self, seed, backend):
        self.plan = make_plan(seed, self.rng)
        self.policy = policy(self.plan.extras)
        self.faults = Faults(self, self.plan)
        self.store = SharedStore(self, backend)
        self.bank = Bank(self)
        self.promises = Promises(self)
        self.limits = Limits(self)
        self.workflow = Workflow(self)
        self.audit = Audit(self)

    def network(self, process):
        return Network(self, process)

    def note(self, *words):
        if not self._over:
            self.outcome.steps.append((self.loop.time(), words))

    def fail(self, check, why):
        if not self._over:
            self.note("BROKEN:", f"{check}:", why)
            self.outcome.broken, self.outcome.why = check, why
            self._over = True

    def on_error(self, error):
        if not isinstance(error, Exception):  # pytest's time-out, which asyncio has caught
            self._interruption = error
        self.fail(CRASHED, "".join(traceback.format_exception(error)))

    def spawn(self, work, context=None):
        def finished(task):
            if not task.cancelled() and task.exception():
                self.on_error(task.exception())

        task = self.loop.create_task(work, context=context or contextvars.Context())
        task.add_done_callback(finished, context=contextvars.Context())
        return task

    def crash(self, replica):
        """None of its code runs again, so it cleans nothing up."""
        replica.dead = True
        replica.killed.set_result(None)

        def restart():
            self.replicas[self.replicas.index(replica)] = Replica(self, replica.name)

        self.loop.call_later(self.rng.uniform(0.5, 12), restart, context=contextvars.Context())

    async def pick_replica(self):
        while not (alive := [replica for replica in self.replicas if not replica.dead]):  # noqa: ASYNC110
            await asyncio.sleep(1)
        return self.rng.choice(alive)

    async def _play(self, agents):
        await asyncio.gather(*agents)
        self.faults.stop()
        # Twice in a row, and seconds apart, as a commit that was given up may still land.
        quiet = 0
        while quiet < 2:
            await asyncio.sleep(3)
            quiet = quiet + 1 if self._is_quiet() and not self.store.awaits_lock() else 0

    def _is_quiet(self):
        return (
            OPEN.isdisjoint(self.store.states.values())
            and not any(send.pending for send in self.history.sends)
            and not self.workflow.awaits_deadline()
            and all(replica.paused_until < self.loop.time() for replica in self.replicas)
        )

    def _start_actors(self):
        """Returns those that must finish."""
        scripts = make_scripts(self.rng, self.plan)
        agents = [self.spawn(Agent(self, f"agent{n}", s).work()) for n, s in enumerate(scripts)]
        self.spawn(Reviewer(self).work())
        self.spawn(write_from_outside(self))
        return agents

    def _is_overdue(self):
        if (late := self.loop.time() - _DEADLINE) < 0:
            return False
        # No reviewer can fail a call while the reply to its resend is awaited.
        was_awaited = any(key.startswith(keys.awaited("")) for key in self.store.keys)
        return not was_awaited or late >= _LATE_REPLY_WAIT

    def run(self):
        play, loop = self.spawn(self._play(self._start_actors())), self.loop
        try:
            loop.run_while(lambda: not (self._over or play.done() or self._is_overdue()))
            if not self._over:
                self.store.age_locks_of_the_dead()
                self.audit.at_end()
            if not play.done():
                self.fail(STUCK, "an agent never got a definite answer")
        finally:
            self._over = True
            self.faults.stop()
            loop.unwind()  # with no timer run, so nothing of this reaches the store
        if self._interruption:
            raise self._interruption
        return self.outcome


class _Errors(logging.Handler):
    """The engine survives its own bugs and logs them; here each fails the schedule."""

    def __init__(self, world):
        super().__init__(logging.ERROR)
        self._world = world

    def emit(self, record):
        self._world.fail(CRASHED, self.format(record))


def run_schedule(seed, backend, kind=World):
    world, tokens = kind(seed, backend), random.Random(f"tokens {seed}")
    logger = logging.getLogger("checkvalve")
    with contextlib.ExitStack() as stack:
        for patch in (
            mock.patch.object(ids, "random_hex", lambda size: tokens.randbytes(size).hex()),
            mock.patch.object(logger, "handlers", [_Errors(world)]),
            mock.patch.object(logger, "propagate", False),
        ):
            stack.enter_context(patch)
        return world.run()
