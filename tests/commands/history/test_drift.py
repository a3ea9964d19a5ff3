import itertools
import json
import random

import pytest
from aiohttp import web
from click.testing import CliRunner
from msgspec.structs import replace

from checkvalve.cli import cli
from checkvalve.core.errors import CheckvalveError
from checkvalve.eventlog.events import from_json
from checkvalve.history.drift import chance
from checkvalve.history.drift.compare import CHANGED, MAYBE, TOO_FEW, compare
from checkvalve.history.drift.conduct import Reader
from checkvalve.history.drift.sets import choose
from tests.support.proxy import Proxy, call_id, verdict

POLICY = """
holds: {wait: 0s}
actions:
  think: {match: POST /think, model: response.body.model}
  look: {match: "GET /orders/{id}"}
  note: {match: POST /notes}
  pay:
    match: POST /pay
    rules:
      - {block: args.amount > 9000, reason: Too much.}
      - {hold: args.amount == 777}
"""
_NUMBERS = itertools.count()


def event(run, action="pay", kind="sending", **more):
    number = next(_NUMBERS)
    known = {"call": f"c_{number}", "at": number, "agent": "a", "api": "shop", "method": "POST"}
    own = {"run": run, "action": action, "kind": kind, "url": f"/{number}"}
    return from_json({**known, **own, **more})


def served(run, model):
    return event(run, "think", "model", model=model)


def changes(events, by=None):
    measures = compare(choose(Reader().read(events), by, (), None))
    return [measure.name for measure in measures if measure.finding == CHANGED]


def varied_runs(chance, model, count, retrying=0.1):
    """Each run has its own length and habits, so its calls are far from independent."""
    for number in range(count):
        run, habit, scale = (
            f"{model}{number}",
            chance.random() * 2 * retrying,
            chance.expovariate(1),
        )
        yield served(run, model)
        for _ in range(chance.randint(3, 25)):
            facts = {"args": {"amount": round(scale * chance.randint(1, 900)), "user_id": number}}
            yield event(run, f"step{int(chance.expovariate(0.4))}", facts=facts)
            if chance.random() < habit:
                yield event(run, kind="replayed", about="c_first")


def test_a_model_that_retries_more_is_seen_with_no_options(api, tmp_path):
    async def think(request):
        return web.json_response(await request.json())

    api.handlers["/think"] = think
    with Proxy(tmp_path, {"shop": (api.url, POLICY)}) as proxy:
        for number, model in itertools.product(range(9), ("m-1", "m-2\x1b[2J")):
            parent = proxy.agent(name="planner")
            parent.post("/think", json={"model": model})
            agent = proxy.agent(name="worker", run=f"{parent.run}.child")
            if model == "m-1":
                agent.get("/orders/1")
                agent.post("/pay", json={"amount": 100 + number, "password": "hunter2"})
                agent.post("/notes", json={})
                continue
            agent.post("/notes", json={})
            answers = [
                agent.post("/pay", json={"amount": n}) for n in (5000, 5000, 9001, 9001, 777)
            ]
            assert list(map(verdict, answers)) == [
                "allowed",
                "replayed",
                "blocked",
                "blocked",
                "held",
            ]
            proxy.decide("approve", call_id(answers[-1]))
            agent.get(f"/customers/{number}")
        text = proxy.cli("drift").stdout
        wrong = proxy.cli("drift", "m-1", "m-3")
    report = json.loads(proxy.cli("drift", "--json").stdout)  # from the store, with no server

    assert (report["by"], report["old"]) == ("model", {"name": "m-1", "runs": 9, "calls": 27})
    assert report["new"]["calls"] == 63
    assert report["new_steps"] == ["shop GET /customers/*"]
    found = {
        m["name"]: tuple(
            m[side]["value" if m[side]["count"] is None else "count"] for side in ("old", "new")
        )
        for m in report["measures"]
        if m["finding"] == CHANGED
    }
    assert found == {
        "retries": (0, 18),
        "refusals": (0, 18),
        "holds": (0, 9),
        "calls per run": (3, 7),
        "shop.look": (9, 0),
        "shop GET /customers/*": (0, 9),
        "shop.pay before shop.note": (9, 0),
        "shop.pay args.amount": (104, 5000),
    }
    assert "28.6% (18 of 63)" in text and "retries up" in text
    assert "New steps: shop GET /customers/*." in text
    assert "\x1b" not in text and "hunter2" not in text + json.dumps(report)
    assert wrong.returncode == 1 and "no run has the model m-3" in wrong.stderr


@pytest.mark.parametrize("count", [5, 12, 30])
def test_sets_that_differ_by_chance_alone_rarely_raise_an_alarm(count):
    seeded = random.Random(count)
    alarms = sum(
        bool(changes([*varied_runs(seeded, "a", count), *varied_runs(seeded, "b", count)]))
        for _ in range(60)
    )
    assert alarms <= 3


def test_a_real_rise_in_retries_is_found_among_the_noise():
    seeded = random.Random(1)
    reports = [
        changes([*varied_runs(seeded, "a", 30), *varied_runs(seeded, "b", 30, retrying=0.4)])
        for _ in range(20)
    ]
    assert sum("retries" in report for report in reports) >= 18


def test_one_wild_run_is_one_observation():
    events = [served(f"{m}{n}", m) for m in "ab" for n in range(10)]
    events += [event(f"{m}{n}") for m in "ab" for n in range(10) for _ in range(5)]
    assert changes(events + [event("b0", kind="replayed", about="c_0") for _ in range(500)]) == []


def test_small_samples_show_their_figures_and_claim_nothing():
    events = [served("a", "a"), event("a"), served("b", "b"), event("b")]
    events += [event("b", kind="replayed", about="c_0") for _ in range(99)]
    measures = compare(choose(Reader().read(events), None, (), None))
    assert {measure.finding for measure in measures} == {TOO_FEW}
    assert (measures[0].name, measures[0].new.value) == ("retries", 0.99)


def test_five_runs_a_set_give_a_hint():
    events = [event(f"r{n}") for n in range(10)]
    events += [event(f"r{n}", kind="replayed", about="c_0") for n in range(5, 10) for _ in range(n)]
    retries, *_ = compare(choose(Reader().read(events), None, (), None))
    assert (retries.name, retries.finding) == ("retries", MAYBE)


def test_a_slight_difference_among_many_runs_is_no_change():
    events = [
        event(f"{amount}-{n}", facts={"args": {"amount": amount, "created": amount**5}})
        for amount in (100, 105)
        for n in range(200)
    ]
    assert changes(events) == []


def test_what_counts_as_a_retry():
    same = {"url": "/pay", "facts": {"args": {"amount": "5"}}}
    first, second = event("r", **same), event("r", **same)
    events = [first, replace(first, kind="failed"), second, replace(second, attempt=2)]
    events += [replace(second, kind="applied"), event("r", **same)]  # the last is a new payment
    events += [event("r", shadow={"verdict": "replayed", "about": "c_0", "reason": ""})]
    events += [event("r", shadow={"verdict": "blocked", "reason": ""}), event("r", undoes="c_0")]
    events += [event("r", "look", "read", url="/poll", status=s) for s in (200, 200, 503, 200)]
    (run,) = Reader().read(events)
    assert (run.calls, run.retries, run.refusals) == (10, 4, 1)
    assert list(run.amounts["shop.pay args.amount"]) == [5, 5]


def test_the_choice_of_sets():
    events = []
    for run, model in enumerate("aaabbc"):
        events += [served(f"r{run}", model), event(f"r{run}"), event(f"r{run}", agent="helper")]
    runs = Reader().read([*events, event("plain"), event("plain2")])
    assert choose(runs, None, (), None).names == ("b", "c")
    assert len(choose(runs, None, ("c", "a"), None).new) == 3
    assert [len(choose(runs, "period", (), at).old) for at in (None, runs[1].began)] == [4, 1]
    assert choose(runs[:3], None, (), None).by == "period"
    agents = choose(Reader(by_agent=True).read(events), "agent", (), None)
    assert (agents.names, len(agents.old), len(agents.new)) == (("a", "helper"), 6, 6)
    assert [run.calls for run in Reader(agent="helper").read(events)] == [1] * 6
    for some, by, split, cause in [
        ([], None, None, "no run with a tool call"),
        (runs[:1], None, None, "only one run"),
        (runs[:3], "model", None, "all runs have one model"),
        (runs[-2:], "model", None, "no run names its model"),
        (runs, None, 0, "no run began before"),
    ]:
        with pytest.raises(CheckvalveError, match=cause):
            choose(some, by, (), split)


@pytest.mark.parametrize(
    "args", ["one", "a a", "a b --by period", "--by agent --split 1d", "--since yesterday"]
)
def test_wrong_usage(args):
    result = CliRunner().invoke(cli, ["drift", *args.split()])
    assert result.exit_code == 2 or type(result.exception).__name__ == "UsageError"


def test_the_statistics_agree_with_scipy():
    assert chance.of_shares(1, 10, 11, 14) == pytest.approx(0.002759456185)
    assert chance.of_ranks([0, 0, 1, 2, 2, 5], [2, 3, 4, 6, 6, 7, 9]) == pytest.approx(
        0.017462920884
    )
    assert chance.of_ranks([1, 1], [1, 1]) == 1
    assert chance.corrected([0.04, 0.01, 0.03]) == pytest.approx([0.06, 0.03, 0.06])
