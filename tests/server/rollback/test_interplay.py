"""What tests/engine/test_rollback_interplay.py cannot show without a real server."""

import pytest

from tests.engine import test_rollback_interplay as in_process
from tests.support.proxy import Proxy, call_id, verdict

POLICY = in_process.POLICY
roll_back = in_process.roll_back
statuses = in_process.statuses
writes = in_process.writes
agent = in_process.agent


@pytest.fixture(scope="module")
def redis_url():
    return None


def test_each_goes_on_after_a_resolved_unknown(proxy, api, agent):
    api.records |= {"/files/a": {"t": "mine"}, "/files/b": {"t": "mine"}}
    call = call_id(agent.post("/bulk", json={"ids": ["a", "b"]}))
    api.fail_next(path="/files/a", after="drop")
    assert statuses(roll_back(proxy, agent.run)) == ["unknown"]
    assert proxy.cli("queue", "resolve", "u" + call[1:], "--applied").returncode == 0
    report = roll_back(proxy, agent.run)
    assert statuses(report) == ["undone"], report["calls"][0]["reason"]


def test_redacted_values_stay_masked_under_other_names(proxy, api, agent):
    api.records["/safes/1"] = {"pin": "1111-old"}
    agent.patch("/safes/1", json={"pin": "2222-new"})
    agent.post("/pins", json={"pin": "3333-added"})
    leaks = {}
    for args in (
        ["rollback", agent.run, "--dry-run"],
        ["rollback", agent.run, "-y"],
        ["trace", agent.run],
        ["log", "export"],
    ):
        out = proxy.cli(*args).stdout
        leaks[" ".join(args)] = [
            s for s in ("1111-old", "2222-new", "3333-added", agent.key) if s in out
        ]
    assert not any(leaks.values()), leaks


def test_the_breaker_does_not_stop_a_shadow_action(api, tmp_path):
    policy = (
        "breaker: {failures: 2, cooldown: 30s}\nactions:\n  n: {match: POST /n, shadow: true}\n"
    )
    with Proxy(tmp_path, {"shop": (api.url, policy)}) as proxy:
        agent = proxy.agent()
        api.fail_next(before=503, times=2)
        got = [verdict(agent.post("/n", json={"n": n})) for n in range(3)]
        assert len(api.writes) == 3, got
