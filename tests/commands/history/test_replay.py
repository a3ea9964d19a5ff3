"""What can be worked out from the log alone: verdicts again, and the store's state."""

import asyncio
from collections import Counter

import pytest

from checkvalve.engine.state import keys
from checkvalve.engine.state.keys import machine_name
from checkvalve.store.sqlite import SqliteStore
from tests.commands.history.commands import command, exported, reported
from tests.commands.history.traffic import POLICY, play
from tests.support.proxy import Proxy, call_id
from tests.support.upstream import Api

SEEDS = range(3)


@pytest.fixture(scope="module")
def api():
    with Api() as api:
        yield api


@pytest.fixture(scope="module")
def proxy(api, tmp_path_factory):
    with Proxy(tmp_path_factory.mktemp("replay"), {"shop": (api.url, POLICY)}) as proxy:
        for seed in SEEDS:
            play(proxy, api, seed, 100)
        yield proxy


@pytest.fixture
def replay(proxy, tmp_path):
    """With a comment added, so that the policy's hash is never the recorded one."""

    def replay(*edits, run=None, text=False):
        policy = POLICY
        for old, new in edits:
            assert old in policy
            policy = policy.replace(old, new)
        path = tmp_path / "new.yaml"
        path.write_text(f"# new\nversion: 1\napi: shop\nupstream: ${{env.NOT_SET}}\n{policy}")
        args = ["replay", "--policies", path, *(["--run", run] if run else [])]
        return command(proxy.home, *args).out if text else reported(proxy.home, *args)

    return replay


def decisions(proxy, action):
    return [e for e in exported(proxy.home) if e.get("action") == action and "decided" in e]


def gaps(result):
    return {(gap["rule"], gap["problem"]) for gap in result["not_recorded"]}


@pytest.mark.parametrize("seed", SEEDS)
def test_the_same_policy_changes_nothing(replay, seed):
    result = replay(run=f"seed{seed}")
    assert (result["changes"], result["calls"] > 80) == ([], True)
    assert gaps(result) <= {
        ("shop.login#1", "args.password is masked in the log"),
        ("shop.mail#2", "state.users.ssn is masked in the log"),
        (None, "what the run had read of user.ssn is masked in the log"),
    }


def test_the_traffic_meets_every_check(proxy):
    log = exported(proxy.home)
    assert {event.get("decided") for event in log} > {
        "allowed",
        "blocked",
        "held",
        "stale",
        "invalid",
    }
    assert {fired["name"] for event in log for fired in event.get("fired", ())} >= {
        *(f"shop.{action}#{n}" for action in ("refund", "mail", "login", "file") for n in (1, 2)),
        *("limit shop.money", "limit shop.searches", "workflow ticket", "shop.ticket[2]#1"),
        *("unmatched", "stale", "reground", "approved_models", "shop.search#1"),
    }


def test_the_very_same_files_leave_nothing_open(proxy):
    result = reported(proxy.home, "replay", "--policies", proxy.folder / "policies")
    assert (result["changes"], result["not_recorded"]) == ([], [])


def test_calls_that_no_rule_saw_are_counted(proxy, replay):
    events = [e for e in exported(proxy.home) if e["kind"] == "refused" and "decided" not in e]
    invalid = sum(event["verdict"] == "invalid" for event in events)
    assert replay()["stopped_early"]["invalid"] == invalid > 0
    assert f"{invalid} invalid" in replay(text=True)


def test_a_stricter_rule_lists_exactly_its_calls(proxy, replay):
    edit = ("args.amount > 500", "args.amount > 50")
    allowed = [e for e in decisions(proxy, "refund") if e["decided"] == "allowed"]
    expected = [e["call"] for e in allowed if e["facts"]["args"]["amount"] > 50]
    result = replay(edit)
    assert [change["id"] for change in result["changes"]] == expected != []
    count = {"rule": "shop.refund#2", "was": "allowed", "now": "held", "calls": len(expected)}
    assert result["rules"] == [count]
    assert "allowed -> held  shop.refund#2: Large." in replay(edit, text=True)


@pytest.mark.parametrize(
    ("old", "new", "change"),
    [
        ("args.to.endsWith('.evil')", "'false'", ("shop.mail#1", "blocked", "allowed")),
        ("minimum: 1", "minimum: 10", ("schema", "allowed", "invalid")),
        ("max: 2}", "max: 800}", ("limit shop.searches", "blocked", "allowed")),
        ("max_visits: 2", "max_visits: 1", ("workflow ticket", "allowed", "blocked")),
        (
            "actions:\n",
            "actions:\n  new: {match: POST /unlisted}\n",
            ("unmatched", "held", "allowed"),
        ),
        ("match: POST /login", "match: POST /other", ("unmatched", "blocked", "held")),
        ('"good-*"', '"good-2"', ("approved_models", "allowed", "held")),
        ("{type: integer}}}", "{type: integer, maximum: 2}}}", ("schema", "held", "invalid")),
    ],
)
def test_each_kind_of_edit_is_felt(replay, old, new, change):
    assert change in [(r["rule"], r["was"], r["now"]) for r in replay((old, new))["rules"]]


@pytest.mark.parametrize(
    ("old", "new", "gap"),
    [
        (
            "args.amount > 500",
            "\"'x-team' in headers\"",
            ("shop.refund#2", "headers was not recorded"),
        ),
        (
            "size(args.password) > 5",
            "size(args.password) == 3",
            ("shop.login#1", "args.password is masked in the log"),
        ),
        (
            "{require: size(args.password) > 5}, ",
            "",
            ("shop.login#1", "args.text was too long to record"),
        ),
        ("charge(args.charge)", "charge('other')", ("vars.left", "state.charge was not recorded")),
        (
            "watch: [refunded]",
            "watch: [refunded, amount]",
            (None, "what the run had read of charge.amount was not recorded"),
        ),
        ("window: 1h", "window: 2h", (None, "the total of the limit shop.money was not recorded")),
        (
            "key: args.ticket",
            "key: args.days",
            (None, "the state of the workflow ticket was not recorded"),
        ),
    ],
)
def test_a_fact_that_is_not_there_gives_no_verdict(replay, old, new, gap):
    result = replay((old, new))
    assert gap in gaps(result)
    assert [change for change in result["changes"] if "text" not in change["args"]] == []


def test_a_call_too_large_to_record_and_a_policy_for_another_api(proxy, replay, tmp_path):
    fields = {"to": "a.good", **{f"f{n}": "x" * 2000 for n in range(200)}}
    large = call_id(proxy.agent(run="large").post("/mail", json=fields))
    said = f"shop.mail: the call was too large to record (1 call, such as {large})"
    assert said in replay(run="large", text=True)
    result = reported(proxy.home, "replay", "--pack", "slack", "--run", "large")
    assert (result["calls"], result["no_policy"]) == (0, {"shop": 1})


def rebuilt(log):
    """The open holds, each counter's total and each machine's state, from nothing but events."""
    holds, totals, charged, machines = set(), Counter(), {}, {}
    for event in log:
        kind, call = event["kind"], event.get("call")
        if kind == "workflow":
            machines[event["machine"]] = event["state"]
        elif kind in ("held", "approved"):
            holds.add(call)
        elif kind in ("sending", "refused", "denied", "expired"):
            holds.discard(call)
        is_kept_read = kind == "read" and not 400 <= event["status"] < 500
        if is_kept_read or (kind == "sending" and event["attempt"] == 1):
            charged[call] = {s["counter"]: s["adds"] for s in event["facts"].get("limits", ())}
            totals.update(charged[call])
        elif kind in ("failed", "approved"):
            totals.subtract(charged.pop(call, {}))
    return holds, totals, machines


async def stored_totals(proxy, counters):
    store = SqliteStore(proxy.home / "store.sqlite", 10**9)
    await store.open_to_read()
    entries = await store.read(list(map(keys.counter, counters)))
    await store.close()
    return {
        name: float(entry.value) if entry else 0
        for name, entry in zip(counters, entries, strict=True)
    }


def test_holds_limits_and_workflows_can_be_rebuilt_from_the_export(proxy):
    proxy.admin.post("/v1/workflows/ticket", json={"key": "set by hand", "state": "closed"})
    log = exported(proxy.home)
    holds, totals, machines = rebuilt(log)
    assert holds == {item["id"] for item in proxy.queue() if item["kind"] == "hold"} != set()
    counters = {s["counter"] for e in log for s in e.get("facts", {}).get("limits", ())}
    stored = asyncio.run(stored_totals(proxy, list(counters)))
    assert {name: totals[name] for name in counters} == stored and len(set(stored.values())) > 3
    assert machines == {
        machine_name((m["workflow"], m["key"])): m["state"]
        for m in proxy.admin.get("/v1/workflows").json()
    }
    assert set(machines.values()) == {"open", "closed"}


def test_a_rule_fires_where_nothing_of_the_run_was_recorded(api, tmp_path):
    policy = "actions: {pay: {match: POST /pay, rules: [{block: args.n > 5}]}}"
    with Proxy(tmp_path, {"shop": (api.url, policy)}) as proxy:
        proxy.agent().post("/pay", json={"n": 3})
    proxy.write_policies({"shop": (api.url, policy.replace("> 5", "> 1"))})
    assert len(reported(proxy.home, "replay", "--policies", tmp_path / "policies")["changes"]) == 1
