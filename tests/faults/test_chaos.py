"""Thousands of intents through two replicas, while the processes around them are killed."""

import asyncio
import json
import random
import signal
import time
import uuid
from collections import Counter

import aiohttp
import pytest

from checkvalve.engine.state import keys
from tests.faults.fleet import PATIENCE, Fleet, is_ready
from tests.faults.sentinel import DURABLE, Watched
from tests.support.redis_server import RedisServer
from tests.support.stores import events
from tests.support.waiting import until

pytestmark = pytest.mark.timeout(420)

SEED = 1
INTENTS = 5000
AT_ONCE = 32  # requests
UNFINISHED = 300  # intents; it keeps an outage from using up the ones that are left
LONGEST = 300

POLICY = """
holds: {wait: 0s}
resources:
  charge: {read: "GET /charges/{id}", watch: [refunded]}
actions:
  order: {match: POST /orders, dedupe: {window: 24h}}
  refund:
    match: POST /refunds
    state: {charge: charge(args.charge)}
    dedupe: {window: 24h}
    reconcile:
      read: GET /refunds?charge=${args.charge}
      found: response.body.data.filter(r, r.n == args.n)
"""


class Storm:
    """Agents that try each intent until they are told that it ran, or that nobody knows.

    The seed fixes the intents, their routes and where the faults fall; the machine sets the pace.
    """

    def __init__(self, api, replicas):
        self._api = api
        self._replicas = replicas
        self.answers = Counter()
        self.acknowledged = {n: set() for n in range(INTENTS)}  # the ids of the calls
        self.unknown = set()
        api.records.update({f"/charges/c{n}": {"refunded": 0} for n in range(INTENTS)})

    def run(self, faults):
        dice, gap = random.Random(SEED), INTENTS // (len(faults) + 1)
        strikes = {gap * at + dice.randrange(gap // 4): f for at, f in enumerate(faults, 1)}
        asyncio.run(self._with_session(self._load(strikes, lull=gap // 3)))
        for replica in self._replicas:
            until(lambda replica=replica: is_ready(replica), PATIENCE)

    def settle(self):
        asyncio.run(self._with_session(self._settle()))

    async def _with_session(self, work):
        self._slots = asyncio.Semaphore(AT_ONCE)
        async with aiohttp.ClientSession() as self._session, asyncio.timeout(LONGEST):
            await work

    async def _load(self, strikes, lull):
        room, fault = asyncio.Semaphore(UNFINISHED), None
        async with asyncio.TaskGroup() as group:
            for n in range(INTENTS):
                if fault and n + lull in strikes:  # early, so that the next one meets full load
                    await fault
                if n in strikes:
                    fault = group.create_task(asyncio.to_thread(strikes[n]))
                await room.acquire()
                group.create_task(self._pursue(n)).add_done_callback(lambda _: room.release())

    async def _pursue(self, n):
        dice = random.Random(f"{SEED}:{n}")
        habit = dice.random()
        await asyncio.gather(*(self._insist(n, dice) for _ in range(2 if habit < 0.1 else 1)))
        if habit > 0.8:  # an agent that has forgotten that it did this
            await self._insist(n, dice)

    async def _insist(self, n, dice):
        pause = 0.1
        while True:
            async with self._slots:
                answer, call = await self._attempt(n, dice.choice(self._replicas))
            self.answers[answer] += 1
            if answer in ("allowed", "replayed", "unverified"):
                self.acknowledged[n].add(call)
                return
            if answer == "unknown":
                self.unknown.add(n)
                return
            assert answer in ("unavailable", "no answer"), (n, answer)
            await asyncio.sleep(pause := min(2 * pause, 1))

    async def _attempt(self, n, replica):
        path, body = "orders", {"n": n}
        if n % 5 == 0:
            path, body = "refunds", {"n": n, "charge": f"c{n}", "amount": 1}
        headers = {"Idempotency-Key": uuid.uuid4().hex, "Checkvalve-Run": f"run-{n % 50}"}
        route = {"url": f"{replica.about['gateway']}/shop/{path}"}
        if n % 11 == 0:
            route = {"url": f"{self._api.url}/{path}", "proxy": replica.about["proxy"]}
        try:
            async with (
                asyncio.timeout(3),
                self._session.post(**route, json=body, headers=headers) as reply,
            ):
                await reply.read()
        except (aiohttp.ClientError, TimeoutError):
            return "no answer", None
        return reply.headers.get("Checkvalve-Verdict", "no answer"), reply.headers.get(
            "Checkvalve-Call"
        )

    async def _settle(self):
        """Plays the person who looks each unknown call up, after which its agent tries again."""
        admin, dice = self._replicas[0].admin, random.Random(SEED)
        while (items := self._replicas[0].queue()) or self.unknown:
            for item in items:
                outcome = "applied" if self.effects()[item["args"]["n"]] else "failed"
                reply = admin.post(f"/v1/queue/{item['id']}/resolve", json={"outcome": outcome})
                assert reply.status_code in (200, 409), reply.text  # a read-back may be quicker
                self.answers[f"resolved as {outcome}"] += reply.status_code == 200
            again, self.unknown = self.unknown, set()
            await asyncio.gather(*(self._insist(n, dice) for n in again))

    def effects(self):
        return Counter(json.loads(seen.body)["n"] for seen in self._api.effects)

    def check(self, log):
        effects = self.effects()
        assert {n: effects[n] for n in range(INTENTS) if effects[n] != 1} == {}
        sent = {e["call"]: e["facts"]["args"]["n"] for e in log if e["kind"] == "sending"}
        applied = {event["call"] for event in log if event["kind"] == "applied"}
        logged = {n: {call} for call, n in sent.items() if call in applied}
        assert {n: calls for n, calls in self.acknowledged.items() if calls != logged.get(n)} == {}
        assert self.answers["unavailable"] and self.answers["replayed"], "the faults hit nothing"


def kill_and_restart(replica):
    replica.stop(signal.SIGKILL)
    replica.start()


def weather(api, fleet, faults, record_property):
    replicas = fleet.start_two()
    storm, began = Storm(api, replicas), time.monotonic()
    storm.run(faults(*replicas))

    def is_calm():
        """A call whose agent had its reply may still wait for its dead owner's lease to end."""
        storm.settle()
        return not fleet.in_store(lambda store: store.members(keys.DUE)) and not replicas[0].queue()

    until(is_calm, PATIENCE)
    record_property("answers", {**storm.answers, "seconds": round(time.monotonic() - began)})
    storm.check(events(replicas[0]))


def test_nothing_is_sent_twice_or_lost_while_proxies_and_redis_are_killed(
    api, tmp_path, record_property
):
    with (
        RedisServer(tmp_path / "redis", *DURABLE) as redis,
        Fleet(tmp_path, api, POLICY, redis) as fleet,
    ):

        def crash_redis(*with_it):
            redis.kill()
            for replica in with_it:
                replica.stop(signal.SIGKILL)
            redis.start()
            for replica in with_it:
                replica.start()

        def faults(a, b):
            return [
                lambda: kill_and_restart(a),
                crash_redis,
                lambda: crash_redis(b),
                crash_redis,
            ]

        weather(api, fleet, faults, record_property)


def test_nothing_is_sent_twice_or_lost_across_sentinel_failovers(api, tmp_path, record_property):
    with Watched(tmp_path) as redis:
        redis.start()
        with Fleet(tmp_path, api, POLICY, redis) as fleet:

            def faults(a, b):
                return [lambda: kill_and_restart(a), redis.depose_primary, redis.kill_primary]

            weather(api, fleet, faults, record_property)
