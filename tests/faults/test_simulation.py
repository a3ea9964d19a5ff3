"""A quick, fixed set of schedules. `python -m tests.faults.simulation` runs as many as wanted."""

import asyncio
import os
import subprocess
import sys

import pytest

from checkvalve.core import ids
from checkvalve.core.lifecycle import TRANSITIONS
from checkvalve.engine import live_facts
from checkvalve.engine.accounts import belief_keys, lookalikes
from checkvalve.engine.guards import beliefs, duplicates, locks, state
from checkvalve.engine.request import identity
from checkvalve.engine.rollback import undoing
from checkvalve.engine.state import keys
from checkvalve.engine.state.ledger import Ledger
from checkvalve.engine.state.transaction import Transaction
from checkvalve.policy.undoing import Snapshot
from checkvalve.store import redis_link
from checkvalve.store.base import Charge, Expect, Put
from tests.faults.simulation import limits, rollback, workflow
from tests.faults.simulation.backends import STORES, open_backend
from tests.faults.simulation.faults import AIMS, BY_ROLLBACK, VARIED, name_of, with_extras
from tests.faults.simulation.promises import OUT_OF_ORDER, STALE, TWICE, UNRECORDED
from tests.faults.simulation.world import run_schedule

pytestmark = pytest.mark.timeout(400)  # a fixture plays all its schedules within one test

# The first lap aims at each point in turn; the second has the themes.
SEEDS = {"sqlite": range(len(AIMS)), "redis": range(len(AIMS), len(AIMS) + 40)}
# Their policies have limits, a workflow or `release: retry`.
EXTRA_SEEDS = {
    "sqlite": with_extras(2 * len(AIMS))[::5],
    "redis": with_extras(2 * len(AIMS))[1::30],
}


@pytest.fixture(scope="module")
def backends():
    with open_backend("sqlite") as sqlite, open_backend("redis") as redis:
        yield {"sqlite": sqlite, "redis": redis}


@pytest.fixture(scope="module")
def outcomes(backends):
    return {name: [run_schedule(seed, backends[name]) for seed in SEEDS[name]] for name in STORES}


@pytest.mark.parametrize("store", STORES)
def test_the_promises_hold_and_no_call_is_stuck(outcomes, store):
    assert [(o.seed, o.broken, o.why) for o in outcomes[store] if o.broken] == []


@pytest.fixture(scope="module")
def extra_outcomes(backends):
    return {name: [run_schedule(s, backends[name]) for s in EXTRA_SEEDS[name]] for name in STORES}


@pytest.mark.parametrize("store", STORES)
def test_limits_and_workflows_hold(extra_outcomes, store):
    assert [(o.seed, o.broken, o.why) for o in extra_outcomes[store] if o.broken] == []


def test_limits_are_pressed_and_every_step_is_taken(extra_outcomes):
    met = {situation for outcome in extra_outcomes["sqlite"] for situation in outcome.met}
    assert {*limits.SITUATIONS, *workflow.SITUATIONS} - met == set()


@pytest.mark.parametrize(("store", "count"), [("sqlite", 40), ("redis", 5)])
def test_they_hold_when_the_read_after_a_write_trails(backends, monkeypatch, store, count):
    trailed, finish = [], beliefs.finish_trailing
    monkeypatch.setattr(beliefs, "FAR", 0.001)
    monkeypatch.setattr(beliefs, "finish_trailing", lambda *a: trailed.append(a) or finish(*a))
    played = [run_schedule(seed, backends[store]) for seed in range(count)]
    assert [(o.seed, o.broken, o.why) for o in played if o.broken] == []
    assert trailed


# Each ends while a lock lingers: the read after the write is slow, or its process has crashed.
SLOW_READ = [1000001053, 1000002485]
CRASH = [1000001345, 1000001107, 1000001300, 1000001464, 1000002424, 1000002977]


@pytest.mark.parametrize("store", STORES)
def test_a_lingering_lock_ends(backends, store):
    played = [run_schedule(seed, backends[store]) for seed in SLOW_READ + CRASH]
    assert [(o.seed, o.broken, o.why) for o in played if o.broken] == []


@pytest.mark.parametrize("store", STORES)
def test_a_lingering_lock_that_is_not_given_up_is_caught(backends, monkeypatch, store):
    monkeypatch.setattr(beliefs, "finish_trailing", lambda *_: asyncio.sleep(0))
    assert run_schedule(SLOW_READ[0], backends[store]).why.endswith("was left behind")


@pytest.mark.parametrize("store", STORES)
def test_a_lingering_lock_that_never_expires_is_caught(backends, monkeypatch, store):
    real = backends[store].store
    commit = real.commit

    def lasting(op):
        is_lock = type(op) is Put and op.key.startswith(keys.lock(""))
        return op._replace(ttl=None) if is_lock else op

    monkeypatch.setattr(real, "commit", lambda ops: commit(list(map(lasting, ops))))
    assert run_schedule(CRASH[0], backends[store]).why.endswith("was left behind")


def test_every_transition_is_reached(outcomes):
    reached = {place for outcome in outcomes["sqlite"] for place in outcome.reached}
    assert set(TRANSITIONS) - reached == set(BY_ROLLBACK)


def test_every_transition_meets_a_crash_and_a_pause_on_each_side(outcomes, backends):
    struck = {aim for outcome in outcomes["sqlite"] for aim in outcome.struck}
    for first, aim in enumerate(AIMS):
        # A schedule may miss its aim; every second lap has another with the same one.
        for lap in range(2, 40, 2):
            if aim not in struck:
                outcome = run_schedule(first + lap * len(AIMS), backends["sqlite"])
                assert not outcome.broken, f"seed {outcome.seed}: {outcome.why}"
                struck.update(outcome.struck)
    assert [(name_of(aim[0]), *aim[1:]) for aim in AIMS if aim not in struck] == []


def test_a_seed_gives_the_same_trace_again_and_on_the_other_store(outcomes, backends):
    for first in outcomes["sqlite"][:: len(AIMS) // 8]:
        for store in STORES:
            assert run_schedule(first.seed, backends[store]).trace == first.trace
    assert len({tuple(outcome.trace) for outcome in outcomes["sqlite"]}) == len(SEEDS["sqlite"])


def test_the_real_clock_changes_no_trace(backends, monkeypatch):
    monkeypatch.setattr(redis_link, "TIMEOUT", 1e-6)
    on_sqlite, on_redis = (run_schedule(SLOW_READ[0], backends[store]) for store in STORES)
    assert on_redis.trace == on_sqlite.trace


def test_the_command_replays_a_seed_in_another_process(outcomes, pytestconfig):
    longest = max(outcomes["sqlite"], key=lambda outcome: len(outcome.steps))
    arguments = ["--store", "sqlite", "--seed", str(longest.seed)]
    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.faults.simulation", *arguments],
        cwd=pytestconfig.rootpath,
        env={**os.environ, "PYTHONHASHSEED": "1"},
        text=True,
    )
    assert printed.splitlines()[1:] == longest.trace


@pytest.mark.parametrize(("store", "count"), [("sqlite", 90), ("redis", 9)])
def test_they_hold_for_mcp_graphql_streams_and_changing_tokens(backends, store, count):
    played = [run_schedule(VARIED + seed, backends[store]) for seed in range(count)]
    assert [(o.seed, o.broken, o.why) for o in played if o.broken] == []


@pytest.mark.parametrize("seed", [526, 691, 1233, 1819, 1984, 2154, 2577, 2836, 4954])
def test_a_call_that_waited_does_not_repeat_its_retry_under_a_new_token(backends, seed):
    outcome = run_schedule(VARIED + seed, backends["sqlite"])
    assert not outcome.broken, outcome.why


@pytest.mark.parametrize("store", STORES)
def test_a_resend_that_is_never_answered_can_be_failed_in_the_end(backends, store):
    outcome = run_schedule(VARIED + 4915, backends[store])
    assert not outcome.broken, outcome.why
    assert any(at > 600 and "unknown -> failed" in words for at, words in outcome.steps)


def without_lookalikes(monkeypatch):
    monkeypatch.setattr(lookalikes, "keys_of", lambda _: ())


def without_the_jwts_claims(monkeypatch):
    monkeypatch.setattr(identity, "claimed_account", lambda _: {})


def without_beliefs_across_tokens(monkeypatch):
    monkeypatch.setattr(
        belief_keys, "_callers_key", lambda m, ref, _="": belief_keys._key(m, ref, m.call.identity)
    )


def without_the_queue(monkeypatch):
    async def nobody(*_):
        return None

    monkeypatch.setattr(locks, "_waiter_before", nobody)


def varied(variant):
    return [seed for seed in range(VARIED, VARIED + 5000) if seed % 9 == variant]


def without_the_claim(monkeypatch):
    """Equal calls are still looked for, but two can pass that look at once."""
    find = duplicates.find

    async def claim_nothing(ctx, matched, claim):
        earlier = await find(ctx, matched, claim)
        claim.expects = [op for op in claim.expects if not isinstance(op, Expect)]
        return earlier

    monkeypatch.setattr(duplicates, "find", claim_nothing)


def without_the_owner_check(monkeypatch):
    monkeypatch.setattr(Ledger, "_owner_check", lambda *_: Expect(keys.call("none"), None))


def without_the_refetch(monkeypatch):
    """Each replica judges by the first copy of a resource that it fetched."""
    fetch, copies = state._fetch, {}

    async def fetch_once(ctx, access, ref):
        if (ctx, ref) not in copies:
            copies[ctx, ref] = await fetch(ctx, access, ref)
        return copies[ctx, ref]

    monkeypatch.setattr(state, "_fetch", fetch_once)


def without_the_ceiling(monkeypatch):
    """Each call is still judged by the counter that it read, but two can read it at once."""
    charge = Transaction.charge
    monkeypatch.setattr(Transaction, "charge", lambda tx, it: charge(tx, it._replace(ceiling=None)))


def without_giving_back(monkeypatch):
    monkeypatch.setattr(Charge, "refund", lambda self: Expect(keys.call("none"), None))


def without_the_machines_lock(monkeypatch):
    """Each call locks a name of its own, and so two can take a step from the same state."""
    monkeypatch.setattr(live_facts, "machine_name", lambda _: ids.random_hex(12))


@pytest.mark.parametrize(
    ("remove", "promises", "seeds"),
    [
        (without_the_claim, {TWICE}, range(1000)),
        (without_the_owner_check, {TWICE, UNRECORDED}, range(1000)),
        (without_lookalikes, {TWICE}, varied(4)),
        (without_the_jwts_claims, {TWICE}, varied(8)),
        (without_beliefs_across_tokens, {STALE}, varied(1)),
        (without_the_queue, {OUT_OF_ORDER}, varied(0)),
        (without_the_refetch, {STALE}, range(1000)),
        (without_the_ceiling, {limits.OVERSHOT}, with_extras(1000)[len(AIMS) :]),
        (without_giving_back, {limits.MISCOUNTED}, with_extras(1000)),
        (without_the_machines_lock, {workflow.OFF_PATH}, with_extras(1000)),
    ],
)
def test_a_removed_guard_is_caught_and_the_failure_replays(
    backends, monkeypatch, remove, promises, seeds
):
    remove(monkeypatch)
    runs = (run_schedule(seed, backends["sqlite"]) for seed in seeds)
    caught = next((outcome for outcome in runs if outcome.broken in promises), None)
    assert caught, "no schedule broke the promise"
    assert run_schedule(caught.seed, backends["redis"]).trace == caught.trace
    monkeypatch.undo()
    assert not run_schedule(caught.seed, backends["sqlite"]).broken


def roll_back(seed, backend):
    return run_schedule(seed, backend, rollback.RollbackWorld)


def test_a_rollback_keeps_its_promises(backends):
    outcomes = [roll_back(seed, backends["sqlite"]) for seed in range(2 * len(rollback.AIMS))]
    outcomes += [roll_back(seed, backends["redis"]) for seed in range(100, 110)]
    assert [(o.seed, o.broken, o.why) for o in outcomes if o.broken] == []
    assert {place for o in outcomes for place in o.reached} >= set(BY_ROLLBACK)
    met = {situation for outcome in outcomes for situation in outcome.met}
    assert met >= {f"a call was {status}" for status in ("undone", "changed", "unknown")}


@pytest.mark.parametrize(
    ("owner", "name", "broken", "promise"),
    [
        (undoing, "undo_id", lambda *of: f"u_{of}{id(asyncio.current_task())}", TWICE),
        (Snapshot, "changes", lambda *_: [], rollback.OVERWRITTEN),
    ],
)
def test_a_rollback_without_a_guard_is_caught(backends, monkeypatch, owner, name, broken, promise):
    monkeypatch.setattr(owner, name, broken)
    assert any(roll_back(seed, backends["sqlite"]).broken == promise for seed in range(200))
