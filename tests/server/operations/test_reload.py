"""Edits of the policy under a server with two workers."""

import http.client
import json
import os
import signal
import socket
import sys
import uuid

import pytest
from prometheus_client.parser import text_string_to_metric_families

from checkvalve.server.process.policy_files import PolicyFiles
from checkvalve.settings import Settings
from tests.support.proxy import Proxy, verdict
from tests.support.upstream import Api
from tests.support.waiting import until


def rules(most):
    return f"actions:\n  pay:\n    match: POST /pay\n    rules: [{{block: args.n > {most}}}]\n"


def policy(name, api, most):
    return f"version: 1\napi: {name}\nupstream: {api.url}\nloops: false\n{rules(most)}"


@pytest.fixture(scope="module")
def proxy(shared_api, tmp_path_factory):
    policies = {"shop": (shared_api.url, rules(1))}
    with Proxy(tmp_path_factory.mktemp("reload"), policies, "--workers=2") as server:
        server.file = server.folder / "policies" / "shop.yaml"
        yield server


def about(proxy):
    return proxy.admin.get("/v1/server").raise_for_status().json()


def reloaded(proxy, before):
    return until(lambda: (now := about(proxy))["policy"] != before["policy"] and now)


def pay(proxy, n, door="gateway", api="shop"):
    with proxy.agent(door, api=api) as agent:
        return verdict(agent.post("/pay", json={"n": n, "id": uuid.uuid4().hex}))


def metric(proxy, name, **labels):
    text = proxy.admin.get("/metrics").raise_for_status().text
    samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def test_an_edit_reaches_every_worker_the_log_and_a_run_that_follows_at_once(proxy, api):
    before = about(proxy)
    assert pay(proxy, 2) == "blocked"
    proxy.file.write_text(policy("shop", api, 2))
    after = about(proxy)

    assert after["policy"] != before["policy"] and after["reload_error"] is None
    assert {pay(proxy, 2, door) for door in ("gateway", "proxy") * 8} == {"allowed"}
    assert pay(proxy, 3) == "blocked" and len(api.effects) == 16
    assert proxy.cli("run", "--policies", proxy.file, "--", "true").returncode == 0
    assert f"policy {after['policy']} is in force" in proxy.log
    events = map(json.loads, proxy.admin.get("/v1/log").text.splitlines())
    (event,) = (event for event in events if event["kind"] == "reloaded")
    assert (event["policy"], event["previous"]) == (after["policy"], before["policy"])
    assert proxy.cli("log", "verify").returncode == 0


def test_one_broken_file_keeps_all_of_the_last_good_policy(proxy, api):
    before, good = about(proxy), proxy.file.read_text()
    broken = proxy.file.with_name("broken.yaml")
    broken.write_text("version: 1\napi: other\nupstream: http://127.0.0.1:1\nactoins: {}\n")
    proxy.file.write_text(policy("shop", api, 1000))

    failed = until(lambda: (now := about(proxy))["reload_error"] and now)
    assert "broken.yaml:4:1" in failed["reload_error"] and "broken.yaml:4:1" in proxy.log
    assert (failed["policy"], failed["options"]) == (before["policy"], before["options"])
    assert {pay(proxy, 999) for _ in range(8)} == {"blocked"}
    assert metric(proxy, "checkvalve_reload_failing") == 1

    proxy.file.write_text(good)
    broken.unlink()
    proxy.process.send_signal(signal.SIGHUP)
    until(lambda: about(proxy)["reload_error"] is None)
    assert about(proxy)["policy"] == before["policy"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells of a file's writers")
def test_the_valid_first_half_of_a_file_is_not_taken(proxy, api):
    before = about(proxy)
    half, _, rest = policy("shop", api, 3).partition("    rules")
    with proxy.file.open("w") as file:
        print(half, end="", file=file, flush=True)
        assert "still being written" in until(lambda: about(proxy)["reload_error"])
        assert pay(proxy, 999) == "blocked"
        file.write("    rules" + rest)
    reloaded(proxy, before)
    assert (pay(proxy, 3), pay(proxy, 4)) == ("allowed", "blocked")


def test_a_host_is_guarded_from_its_file_on_also_after_restarts_and_until_it_is_removed(proxy):
    file = proxy.file.with_name("bank.yml")
    with Api() as bank, socket.create_connection(("127.0.0.1", proxy.port("proxy")), 20) as tunnel:
        proxy.upstreams["bank"] = bank.url
        for request in (f"CONNECT 127.0.0.1:{bank.port}", "POST /pay"):
            tunnel.sendall(f"{request} HTTP/1.1\r\nHost: x\r\nContent-Length: 0\r\n\r\n".encode())
            reply = http.client.HTTPResponse(tunnel)
            reply.begin()
            assert reply.status == 200 and reply.read(reply.length or 0) is not None

        before = about(proxy)
        file.write_text(policy("bank", bank, 1))
        guarded = reloaded(proxy, before)
        assert tunnel.recv(1) == b""
        assert {pay(proxy, 5, "proxy", "bank") for _ in range(6)} == {"blocked"}

        calls = metric(proxy, "checkvalve_calls_total")
        for child in proxy.processes()[1:]:
            child.kill()
        until(lambda: metric(proxy, "checkvalve_restarts_total") == 3)
        assert metric(proxy, "checkvalve_calls_total") == calls
        assert {pay(proxy, 5, "proxy", "bank") for _ in range(6)} == {"blocked"}
        assert len(bank.effects) == 1

        file.unlink()
        assert list(reloaded(proxy, guarded)["apis"]) == ["shop"]
        assert pay(proxy, 5, "proxy", "bank") is None and len(bank.effects) == 2


def test_metrics_add_up_over_the_workers(proxy, api, pool):
    labels = {"api": "shop", "action": "pay", "verdict": "blocked"}
    before = metric(proxy, "checkvalve_calls_total", **labels)
    assert set(pool.map(lambda _: pay(proxy, 999), range(40))) == {"blocked"}
    until(lambda: metric(proxy, "checkvalve_calls_total", **labels) == before + 40)


async def test_renames_and_swapped_links_are_seen_and_a_mere_touch_is_not(tmp_path):
    for version in "12":
        (tmp_path / f"..{version}").mkdir()
        (tmp_path / f"..{version}" / "a.yaml").write_text(version)
    (tmp_path / "..data").symlink_to("..1")  # as Kubernetes mounts a ConfigMap
    (tmp_path / "a.yaml").symlink_to("..data/a.yaml")
    files = PolicyFiles(Settings([str(tmp_path)]))

    async def contents():
        return [source.content for source in (await files.read()).sources]

    first = await files.read()
    os.utime(tmp_path / "a.yaml")
    (tmp_path / ".a.yaml.swp").write_text("an editor's")
    assert await files.read() == first
    (tmp_path / "..new").symlink_to("..2")
    (tmp_path / "..new").replace(tmp_path / "..data")
    assert await contents() == [b"2"]
    (tmp_path / "a.yaml").rename(tmp_path / "a.yaml~")
    assert "holds no policy" in (await files.read()).problem
    (tmp_path / "a.yaml").write_text("3")
    assert await contents() == [b"3"]
