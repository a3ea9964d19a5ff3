"""Agents, a reviewer, and a writer that goes round Checkvalve."""

import asyncio
import contextlib
import json
from dataclasses import replace

from checkvalve.core.call import Caller
from checkvalve.core.errors import StoreError
from checkvalve.core.http import VERDICT_HEADER, Headers, Request
from checkvalve.core.lifecycle import State
from checkvalve.engine.admin.review import WrongState
from tests.faults.simulation import protocols
from tests.faults.simulation.clock import EPOCH
from tests.faults.simulation.history import ATTEMPT, Attempt, Intent
from tests.faults.simulation.policy import ORIGIN, STEPS, route_of
from tests.faults.simulation.upstream import ATTEMPT_HEADER

DEFINITE = ("allowed", "replayed", "blocked", "denied", "mismatch", "stale", "unverified")


def make_scripts(rng, plan):
    """Each agent's intents. Some are another agent's too, or reuse its `ref`."""
    if plan.extras.workflow:
        return _through_the_workflow(rng, plan)
    scripts, made = [], []
    for _ in range(rng.choice((2, 2, 3))):
        scripts.append([])
        for _ in range(rng.choice(plan.intents)):
            action, amount = rng.choice(plan.actions), rng.choice(plan.amounts)
            intent = Intent(f"i{len(made)}", action, rng.choice(plan.sources), amount)
            # Nothing links two runs' opaque tokens.
            if made and plan.extras.tokens != "opaque" and rng.random() < 0.35:
                intent = rng.choice(made)
                if intent.action == "refund" and rng.random() < 0.4:
                    intent = replace(intent, amount=intent.amount + 1)
            made.append(intent)
            scripts[-1].append(intent)
    return scripts


def _through_the_workflow(rng, plan):
    """Every agent tries the steps, allowed or not: most in order, and most for the same case."""
    usual = rng.choice(plan.sources), rng.choice(plan.amounts)
    scripts, made = [], []
    for _ in range(rng.choice((2, 3))):
        actions = [action for action in (*STEPS, "note") if rng.random() < 0.8]
        if rng.random() < 0.15:
            rng.shuffle(actions)
        source = usual[0] if rng.random() < 0.85 else rng.choice(plan.sources)
        scripts.append([])
        for action in actions:
            amount = usual[1] if rng.random() < 0.8 else rng.choice((10, 20))
            intent = Intent(f"i{len(made)}", action, source, amount)
            if (alike := [i for i in made if i.action == action]) and rng.random() < 0.25:
                intent = rng.choice(alike)
            made.append(intent)
            scripts[-1].append(intent)
    return scripts


class Connection:
    """The engine's `Client`."""

    def __init__(self, world, attempt):
        self._world = world
        self._attempt = attempt
        self.verdict = world.loop.create_future()
        self.connected = True

    async def send(self, reply):
        if not self.connected:
            return False
        reply = protocols.unwrap_reply(reply)
        attempt, verdict = self._attempt, reply.headers[VERDICT_HEADER]
        attempt.answered, attempt.status = self._world.loop.time(), reply.status
        attempt.verdict = verdict
        self._world.note(attempt.run, attempt.name, "gets", verdict, reply.status)
        self._world.promises.on_answer(attempt, reply)
        self.verdict.set_result(verdict)
        return True

    async def begin(self, head):
        self._begun = replace(head, body=b"")

    async def write(self, piece):
        self._begun.body += piece
        return self.connected

    async def end(self, piece):
        return await self.write(piece) and await self.send(self._begun)

    def abort(self):
        self.connected = False


class Agent:
    def __init__(self, world, name, script):
        self._world = world
        self._rng = world.rng
        self.name = name
        self._script = script
        self._generation = 0

    async def work(self):
        rng, plan = self._rng, self._world.plan
        await asyncio.sleep(rng.uniform(0, rng.choice(plan.starts)))
        put_off = []
        for intent in self._script:
            if rng.random() < plan.looks:
                await self._look(intent)
            verdict = await self._write(intent, tries=1 if rng.random() < 0.15 else 1000)
            if verdict == "stale" and rng.random() < 0.7:
                await self._look(intent)
                await self._write(intent)
            elif verdict not in DEFINITE:
                put_off.append(intent)
            elif rng.random() < plan.repeats:
                await asyncio.sleep(rng.uniform(0, rng.choice((0.001, 3))))
                await self._write(intent)
        for intent in put_off:
            await asyncio.sleep(rng.uniform(0, 20))
            await self._write(intent)

    async def _look(self, intent):
        for path in intent.resources:
            await self._request(None, "GET", path, {}, b"")
        await asyncio.sleep(self._rng.uniform(0, 0.3))
        self._refresh()

    def _refresh(self):
        if self._world.plan.extras.tokens and self._world.faults.chance(0.5):
            self._generation += 1

    async def _write(self, intent, tries=1000):
        rng, body = self._rng, json.dumps(vars(intent)).encode()
        keys = rng.choice(("none", "same", "new", "new"))
        first = len(self._world.history.attempts)
        for number in range(tries):
            headers = {"Content-Type": "application/json"}
            if keys != "none":
                headers["Idempotency-Key"] = f"{self.name}-{first}-{keys == 'new' and number}"
            verdict = await self._request(intent, *route_of(intent.action), headers, body)
            if verdict in DEFINITE:
                break
            self._refresh()
            await asyncio.sleep(rng.uniform(0, min(0.5 * 3**number, 12)))
        return verdict

    async def _request(self, intent, method, path, headers, body):
        """The verdict, or None if the agent hung up or the connection broke."""
        world = self._world
        attempt = Attempt(f"t{len(world.history.attempts)}", self.name, intent, world.loop.time())
        world.history.attempts[attempt.name] = attempt
        extras = world.plan.extras
        headers = Headers({**headers, ATTEMPT_HEADER: attempt.name})
        headers["Authorization"] = (
            f"Bearer {protocols.token(extras.tokens, self.name, self._generation)}"
        )
        request = Request(method, ORIGIN, path, headers, body)
        request = protocols.wrap_request(extras.protocol, request, attempt.name)
        connection, replica = Connection(world, attempt), await world.pick_replica()
        what = vars(intent).values() if intent else ("GET", path)
        world.note(self.name, attempt.name, "to", replica.name, *what)

        async def handle():
            ATTEMPT.set(attempt)
            await replica.engine.handle(request, Caller(self.name, self.name), connection)

        patience = self._rng.choice((0.01, 0.05, 2)) if world.faults.chance(0.15) else 30
        await replica.serve(handle(), patience)
        connection.connected = False
        if not connection.verdict.done():
            world.note(self.name, attempt.name, "gets nothing")
            return None
        return connection.verdict.result()


class Reviewer:
    """Knows only what the queue shows and what the upstream's own records say."""

    def __init__(self, world):
        self._world = world
        self._plan = world.plan

    async def work(self):
        world = self._world
        await asyncio.sleep(self._plan.reviewer_starts)
        while True:
            await asyncio.sleep(world.rng.uniform(0.2, 4))
            if not {State.HELD, State.UNKNOWN}.isdisjoint(world.store.states.values()):
                replica = await world.pick_replica()
                await replica.serve(self._go_through(replica.review), 2)

    async def _go_through(self, review):
        with contextlib.suppress(StoreError, WrongState):
            items = await review.items()
            for item in self._world.rng.sample(items, len(items)):
                if item.state is State.UNKNOWN:
                    await self._resolve(review, item)
                elif item.state is State.HELD and not item.behind:
                    await self._decide(review, item)

    async def _decide(self, review, item):
        world, call = self._world, item.id
        if "But for its credential" in item.reason:
            if world.promises.has_effect(item.args["ref"]):
                await review.deny(call, "reviewer", "")
        elif world.rng.random() < self._plan.approves:
            world.note("reviewer approves", call)
            world.history.approved.setdefault(call, world.loop.time())
            await review.approve(call, "reviewer", "")
        else:
            world.note("reviewer denies", call)
            await review.deny(call, "reviewer", "")
            args = item.args
            world.history.denied[call] = (args["ref"], args["amount"], item.expires_at - EPOCH)

    async def _resolve(self, review, item):
        world, call = self._world, item.id
        sends = [send for send in world.history.sends if send.call == call]
        # Half of the time it leaves the call to a read-back, a resend or its owner.
        if any(send.pending for send in sends) or world.faults.chance(0.5):
            return
        state = State.APPLIED if any(send.landed for send in sends) else State.FAILED
        if state is State.FAILED:
            world.history.found_failed.setdefault(call, world.loop.time())
        world.note("reviewer finds", call, state)
        await review.resolve(call, state, "reviewer", "")


async def write_from_outside(world):
    rng = world.rng
    for _ in range(world.plan.outside_writes):
        await asyncio.sleep(rng.uniform(0, rng.choice((0.1, 0.5, 5))))
        path = rng.choice(list(world.bank.resources))
        world.note("someone else writes to", path)
        world.bank.change(path, -rng.choice((1, 1, 40)))
