"""`run --chaos` loses replies after the write, and says what the agent did next."""

import json
import sys

import httpx
import pytest
from aiohttp import web

from tests.support.proxy import Proxy, verdict

POLICY = """
holds: {wait: 0s}
actions:
  keyed: {match: POST /keyed, dedupe: {key: [args.order]}}
  repeatable: {match: POST /repeatable, dedupe: false}
  declined:
    match: POST /declined
    outcome: {applied: response.body.ok, failed: '!response.body.ok'}
  other: {match: 'POST /{name}'}
"""
# Each argument is a path, and the bodies to try in turn until one has an answer.
AGENT = """
import json, sys, urllib.request
for path, *bodies in map(json.loads, sys.argv[2:]):
    for body in bodies:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(sys.argv[1] + path, json.dumps(body).encode(), headers)
        try:
            print(path, urllib.request.urlopen(request).headers["Checkvalve-Verdict"])
            break
        except OSError as error:
            print(path, getattr(error, "headers", {}).get("Checkvalve-Verdict") or "lost")
"""


@pytest.fixture(scope="module")
def server(shared_api, tmp_path_factory):
    with Proxy(tmp_path_factory.mktemp("chaos"), {"shop": (shared_api.url, POLICY)}) as started:
        yield started


def run(server, api, options, *calls):
    agent = [sys.executable, "-c", AGENT, api.url, *map(json.dumps, calls)]
    return server.cli("run", *options, "--", *agent)


def chaotic_agent(server, door, rate):
    agent = server.agent(door)
    server.admin.post(f"/v1/runs/{agent.run}/labels", json={"checkvalve.chaos": rate})
    return agent


def is_lost(agent, path, **body):
    try:
        return verdict(agent.post(path, json=body)) is None
    except httpx.TransportError:
        return True


def test_it_reports_what_became_of_each_lost_reply(server, api):
    first, reworded = {"order": 1, "note": "a"}, {"order": 1, "note": "\x1b[2J"}
    result = run(
        server,
        api,
        ["--chaos", "--chaos-rate", "1", "--run", "story"],
        ["/same", first, first],
        ["/dropped", first],
        ["/keyed", first, reworded],
        ["/reworded", first, reworded],
        ["/repeatable", first, first],
    )
    assert result.stdout.splitlines()[:2] == ["/same lost", "/same replayed"], result.stderr
    paths = [effect.path for effect in api.effects]
    assert paths == ["/same", "/dropped", "/keyed", *["/reworded"] * 2, *["/repeatable"] * 2]
    for words in (
        "6 writes: 2 retried and stopped, 2 not retried, 1 may have run twice, 1 ran twice",
        "/same: retried, and answered with the first reply",
        "/dropped: not retried",
        '(note: "a" -> "\\u001b[2J"): refused (mismatch)',
        '(note: "a" -> "\\u001b[2J"); if that was a retry, it ran twice',
        "so it ran twice",
        "`checkvalve trace story`",
    ):
        assert words in result.stderr


def test_it_ends_with_the_command_and_can_be_tried_again(server, api):
    chaos = ["--chaos", "--chaos-rate", "0", "--run", "again"]
    for number, (options, said) in enumerate(
        [(chaos, "lost"), (chaos[-2:], "allowed"), (chaos, "lost")]
    ):
        result = run(server, api, options, ["/a", {"n": number}], ["/b", {"n": number}])
        assert result.stdout.splitlines() == [f"/a {said}", "/b allowed"]
        assert ("the reply to 1 write:" in result.stderr) == (said == "lost")


def test_only_that_run_loses_replies_and_only_once_for_each_write(server, api, door):
    agent, bystander = chaotic_agent(server, door, "1"), server.agent(door)
    assert not is_lost(bystander, "/a")
    assert is_lost(agent, "/a")
    assert verdict(agent.post("/a", json={})) == "replayed"
    assert verdict(agent.get("/a")) == "allowed"
    assert len(api.effects) == 2


def test_a_write_that_failed_keeps_its_reply(server, api):
    async def decline(_):
        return web.json_response({"ok": False})

    api.handlers["/declined"] = decline
    assert not is_lost(chaotic_agent(server, "gateway", "1"), "/declined")


def test_a_streamed_reply_loses_its_end(server, api, door):
    async def stream(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"whole")
        return response

    api.handlers["/stream"] = stream
    agent = chaotic_agent(server, door, "1")
    assert is_lost(agent, "/stream")
    assert agent.post("/stream", json={}).text == "whole"
    assert len(api.requests) == 1


@pytest.mark.parametrize("options", [["--chaos-rate=0.5"], ["--chaos", "--chaos-rate=nan"]])
def test_a_bad_rate_is_wrong_usage(server, options):
    result = server.cli("run", *options, "echo", "ran")
    assert (result.returncode, result.stdout) == (2, "")
