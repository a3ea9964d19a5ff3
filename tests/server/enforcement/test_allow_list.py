"""From calls to unknown hosts, through the log and `learn`, to a policy that allows only those."""

import json
import shutil

import httpx

from tests.support.made_up import KEYS
from tests.support.proxy import Proxy, verdict
from tests.support.upstream import Api
from tests.support.waiting import until

SHOP = """
rules: [{block: size(secrets()) > 0}]
actions: {search: {match: POST /search, effect: read}}
"""


def visits(proxy):
    logged = map(json.loads, proxy.admin.get("/v1/log").text.splitlines())
    return [
        (e["agent"], e["run"], e["host"], e["verdict"])
        for e in logged
        if e["kind"] == "unknown_host"
    ]


def test_hosts_are_logged_and_become_an_allow_list(shared_api, tmp_path):
    policies, drafts = {"shop": (shared_api.url, SHOP)}, tmp_path / "drafts"
    with Api() as wiki, Api() as other:
        with Proxy(tmp_path, policies) as proxy:
            for run, host in (("one", wiki), ("one", wiki), ("two", other)):
                proxy.agent("proxy", run=run).get(f"{host.url}/private?q=private")
            until(lambda: len(visits(proxy)) >= 2)
            assert visits(proxy) == [
                ("agent", "one", wiki.url, "allowed"),
                ("agent", "two", other.url, "allowed"),
            ]
            assert "private" not in proxy.admin.get("/v1/log").text
            # A read's body would stream past, if no rule needed it.
            for text, status in (("a", 200), (KEYS["jwt"], 403)):
                body = iter([b" " * 100_000, text.encode()])
                assert proxy.agent("proxy").post("/search", content=body).status_code == status
            learnt = proxy.cli("learn", "--run", "one", "--out", str(drafts))
            assert learnt.returncode == 0, learnt.stderr
        assert proxy.cli("test", str(drafts), "--all-rules").returncode == 0
        shutil.copy(drafts / "allowed-hosts.yaml", tmp_path / "policies")
        with Proxy(tmp_path, policies, "--unknown-hosts", "block") as proxy:
            agent = proxy.agent("proxy", run="three")
            assert httpx.codes.is_success(agent.post(f"{wiki.url}/pages", json={}).status_code)
            assert verdict(agent.get(f"{other.url}/")) == "blocked"
            assert verdict(agent.get(f"{wiki.url}/?q={KEYS['aws-key']}")) == "blocked"
            until(lambda: ("agent", "three", other.url, "blocked") in visits(proxy))
