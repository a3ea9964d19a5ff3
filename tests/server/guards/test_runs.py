"""What tests/engine/test_runs.py cannot show without a real server."""

import json
import uuid

from tests.engine import test_runs as in_process
from tests.support.proxy import Proxy, call_id, message, verdict

POLICY = in_process.POLICY


def test_a_freeze_takes_children_and_stops_an_approval(api, proxy):
    parent = proxy.agent()
    child, namesake = (proxy.agent(run=parent.run + suffix) for suffix in (".worker", "2"))
    held = call_id(child.post("/ask"))
    assert proxy.cli("runs", "freeze", parent.run, "--note", "Under review.").returncode == 0
    for response in (parent.get("/x"), child.post("/x")):
        assert (response.status_code, verdict(response)) == (403, "frozen")
        assert "Under review." in message(response)
    assert proxy.admin.post(f"/v1/queue/{held}/approve").status_code == 409
    assert (proxy.item(held)["state"], api.requests) == ("held", [])
    assert verdict(namesake.get("/x")) == "allowed"
    listed = {run["id"]: run for run in json.loads(proxy.cli("runs", "list", "--json").stdout)}
    assert (listed[child.run]["frozen"]["run"], listed[namesake.run]["frozen"]) == (
        parent.run,
        None,
    )
    assert "Under review." in proxy.cli("runs", "list").stdout
    assert "frozen with the run" in proxy.cli("runs", "resume", child.run).stderr
    assert proxy.cli("runs", "resume", parent.run).returncode == 0
    assert verdict(child.post("/x")) == "allowed"


def test_freezing_everything_takes_hold_on_every_replica(api, own_redis_url, tmp_path):
    policies, shared = (
        {"shop": (api.url, POLICY)},
        {"redis": own_redis_url, "home": tmp_path / "home"},
    )
    with Proxy(tmp_path, policies, **shared) as one, Proxy(tmp_path, policies, **shared) as other:
        one.admin.post("/v1/runs/alone/freeze")
        assert one.cli("runs", "freeze").returncode == 2
        one.cli("runs", "freeze", "--all")
        assert [verdict(replica.agent(run=None).get("/x")) for replica in (one, other)] == [
            "frozen"
        ] * 2
        assert "Still frozen: alone" in one.cli("runs", "resume", "--all").stdout
        assert verdict(other.agent().get("/x")) == "allowed"


def test_reground(api, own_redis_url, tmp_path, pool):
    policies = {
        then: (f"{api.url}/{then}", f"{POLICY}reground: {{after: 3, then: {then}}}")
        for then in ("stale", "hold")
    }
    with Proxy(tmp_path, policies, redis=own_redis_url) as proxy:
        for then, refused in (("stale", "stale"), ("hold", "held")):
            agent = proxy.agent(api=then)
            replies = list(pool.map(lambda n, a=agent: a.post("/x", json={"n": n}), range(8)))
            assert sorted(map(verdict, replies)) == ["allowed"] * 3 + [refused] * 5
            agent.get("/not-a-resource")
            assert verdict(agent.post("/y")) == refused
            agent.get("/docs/1")
            assert verdict(agent.post("/z")) == "allowed"


def test_labels_come_from_the_operator(api, proxy):
    script = f"for c in b a; do curl -s -d customer=$c {api.url}/serve; done"
    name = uuid.uuid4().hex
    result = proxy.cli("run", "--agent", name, "--label", "customer=a", "--", "sh", "-c", script)
    assert ("1 sent, 0 replayed, 1 refused" in result.stderr, api.effects[0].body) == (
        True,
        b"customer=a",
    )
    assert proxy.cli("run", "--label", "customer", "true").returncode == 2
