import contextlib
import re
import sys
from pathlib import Path

import pytest
from aiohttp import web

from checkvalve.launch.clients import CLIENTS
from tests.support.proxy import Proxy
from tests.support.stores import events
from tests.support.upstream import Api

ROOT = Path(__file__).parents[3]
APIS = [(verdict, scheme) for verdict in ("allow", "block") for scheme in ("http", "https")]


async def answer_mcp(request):
    message = await request.json() if request.method == "POST" else {}
    if "id" not in message:
        return web.Response(status=202 if message else 405)
    result = {
        "initialize": {
            "protocolVersion": "2025-06-18",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "upstream", "version": "1"},
        },
        "tools/list": {"tools": [{"name": "probe", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [{"type": "text", "text": "from-upstream"}]},
    }[message["method"]]
    return web.json_response({"jsonrpc": "2.0", "id": message["id"], "result": result})


async def answer_json(request):
    return web.json_response({"ok": True, "id": "from-upstream", "TableNames": ["from-upstream"]})


async def answer_git(request):
    return web.Response(text=f"{'1' * 40}\trefs/heads/from-upstream\n")


PATHS = {
    **dict.fromkeys(["/", "/v1/balance", "/users/probe", "/auth.test"], answer_json),
    **dict.fromkeys(["/models/m", "/v1/models/m"], answer_json),
    "/mcp": answer_mcp,
    "/probe.git/info/refs": answer_git,
}


@pytest.fixture(scope="module")
def guarded(upstream_tls, tmp_path_factory):
    context, ca = upstream_tls
    with contextlib.ExitStack() as stack:
        apis, policies = {}, {}
        for verdict, scheme in APIS:
            name = f"{verdict}_{scheme}"
            apis[name] = stack.enter_context(Api(context if scheme == "https" else None))
            policies[name] = apis[name].url, f"unmatched: {{read: {verdict}, write: {verdict}}}"
        folder = tmp_path_factory.mktemp("clients")
        yield stack.enter_context(Proxy(folder, policies, "--upstream-ca", ca)), apis


@pytest.mark.parametrize("client", CLIENTS, ids=lambda client: client.label)
def test_each_client_is_guarded_under_its_name(guarded, client):
    proxy, apis = guarded
    for api in apis.values():
        api.reset()
        api.handlers = PATHS
    run = re.sub(r"\W+", "-", client.label)
    program = sys.executable if client.runtime == "python" else client.runtime
    command = client.command(program, [api.url for api in apis.values()])
    result = proxy.cli(
        *("run", "--agent", f"agent-{run}", "--run", run, "--", *command),
        cwd=ROOT / "tests/node",
        NO_PROXY="127.0.0.1",
        AWS_EC2_METADATA_DISABLED="true",
    )

    assert result.stdout.count("from-upstream") >= 2, result.stdout + result.stderr
    logged = [event for event in events(proxy, run) if "verdict" in event]
    assert {event["agent"] for event in logged} == {f"agent-{run}"}
    for name, api in apis.items():
        calls = {event["call"]: event["verdict"] for event in logged if event["api"] == name}
        verdicts = list(calls.values())
        assert not any(seen.header("Proxy-Authorization") for seen in api.requests)
        # An MCP session's stream, which the client drops as it leaves, may miss the log.
        arrived = [seen for seen in api.requests if (seen.method, seen.path) != ("GET", "/mcp")]
        assert len(arrived) <= verdicts.count("allowed") <= len(api.requests)
        if name.startswith("allow"):
            assert set(verdicts) == {"allowed"}
        else:
            assert verdicts.count("blocked") == 1
            assert {seen.path for seen in arrived} <= {"/mcp"}  # the handshake always passes


def test_the_manual_shows_this_table():
    rows = [f"| {client.label} | {client.needs} |" for client in CLIENTS]
    table = "\n".join(["| client | needs |", "|---|---|", *rows])
    assert f"\n\n{table}\n\n" in (ROOT / "docs/clients.md").read_text()
