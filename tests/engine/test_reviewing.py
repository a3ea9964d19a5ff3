"""The queue's filters, pages and history, and what its sheets and notices say."""

import json

import pytest
from aiohttp import web

from checkvalve.engine.state import items
from checkvalve.server.notify.notifier import Notifier
from tests.commands.review.calls import bearer, held
from tests.support.in_process import policy_of
from tests.support.proxy import call_id, message, verdict
from tests.support.stores import events
from tests.support.waiting import sleep

POLICY = """
holds: {wait: 0s, expires: 1h}
redact: [iban]
resources:
  charge: {read: "GET /charges/{id}", watch: [refunded]}
actions:
  pay: {match: POST /pay, rules: [{hold: true, reason: A person pays.}]}
  refund: {match: POST /refunds, state: {charge: charge(args.charge)}, rules: [{hold: true}]}
  tip: {match: POST /tip}
limits:
  paid: {actions: [pay], sum: "args.?amount.orValue(0)", max: 9000}
  tips: {actions: [tip], sum: args.n, per: args.to, max: 500, window: 60h}
"""


def pay(agent, **args):
    return held(agent.post("/pay", json=args))


def get(proxy, path, **query):
    return proxy.admin.get(f"/v1/{path}", params=query).raise_for_status().json()


def ids(page):
    return [item["id"] for item in page["items"]]


def test_fields_and_words_match_exactly(proxy):
    bot, other = (
        proxy.agent(name="support-bot", run="job.1"),
        proxy.agent(name="support-bot-2", run="job2"),
    )
    a = pay(bot, note="word " * 390, customer="cus_1", meta={"city": "San José"}, iban="DE89")
    b = pay(other, customer="cus_12", note="For cus_1.")
    assert get(proxy, "queue/page", label="team=x")["total"] == 0
    proxy.admin.post("/v1/runs/job/labels", json={"team": "x"})
    for query, wanted in [
        ({"search": "support-bot"}, [a]),
        ({"search": "CUS_1"}, [a, b]),
        ({"search": "pays cus_12"}, [b]),
        ({"search": 'arg:meta.city="San José" agent:support-bot'}, [a]),
        ({"arg": "customer=cus_1"}, [a]),
        ({"label": "team=x", "run": "job", "action": "shop.pay"}, [a]),
        ({"run": "job", "kind": "unknown"}, []),
        *(({name: ""}, []) for name in ("agent", "run", "search")),
        ({"search": "DE89"}, []),
    ]:
        assert ids(get(proxy, "queue/page", **query)) == wanted, query
        assert [item["id"] for item in get(proxy, "queue", **query)] == wanted, query
    for query in ("agnet=x", "arg=x", "limit=0"):
        assert proxy.admin.get(f"/v1/queue/page?{query}").status_code == 400


def test_a_page_reads_only_its_own_items_and_follows_changes(proxy, monkeypatch):
    agent = proxy.agent()
    calls = [pay(agent, n=n) for n in range(120)]
    assert ids(get(proxy, "queue/page", around=calls[70])) == calls[50:100]
    read, real = [], proxy.store.read
    monkeypatch.setattr(proxy.store, "read", lambda names: read.extend(names) or real(names))
    assert get(proxy, "queue/page", search="pays", limit=5)["total"] == 120
    assert len(read) == 11  # two keys for each, and their run's labels
    proxy.decide("deny", calls[100])
    assert get(proxy, "queue/page", limit=1)["total"] == 119

    monkeypatch.setattr(items, "consequences", lambda *_: ())  # as an older replica does
    proxy.decide("deny", calls[0])
    late = pay(agent, n="late")
    assert ids(get(proxy, "queue/page", limit=1)) == [calls[1]]
    sleep(11)
    assert ids(get(proxy, "queue/page", search="late")) == [late]


def test_a_field_that_is_not_known_decides_nothing(api, proxy):
    call = pay(agent := proxy.agent(), amount=500)
    paths = [f"queue/{call}/{verb}" for verb in ("approve", "deny", "resolve")]
    paths += [f"runs/{agent.run}/{verb}" for verb in ("freeze", "resume", "rollback")]
    for path in (*paths, "queue/deny", "workflows/x", "tokens", "console/tickets", "server/stop"):
        for given in (
            {"json": {"amount": 200}},
            {"json": {"amount": "200"}},
            {"params": {"amount": 2}},
        ):
            reply = proxy.admin.post(f"/v1/{path}", **given)
            assert reply.status_code == 400 and "'amount'" in reply.json()["error"], path
    assert (proxy.item(call)["state"], api.writes) == ("held", [])


def test_history_outlasts_the_records_and_opens_to_a_reviewer(api, proxy):
    agent = proxy.agent()
    good, failed, denied, expired = (
        pay(agent, charge=f"ch_{n}", iban="DE893704") for n in range(4)
    )
    proxy.decide("approve", good, reviewer="Ann", note="She called.")

    async def decline(request):
        return web.json_response({"error": "No account DE893704."}, status=402)

    api.handlers["/pay"] = decline
    assert proxy.decide("approve", failed)["upstream_error"] == '{"error": "No account ***."}'
    proxy.decide("deny", denied, note="No.")
    plain = call_id(agent.post("/tip", json={"n": 1, "to": "a"}))
    sleep(3602)
    later = proxy.store.now() + 7 * 86400
    proxy.store.now = lambda: later
    assert proxy.admin.get(f"/v1/queue/{good}").status_code == 404

    token = proxy.admin.post("/v1/tokens", json={"reviewer": "rita"}).json()["token"]
    proxy.admin.headers.update(bearer(token))
    first = get(proxy, "queue/history", limit=3)
    rest = get(proxy, "queue/history", after=first["next"])
    assert (ids(first), ids(rest), rest["next"]) == ([expired, denied, failed], [good], None)
    assert [item["state"] for item in first["items"]] == ["expired", "denied", "failed"]
    (found,) = get(proxy, "queue/history", search="ch_0 reviewer:ann called")["items"]
    assert (found["state"], found["why"], found["args"]["iban"]) == (
        "applied",
        "A person pays.",
        "***",
    )
    assert ids(get(proxy, "queue/history", since=later - 86400)) == []
    assert proxy.admin.get("/v1/queue/history?after=x").status_code == 400
    statuses = [
        proxy.admin.get(f"/v1/trace/{name}").status_code for name in (good, plain, agent.run)
    ]
    assert statuses == [200, 403, 403]


def test_a_frozen_runs_hold_stays_and_a_child_is_resumed_only_on_request(api, proxy):
    call = pay(proxy.agent(run="job.child"), amount=1)
    for run in ("job.child", "job"):
        assert proxy.admin.post(f"/v1/runs/{run}/freeze").json()["known"]
    assert proxy.admin.post("/v1/runs/job/resume").json()["still_frozen"] == ["job.child"]
    assert proxy.admin.post(f"/v1/queue/{call}/approve").status_code == 409
    assert (proxy.item(call)["frozen"]["run"], api.writes) == ("job.child", [])
    proxy.admin.post("/v1/runs/job/resume", json={"children": True}).raise_for_status()
    assert (proxy.decide("approve", call)["state"], len(api.effects)) == ("applied", 1)


def test_what_it_would_do_is_worked_out_again_under_a_new_policy(api, proxy):
    call, ctx = pay(proxy.agent(), amount=70), proxy.engine.context
    ctx.latest_policy = policy_of(api.url, POLICY.replace("9000", "8000"))
    assert [(s["adds"], s["max"]) for s in proxy.item(call)["limits"]] == [(70, 8000)]
    ctx.latest_policy = policy_of(api.url, POLICY.replace("9000", "60"))
    assert "would refuse it" in proxy.item(call)["plan_error"]


@pytest.mark.parametrize("digits", ["4.999999999999999999", "-0.10000000000000000001"])
def test_a_number_is_shown_with_the_digits_that_will_be_sent(proxy, digits):
    call = held(proxy.agent().post("/pay", content=f'{{"total": [{digits}]}}'))
    sheet = proxy.item(call)
    assert (
        sheet["body"]
        == sheet["exact_args"]
        == proxy.queue()[0]["exact_args"]
        == {"total": [digits]}
    )
    assert digits in proxy.decide("approve", call)["amount"]


def test_the_fullest_counter_and_an_old_run_can_be_found(proxy):
    first = proxy.agent(name="early-bird")
    first.post("/tip", json={"n": 499, "to": "fullest"})
    for n in range(110):
        proxy.agent(run=f"run-{n}").post("/tip", json={"n": n + 1, "to": f"cus_{n}"})

    def counters(**query):
        (gauge,) = [each for each in get(proxy, "limits", **query) if each["per"]]
        return [counter["per"] for counter in gauge["counters"]], gauge["total"]

    assert counters(limit=2) == (["fullest", "cus_109"], 111)
    assert (counters(offset=110), counters(search="cus_77")) == ((["cus_0"], 111), (["cus_77"], 1))
    for query in ({"search": "early"}, {"offset": 110}):
        assert [run["id"] for run in get(proxy, "runs", **query)] == [first.run]
    assert proxy.admin.get("/v1/runs/early-bird").status_code == 404
    refused = first.post("/tip", json={"n": 2, "to": "fullest"})
    assert verdict(refused) == "blocked" and "500 in 60h" in message(refused)


def test_each_ending_is_told_once_with_labels_outcome_and_link(api, proxy):
    def notifiers():
        hook = proxy.engine, api, f"{api.url}/hook", b"key"
        wanted = [f"item.{name}" for name in ("applied", "failed", "denied", "stale", "expired")]
        return [Notifier(*hook, wanted, "https://127.0.0.1/cv/") for _ in range(2)]

    def look(replicas):
        proxy.world.map(lambda notifier: proxy.world.run(notifier.look()), replicas)

    agent, api.records["/charges/c"] = proxy.agent(), {"refunded": 0}
    proxy.admin.post(f"/v1/runs/{agent.run}/labels", json={"ticket": "T-1"})
    look(notifiers())
    calls = {
        name: pay(agent, n=name, iban="DE89") for name in ("applied", "failed", "denied", "expired")
    }
    calls["stale"] = held(agent.post("/refunds", json={"charge": "c", "amount": 1}))
    api.records["/charges/c"] = {"refunded": 1}
    agent.post("/tip", json={"n": 1, "to": "a"})
    for name in ("applied", "stale", "failed"):
        api.fail_next(before=402, times=name == "failed")
        proxy.decide("approve", calls[name])
    proxy.decide("deny", calls["denied"], reviewer="ann", note="No.")
    sleep(3602)
    for _ in range(2):  # each time as after a restart
        look(notifiers())
    told = [json.loads(seen.body) for seen in api.effects if seen.path == "/hook"]
    assert sorted((t["type"], t["data"]["id"]) for t in told) == sorted(
        (f"item.{name}", call) for name, call in calls.items()
    )
    data = next(notice["data"] for notice in told if notice["type"] == "item.denied")
    assert (data["labels"], data["args"]) == ({"ticket": "T-1"}, {"n": "denied", "iban": "***"})
    assert (data["outcome"]["reviewer"], data["outcome"]["note"]) == ("ann", "No.")
    assert data["link"] == f"https://127.0.0.1/cv/console/#/history/{calls['denied']}"


KEY = "sk_live_" + "4eC39HqLyjWDarjtT1zdp7dc"


def test_a_secret_in_a_note_is_neither_stored_nor_shown(api, proxy):
    agent, note = proxy.agent(), {"note": f"Use {KEY} next time."}
    approved, denied = pay(agent, n=1), pay(agent, n=2)
    api.fail_next(after="drop")
    unknown = call_id(agent.post("/tip", json={"n": 1, "to": "ann"}))
    for path, more in [
        (f"queue/{approved}/approve", {}),
        (f"queue/{denied}/deny", {}),
        ("queue/deny", {"ids": [pay(agent, n=3)]}),
        (f"queue/{unknown}/resolve", {"outcome": "failed"}),
        *((f"runs/{agent.run}/{verb}", {}) for verb in ("freeze", "resume", "rollback")),
    ]:
        proxy.admin.post(f"/v1/{path}", json=note | more).raise_for_status()
    past = get(proxy, "queue/history")["items"]
    assert [item["decisions"][0]["note"] for item in past] == ["Use ***(stripe-key) next time."] * 4
    assert KEY not in f"{past} {get(proxy, 'runs')} {events(proxy)}"


def test_a_note_that_an_older_version_stored_is_masked_when_shown(proxy, monkeypatch):
    call = pay(proxy.agent(), n=1)
    monkeypatch.setattr("checkvalve.server.admin.queue.note_in", lambda ctx, body: body["note"])
    proxy.admin.post(f"/v1/queue/{call}/deny", json={"note": KEY}).raise_for_status()
    item = get(proxy, f"queue/history/{call}")
    assert item["note"] == item["decisions"][0]["note"] == "***(stripe-key)"


def test_a_flag_in_a_query_can_be_turned_off(proxy):
    call, order = pay(proxy.agent(), n=1), {"action": "shop.pay", "for": "1h", "note": "Why."}
    waiver = proxy.admin.post("/v1/waivers", json=order).json()["id"]
    proxy.admin.post(f"/v1/waivers/{waiver}/revoke")
    for is_on, values in (True, ["1", "true", "", "all"]), (False, ["0", "False", "no", "off"]):
        for value in values:
            assert bool(get(proxy, "waivers", all=value)) is is_on
            assert isinstance(get(proxy, f"trace/{call}", full=value), dict) is is_on
