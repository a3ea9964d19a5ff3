"""What tests/engine/test_rollback.py cannot show without a real server."""

import json
import signal
import subprocess
import sys

from tests.engine import test_rollback as in_process
from tests.support.proxy import (
    ANY_PORTS,
    CHECKVALVE,
    Proxy,
    call_id,
    checkvalve,
    clean_environment,
    verdict,
)
from tests.support.waiting import until

POLICY = in_process.POLICY
ORIGINAL = in_process.ORIGINAL
roll_back = in_process.roll_back
statuses = in_process.statuses
effects = in_process.effects
agent = in_process.agent


def test_a_precondition_closes_the_last_gap_and_secrets_stay_masked(proxy, api, agent, pool):
    api.records["/safes/1"] = {"pin": "1111-old"}
    agent.patch("/safes/1", json={"pin": "2222-new"})
    shown = proxy.cli("rollback", agent.run, "--dry-run").stdout
    gate = api.gate_next("before")
    report = pool.submit(roll_back, proxy, agent.run)
    gate.wait_until_reached()
    api.records["/safes/1"] = {"pin": "3333-theirs"}
    gate.open()
    assert statuses(report.result()) == ["changed"]
    shown += json.dumps([report.result(), roll_back(proxy, agent.run)])
    assert api.records["/safes/1"] == {"pin": "3333-theirs"}
    assert "pin was" in shown and not any(
        s in shown for s in ("-old", "-new", "-theirs", agent.key)
    )


def test_to_keeps_a_known_good_call(proxy, api, agent):
    agent.put("/files/a", json={})
    good = call_id(agent.put("/files/b", json={}))
    agent.post("/tags", json={"tags": ["x", "y/z"]})
    wrong = proxy.cli("rollback", agent.run, "--to", "c_nothing", "--yes")
    assert wrong.returncode == 1 and "no call of" in wrong.stderr
    assert verdict(agent.get("/files/a")) == "allowed"
    assert statuses(roll_back(proxy, agent.run, to=good)) == ["undone"]
    assert effects(api, 3) == ["DELETE /tags/x", "DELETE /tags/y%2Fz"]
    assert proxy.admin.post("/v1/runs/nobody/rollback").status_code == 404
    assert proxy.admin.post("/v1/runs/*/rollback").status_code == 400


def test_the_command_asks_first(proxy, api, agent):
    agent.post("/mail")
    agent.put("/files/a", json={})

    def answering(text):
        command, env = [*CHECKVALVE, "rollback", agent.run], clean_environment(proxy.home)
        return subprocess.run(
            command, input=text, env=env, capture_output=True, text=True, check=False
        )

    for refusal in ("n\n", ""):
        asked = answering(refusal)
        assert asked.returncode == 1 and "-> DELETE /files/a" in asked.stdout
    assert len(api.effects) == 2 and verdict(agent.get("/docs/1")) == "allowed"
    done = answering("y\n")
    assert done.returncode == 1 and "Writes undone: 1 of 2." in done.stdout
    assert "It has been read." in done.stdout and "/files/a" not in api.records


def test_a_killed_rollback_resumes_by_itself(api, tmp_path, pool):
    with Proxy(tmp_path, {"shop": (api.url, POLICY)}) as proxy:
        agent = proxy.agent()
        for name in "abc":
            agent.put(f"/files/{name}", json={})
        gate = api.gate_next(path="/files/b")
        pool.submit(roll_back, proxy, agent.run)
        gate.wait_until_reached()
        proxy.restart(signal.SIGKILL)
        until(lambda: not api.records, 30)
        assert statuses(roll_back(proxy, agent.run)) == ["undone", "unknown", "undone"]
        assert effects(api, 3) == [f"DELETE /files/{name}" for name in "cba"]


def test_it_works_after_run_has_stopped_its_server(api, tmp_path, home):
    (tmp_path / "shop.yaml").write_text(f"version: 1\napi: shop\nupstream: {api.url}\n{POLICY}")
    script = (
        "import sys, urllib.request as u; u.urlopen(u.Request(sys.argv[1], b'{}', method='PUT'))"
    )
    command = [sys.executable, "-c", script, f"{api.url}/files/a"]
    options = ["--run=r1", "--policies=shop.yaml", *ANY_PORTS]
    assert checkvalve(home, "run", *options, "--", *command, cwd=tmp_path).returncode == 0
    done = checkvalve(home, "rollback", "r1", "--yes", "--json")
    assert done.returncode == 0 and statuses(json.loads(done.stdout)) == ["undone"]
    assert not api.records and "no server" in checkvalve(home, "stop").stderr


def test_the_server_of_run_stays_for_a_rollback_that_the_policy_began(api, tmp_path, home):
    api.records["/docs/1"] = dict(ORIGINAL)
    (tmp_path / "shop.yaml").write_text(f"version: 1\napi: shop\nupstream: {api.url}\n{POLICY}")
    curl = ["curl", "-XPATCH", "--json", '{"title": "ruin"}', f"{api.url}/docs/1"]
    checkvalve(home, "run", "--policies=shop.yaml", *ANY_PORTS, "--", *curl, cwd=tmp_path)
    until(lambda: len(api.effects) == 2)
    assert api.records["/docs/1"] == ORIGINAL
