import base64
import json
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from checkvalve.launch import environment
from tests.support.proxy import Proxy, clean_environment
from tests.support.stores import events
from tests.support.upstream import Api

NODE = Path(__file__).parents[2] / "node"
POLICY = """
    dialect: stripe
    unmatched: {read: allow, write: allow}
    holds: {wait: 0s}
    actions:
      refund:
        match: POST /v1/refunds
        rules:
          - {block: args.charge == 'blocked', reason: Not this charge.}
          - {hold: args.charge == 'held', reason: Not this charge.}
"""
# `attempt` prints a client's answer or error; `got` is http.get as a promise.
PRELUDE = """
    import http from "node:http";
    import https from "node:https";
    import net from "node:net";
    import tls from "node:tls";
    import * as undici from "undici";
    const url = process.argv[1];
    const client = url?.startsWith("https") ? https : http;
    const attempt = (work) => work.then(console.log, (e) => console.log(`${e.cause ?? e}`));
    const got = (...args) => new Promise((ok, fail) => client.get(...args, ok).on("error", fail))
      .then(async (reply) => (await reply.toArray()).join(""));
"""


@pytest.fixture(scope="module")
def servers(upstream_tls, tmp_path_factory):
    context, ca = upstream_tls
    with Api() as plain, Api(context) as secure:
        policies = {"http": (plain.url, POLICY), "https": (secure.url, POLICY)}
        with Proxy(tmp_path_factory.mktemp("node"), policies, "--upstream-ca", ca) as proxy:
            yield proxy, {"http": plain, "https": secure}


@pytest.fixture(params=["http", "https"])
def api(request, servers):
    api = servers[1][request.param]
    api.reset()
    api.records["/"] = "hello"
    return api


@pytest.fixture
def node(servers, tmp_path):
    """Runs a script with the environment of `run`, and gives the lines that it printed."""
    proxy = servers[0]

    def run(script, *args, address=proxy.about["proxy"], agent="tester", token="", **inherited):
        env = environment.agent_environment(
            clean_environment(tmp_path, **inherited),
            *(address, agent, tmp_path.name, proxy.home / "ca.pem", []),
            token=token,
        )
        command = ["node", "--input-type=module", "-e", PRELUDE + script, *map(str, args)]
        result = subprocess.run(
            command, env=env, cwd=NODE, capture_output=True, text=True, timeout=60, check=False
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines()

    run.calls = lambda: list({e["call"]: e for e in events(proxy, tmp_path.name)}.values())
    return run


def test_every_way_to_a_connection_is_guarded(node, api):
    script = """
        import { get } from "node:http";
        import { get as getSecure } from "node:https";
        import { Worker } from "node:worker_threads";
        const { port, hostname } = new URL(url);
        const one = new client.Agent({ keepAlive: true, maxSockets: 1 });
        await Promise.all([1, 2, 3].map(() => got(url, { agent: one })));
        await got(url, { agent: false });
        const connect = client === http ? net.connect : tls.connect;
        await got(url, { createConnection: () => connect(port, hostname) });
        await new Promise((ok) => (client === http ? get : getSecure)(url, (r) => ok(r.resume())));
        await (await new undici.Client(url).request({ method: "GET", path: "/" })).body.text();
        await (await undici.fetch(url, { dispatcher: new undici.EnvHttpProxyAgent() })).text();
        new Worker(`fetch("${url}").then((reply) => reply.text())`, { eval: true });
    """
    node(script, api.url)
    assert [call["agent"] for call in node.calls()] == ["tester"] * 9
    assert len(api.requests) == 9


def test_commonjs_and_http2(node, servers):
    script = """
        import { execFileSync } from "node:child_process";
        execFileSync(process.execPath, ["-e", `
          const session = require("http2").connect("${url}");
          session.request({ ":path": "/" }).resume().on("end", () => session.close());
          require("https").get("${url}", (reply) => reply.resume());
        `]);
    """
    node(script, servers[1]["https"].url)
    assert [call["verdict"] for call in node.calls()] == ["allowed"] * 2


def test_large_bodies_arrive_whole(node, api):
    api.records["/big"] = "x" * 3_000_000
    script = """
        await (await fetch(url, { method: "POST", body: Buffer.alloc(3e6, "y") })).text();
        console.log((await (await fetch(url + "/big")).json()).length);
        console.log(JSON.parse(await got(url + "/big")).length);
    """
    assert node(script, api.url) == ["3000000"] * 2
    assert [seen.body for seen in api.effects] == [b"y" * 3_000_000]


def test_timeouts_and_aborts_still_work(node, api):
    gates = [api.gate_next("before", method="GET") for _ in range(2)]
    script = """
        const request = client.get(url, { timeout: 300 }).on("error", () => {});
        await new Promise((ok) => request.on("timeout", ok));
        request.destroy();
        await attempt(got(url, { signal: AbortSignal.timeout(300) }));
    """
    (line,) = node(script, api.url)
    for gate in gates:
        gate.open()
    assert "TimeoutError" in line


def test_a_host_that_no_policy_names_keeps_its_own_certificate(node, upstream_tls):
    context, ca = upstream_tls
    script = """
        import { readFileSync } from "node:fs";
        await attempt(got(url, { ca: readFileSync(process.argv[2]) }));
        await attempt(got(url));
    """
    with Api(context) as other:
        trusted, untrusted = node(script, other.url, ca)
    assert "no such record" in trusted and "certificate" in untrusted


def test_unix_sockets_and_other_protocols_are_left_alone(node):
    script = """
        import { mkdtempSync, rmdirSync } from "node:fs";
        const folder = mkdtempSync("/tmp/node-"), socketPath = folder + "/s";
        const local = http.createServer((_, reply) => reply.end("unix")).listen(socketPath);
        await attempt(got({ socketPath, agent: false }));
        const dispatcher = new undici.Agent({ connect: { socketPath } });
        const { body } = await undici.request("http://localhost", { dispatcher });
        await attempt(body.text());
        local.close(() => rmdirSync(folder));
        const database = net.createServer((peer) => peer.end("tcp")).listen(0, "127.0.0.1");
        await new Promise((ok) => database.on("listening", ok));
        await attempt(net.connect(database.address().port, "127.0.0.1").toArray().then(String));
        database.close();
    """
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert node(script, address=down) == ["unix", "unix", "tcp"]


def test_nothing_goes_direct_when_the_proxy_is_down(node, api):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = f"http://127.0.0.1:{closed.getsockname()[1]}"
        lines = node("await attempt(fetch(url)); await attempt(got(url));", api.url, address=down)
    assert ["ECONNREFUSED" in line for line in lines] == [True, True]
    assert api.requests == []


def test_nothing_goes_direct_when_the_proxy_variable_is_lost(node, api):
    script = """
        import { execFileSync } from "node:child_process";
        delete process.env.HTTPS_PROXY;
        const child = `fetch("${url}").catch((error) => console.log(error.cause.message))`;
        execFileSync(process.execPath, ["-e", child], { stdio: "inherit" });
    """
    assert node(script, api.url) == ["checkvalve: HTTPS_PROXY no longer names the proxy"]
    assert api.requests == []


def test_a_socket_that_the_client_opened_itself_carries_nothing(node, api):
    script = """
        const { port, hostname } = new URL(url);
        const open = (done) => setImmediate(() => {
          const socket = (client === http ? net : tls).connect(port, hostname);
          socket.once("connect", () => done(null, socket));
        });
        await attempt(got(url, { createConnection: (_, done) => void open(done) }));
        const dispatcher = new undici.Agent({ connect: (_, done) => open(done) });
        await attempt(undici.request(url, { dispatcher }));
    """
    assert ["goes round the proxy" in line for line in node(script, api.url)] == [True, True]
    assert api.requests == []


def test_the_name_and_the_password_reach_the_proxy(node, tmp_path, pool):
    def refuse_one(listener):
        with listener.accept()[0] as peer:
            head = peer.recv(4096)
            peer.sendall(b"HTTP/1.1 407 Who\r\n\r\n")
        return head.decode()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        head = pool.submit(refuse_one, listener)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        script = "await attempt(fetch('http://[::1]:8420'));"
        (line,) = node(script, address=address, agent="a@b/c", token="p:w%d")
    login = base64.b64encode(f"a@b/c+{tmp_path.name}:p:w%d".encode()).decode()
    assert head.result().startswith("CONNECT [::1]:8420 HTTP/1.1\r\n")
    assert f"Proxy-Authorization: Basic {login}\r\n" in head.result()
    assert "the proxy answered HTTP/1.1 407" in line


def test_own_options_stay_and_the_shim_may_lie_anywhere(node, servers, tmp_path, monkeypatch):
    shims = shutil.copytree(environment.SHIMS, tmp_path / 'a "b" \\c')
    monkeypatch.setattr(environment, "SHIMS", shims)
    (tmp_path / "own.cjs").write_text("console.log('own')")
    own = f"--require {tmp_path / 'own.cjs'}"
    assert node("await got(url);", servers[1]["http"].url, NODE_OPTIONS=own) == ["own"]
    assert len(node.calls()) == 1


def test_stripe_raises_a_refusal_as_its_own_error_and_does_not_retry(node, api):
    script = """
        import channels from "node:diagnostics_channel";
        import Stripe from "stripe";
        const { hostname: host, port, protocol } = new URL(url);
        const options = { host, port, protocol: protocol.slice(0, -1), maxNetworkRetries: 2 };
        const stripe = new Stripe("sk_test_" + port, options);
        let sent = 0;
        channels.subscribe("http.client.response.finish", () => sent++);
        for (const charge of ["blocked", "held"]) {
          await stripe.refunds.create({ charge }).catch((error) => {
            const own = error instanceof Stripe.errors.StripeError;
            console.log(JSON.stringify([own, error.statusCode, error.code, sent, error.message]));
          });
        }
    """
    blocked, held = map(json.loads, node(script, api.url))
    assert (blocked[:4], held[:4]) == ([True, 403, "blocked", 1], [True, 428, "held", 2])
    assert "the policy forbids it. Not this charge." in blocked[4]
    assert "held for review. Not this charge." in held[4]
    assert api.requests == []
