"""Stores that format 1 wrote open whole.

The files in format-1/ are never written again. For a later format, copy this scenario:
`python -m tests.released.test_stores FOLDER` writes a pair.
"""

import contextlib
import json
import shutil
import sqlite3
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support import pinned
from tests.support.proxy import Proxy, call_id, verdict
from tests.support.redis_server import RedisServer
from tests.support.upstream import Api

STORED = Path(__file__).parent / "format-1"
FOR_EVER = "36500d"
POLICY = f"""
holds: {{wait: 0s, expires: {FOR_EVER}}}
resources:
  doc: {{read: "GET /docs/{{id}}", watch: [title]}}
actions:
  edit: {{match: "PATCH /docs/{{id}}", state: {{doc: doc(path.id)}}}}
  look: {{match: "GET /docs/{{id}}", remember: {{payee: "'ann'"}}}}
  pay:
    match: POST /pay
    rules: [{{hold: args.amount == 50}}]
    dedupe: {{window: {FOR_EVER}, key: [args.invoice]}}
    undo: {{send: "POST /unpay/${{response.body.effect}}", within: {FOR_EVER}}}
  ship:
    match: POST /ship
    rules: [{{require: "run.memory.payee == 'ann' && run.labels.team == 'a'"}}]
limits:
  total: {{actions: pay, sum: args.amount, max: 100}}
workflows:
  order:
    key: args.invoice
    initial: new
    transitions:
      - {{action: pay, from: new, to: paid}}
      - {{action: ship, from: paid, to: shipped}}
"""


@contextlib.contextmanager
def served(folder, store):
    redis = RedisServer(folder, "--appendonly", "no") if store == "redis" else None
    with Api() as api, redis or contextlib.nullcontext():
        key = {
            "CHECKVALVE_SECRET_KEY": "the key of the stored formats",
            "UPSTREAM_PORT": str(api.port),
        }
        policies, url = {"shop": (pinned.URL, POLICY)}, redis and redis.url
        proxy = Proxy(folder, policies, "--retention", FOR_EVER, redis=url, home=folder, **key)
        proxy.command = pinned.COMMAND
        with proxy:
            yield proxy, api, proxy.agent(run="kept", key="sk_kept")
        if redis:
            redis.client.save()


def pay(agent, invoice, amount):
    return agent.post("/pay", json={"invoice": invoice, "amount": amount})


def write(folder, store):
    """Returns what the test must find again."""
    with served(folder, store) as (proxy, api, agent):
        api.records["/docs/1"] = {"title": "first"}
        proxy.admin.post("/v1/runs/kept/labels", json={"team": "a"})
        proxy.admin.post("/v1/runs/stopped/freeze")
        agent.get("/docs/1")
        calls = {"paid": call_id(pay(agent, 1, 30)), "held": call_id(pay(agent, 2, 50))}
        api.fail_next(after="drop")
        calls["unknown"] = call_id(pay(agent, 3, 10))
        token = proxy.admin.post("/v1/tokens", json={"reviewer": "ann"}).json()["token"]
        return {**calls, "reviewer": token, "log": proxy.cli("log", "export").stdout.splitlines()}


@pytest.mark.parametrize(("store", "file"), [("sqlite", "store.sqlite"), ("redis", "dump.rdb")])
def test_a_store_of_format_1_opens_whole(tmp_path, store, file):
    shutil.copy(STORED / file, tmp_path)
    kept = json.loads((STORED / f"{store}.json").read_text())
    with served(tmp_path, store) as (proxy, api, agent):
        assert proxy.cli("log", "verify").returncode == 0
        log = proxy.cli("log", "export").stdout.splitlines()
        assert len(kept["log"]) > 5 and log[: len(kept["log"])] == kept["log"]
        assert [item["id"] for item in proxy.queue()] == [kept["held"], kept["unknown"]]
        assert verdict(proxy.agent(run="stopped").get("/docs/1")) == "frozen"

        api.records["/docs/1"] = {"title": "second"}
        assert verdict(agent.patch("/docs/1", json={})) == "stale"
        again = pay(agent, 1, 30)
        assert (verdict(again), call_id(again), again.json()) == (
            "replayed",
            kept["paid"],
            {"effect": 1},
        )
        assert verdict(pay(agent, 3, 10)) == "unknown"
        assert "40 is used" in pay(agent, 4, 61).text and not api.effects

        reviewer = {"Authorization": f"Bearer {kept['reviewer']}"}
        approved = proxy.admin.post(f"/v1/queue/{kept['held']}/approve", headers=reviewer).json()
        assert (approved["state"], approved["reviewer"]) == ("applied", "ann")
        assert api.effects[0].header("Authorization") == "Bearer sk_kept"
        assert verdict(agent.post("/ship", json={"invoice": 2})) == "allowed"
        report = proxy.admin.post("/v1/runs/kept/rollback").json()
        assert {call["id"]: call["status"] for call in report["calls"]}[kept["paid"]] == "undone"
        assert api.effects[-1].path == "/unpay/1"


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    for name in ("sqlite", "redis"):
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            found = write(Path(), name)  # so that events name the policy by a relative path
            (target / f"{name}.json").write_text(json.dumps(found, indent=1) + "\n")
            if name == "redis":
                shutil.copy(Path(scratch) / "dump.rdb", target)
            else:
                with contextlib.closing(sqlite3.connect(Path(scratch) / "store.sqlite")) as made:
                    made.execute("VACUUM INTO ?", [str(target / "store.sqlite")])
