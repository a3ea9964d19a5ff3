"""What passes through the two doors, and what must not."""

import asyncio
import gzip
import hashlib
import http.client
import socket
import ssl
import threading

import aiohttp
import httpx
import pytest
from aiohttp import web

from tests.support.proxy import Proxy, call_id, message, verdict
from tests.support.upstream import Api, Gate
from tests.support.waiting import until

POLICY = """
unmatched: {write: allow}
holds: {wait: 60s}
breaker: false
actions:
  chat: {match: POST /chat, effect: read}
  live: {match: GET /live, rules: [{block: "has(query.admin)"}]}
  slow: {match: POST /slow, rules: [{hold: true}]}
  forbidden: {match: POST /forbidden, rules: [{block: true}]}
"""
ARGS = ["--max-body", "1MiB"]


def raw_exchange(port, request):
    with socket.create_connection(("127.0.0.1", port), 10) as connection:
        connection.sendall(request)
        response = http.client.HTTPResponse(connection)
        response.begin()
        return response, response.read()


def raw_start(proxy, api, door, method, target):
    """The port, and a request's first two lines."""
    if door == "gateway":
        return proxy.port("gateway"), f"{method} /shop{target} HTTP/1.1\r\nHost: x\r\n".encode()
    line = f"{method} {api.url}{target} HTTP/1.1\r\nHost: 127.0.0.1:{api.port}\r\n"
    return proxy.port("proxy"), line.encode()


def test_an_allowed_call_and_its_reply_arrive_as_sent(api, proxy, door):
    content = gzip.compress(door.encode())
    reply_headers = [("set-cookie", "a=1"), ("X-odd", "1"), ("Set-Cookie", "b=2")]
    reply_headers += [("Content-Encoding", "gzip"), ("Location", "/elsewhere")]

    async def answer(request):
        api.requests[-1].body = await request.read()
        return web.Response(status=302, reason="Over There", headers=reply_headers, body=content)

    api.handlers["/a/b/~x"] = answer
    target = "/a%2Fb/%7Ex?q=a+b%20c&q=%2f&flag"
    sent = [
        ("x-lower", "1"),
        ("X-Twice", "a"),
        ("X-Twice", "b"),
        ("X-Text", "caf\xc3\xa9"),
        ("X-Latin", "caf\xe9"),
    ]
    sent += [("Content-Encoding", "gzip"), ("Content-Length", str(len(content)))]
    own = [
        ("Checkvalve-Agent", "a"),
        ("Checkvalve-Note", "x"),
        ("Proxy-Authorization", "Basic YTpi"),
    ]
    port, start = raw_start(proxy, api, door, "POST", target)
    head = "".join(f"{name}: {value}\r\n" for name, value in sent + own).encode("latin-1")
    response, body = raw_exchange(port, start + head + b"\r\n" + content)

    (seen,) = api.requests
    assert (seen.target, seen.body) == (target, content)
    assert seen.headers == [("Host", f"127.0.0.1:{api.port}"), *sent]
    assert (response.status, response.reason, body) == (302, "Over There", content)
    location = ("Location", "/shop/elsewhere" if door == "gateway" else "/elsewhere")
    assert response.getheaders()[:5] == [*reply_headers[:4], location]
    assert [name for name, _ in response.getheaders()[-2:]] == [
        "Checkvalve-Verdict",
        "Checkvalve-Call",
    ]


def test_no_cookie_is_kept_and_no_header_is_made_up(api, proxy, door):
    async def bare(request):
        request.transport.write(
            b"HTTP/1.1 200 OK\r\nSet-Cookie: a=1\r\nContent-Length: 2\r\n"
            b"Connection: close\r\n\r\nhi"
        )
        request.transport.close()
        return web.Response()

    api.handlers["/bare"] = bare
    port, start = raw_start(proxy, api, door, "GET", "/bare")
    for _ in range(2):
        response, _ = raw_exchange(port, start + b"\r\n")
    assert [name for name, _ in api.requests[1].headers] == ["Host"]
    assert not {"Date", "Server", "Content-Type"} & dict(response.getheaders()).keys()


def test_head_and_no_content(api, agent):
    api.records["/doc"] = {"a": 1}
    head = agent.head("/doc")
    assert (head.status_code, head.headers["Content-Length"], head.content) == (200, "8", b"")

    async def nothing(request):
        return web.Response(status=204)

    api.handlers["/gone"] = nothing
    assert [agent.delete("/gone").status_code for _ in "ab"] == [204, 204]
    assert len(api.writes) == 1


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_the_first_event_arrives_before_the_second_is_sent(api, agent, method):
    gate = Gate()

    async def stream(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b"data: one\n\n")
        await gate.passage()
        await response.write(b"data: two\n\n")
        return response

    api.handlers["/events"] = stream
    with agent.stream(method, "/events") as response:
        pieces = response.iter_raw()
        assert (verdict(response), next(pieces)) == ("allowed", b"data: one\n\n")
        gate.open()
        assert b"".join(pieces) == b"data: two\n\n"
    assert agent.request(method, "/events").content == b"data: one\n\ndata: two\n\n"
    assert len(api.requests) == (1 if method == "POST" else 2)


def test_a_reads_body_streams_to_the_upstream(api, agent):
    arrived = threading.Event()

    async def chat(request):
        first = await request.content.readany()
        arrived.set()
        return web.Response(body=first + await request.content.read())

    def body():
        yield b"one"
        assert arrived.wait(20)
        yield b"two"

    api.handlers["/chat"] = chat
    assert agent.post("/chat", content=body()).content == b"onetwo"


def test_an_upload_past_the_limit_passes_if_no_rule_reads_it_and_is_deduplicated(api, agent):
    uploads = [b"x" * 3_000_000 + end for end in (b"a", b"a", b"b")]
    replies = [agent.put("/blob", content=iter([upload])) for upload in uploads]
    assert list(map(verdict, replies)) == ["allowed", "replayed", "allowed"]
    assert [hashlib.sha256(seen.body).digest() for seen in api.effects] == [
        hashlib.sha256(upload).digest() for upload in uploads[1:]
    ]


def test_a_reply_too_large_to_keep_passes_and_its_retry_is_told_that_it_ran(api, agent):
    async def large(request):
        return web.Response(body=b"x" * 3_000_000)

    api.handlers["/report"] = large
    assert len(agent.post("/report").content) == 3_000_000
    retry = agent.post("/report")
    assert (retry.status_code, verdict(retry), len(api.requests)) == (424, "unverified", 1)
    assert message(retry).startswith("This call ran")


def test_a_reply_that_breaks_off_is_not_taken_for_whole(api, agent):
    async def breaks(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"half")
        await asyncio.sleep(0.05)
        request.transport.abort()
        return response

    api.handlers["/half"] = breaks
    with pytest.raises(httpx.TransportError):
        agent.post("/half")
    assert (verdict(agent.post("/half")), len(api.requests)) == ("unverified", 1)


def test_a_body_that_is_cut_short_is_not_sent(api, proxy, door):
    port, start = raw_start(proxy, api, door, "POST", "/cut")
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(start + b"Transfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n")
        proxy.agent(door).get("/meanwhile")
    proxy.agent(door).get("/after")
    assert api.writes == []


def test_expect_100_continue(api, proxy, door):
    port, start = raw_start(proxy, api, door, "POST", f"/expect/{door}")
    with socket.create_connection(("127.0.0.1", port), 10) as connection:
        connection.sendall(start + b"Expect: 100-continue\r\nContent-Length: 2\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 100")
        connection.sendall(b"hi")
        assert connection.recv(100).startswith(b"HTTP/1.1 200")
    assert api.effects[0].body == b"hi"


def test_an_upstream_that_is_down_is_unavailable_and_the_call_can_be_made_again(api, agent):
    api.go_down()
    try:
        down = agent.post("/things", json={})
    finally:
        api.listen()
    assert (down.status_code, verdict(down)) == (503, "unavailable")
    assert "connection refused" in message(down)
    assert verdict(agent.post("/things", json={})) == "allowed"


async def test_a_websocket_is_blocked_unless_an_action_allows_it(api, proxy, door):
    async def echo(request):
        socket = web.WebSocketResponse(protocols=["chat"])
        await socket.prepare(request)
        await socket.send_str((await socket.receive_str()).upper())
        await socket.send_bytes(await socket.receive_bytes())
        await socket.close(code=4001)
        return socket

    api.handlers["/live"] = api.handlers["/other"] = echo
    base = api.url if door == "proxy" else proxy.about["gateway"] + "/shop"
    async with aiohttp.ClientSession(proxy=proxy.about["proxy"] if door == "proxy" else None) as s:
        for path in ("/other", "/live?admin=1"):
            refused = await s.get(
                base + path, headers={"Upgrade": "websocket", "Connection": "Upgrade"}
            )
            assert (refused.status, refused.headers["Checkvalve-Verdict"]) == (403, "blocked")
            assert ("WebSocket" in await refused.text()) == (path == "/other")
        assert api.requests == []
        async with s.ws_connect(base + "/live", protocols=["chat"]) as live:
            await live.send_str("hi")
            await live.send_bytes(b"\x00")
            got = [live.protocol, await live.receive_str(), await live.receive_bytes()]
            assert [*got, (await live.receive()).data] == ["chat", "HI", b"\x00", 4001]


def own_ports(proxy):
    listening = proxy.processes()[0].net_connections()
    ports = {c.laddr.port for c in listening if c.status == "LISTEN"}
    (private,) = ports - {proxy.port(name) for name in ("proxy", "gateway", "admin")}
    return proxy.port("admin"), private


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "LOCALHOST", "127.1", "127.0.0.2"])
def test_the_proxy_reaches_neither_the_admin_port_nor_the_private_listener(api, proxy, host):
    for port in own_ports(proxy):
        for tunnel in (False, True):
            connection = http.client.HTTPConnection("127.0.0.1", proxy.port("proxy"), timeout=10)
            if tunnel:
                connection.set_tunnel(host, port)
            connection.request("GET", "/healthz" if tunnel else f"http://{host}:{port}/healthz")
            response = connection.getresponse()
            assert (response.status, b"Checkvalve's own" in response.read()) == (403, True)
            connection.close()


def test_the_gateway_reaches_nothing_but_its_apis(api, proxy):
    admin, private = own_ports(proxy)
    note = f'Checkvalve-Note: guess ["{api.url}", "", "", false]\r\n'
    for port, target in [
        (proxy.port("gateway"), f"http://127.0.0.1:{admin}/healthz"),
        (proxy.port("gateway"), "/healthz"),
        (proxy.port("gateway"), f"/shop@127.0.0.1:{admin}/healthz"),
        (private, "/shop/things"),
    ]:
        request = f"GET {target} HTTP/1.1\r\nHost: 127.0.0.1:{admin}\r\n{note}\r\n"
        assert raw_exchange(port, request.encode())[0].status in (400, 403)
    assert api.requests == []


def test_a_host_header_that_names_another_host_is_invalid(api, proxy):
    response = proxy.agent("proxy").get("/things", headers={"Host": "127.0.0.2"})
    assert (verdict(response), api.requests) == ("invalid", [])


@pytest.mark.parametrize("host", ["LocalHost", "localhost.", "127.1", "0x7f.0.0.1"])
def test_every_spelling_of_the_host_is_guarded(api, proxy, host):
    where = f"{host}:{api.port}"
    request = f"POST http://{where}/forbidden HTTP/1.1\r\nHost: {where}\r\n\r\n"
    assert raw_exchange(proxy.port("proxy"), request.encode())[0].status == 403
    assert api.requests == []


def test_other_hosts_pass_unchecked_and_undecrypted(proxy, upstream_tls):
    context, ca = upstream_tls
    only_their_ca = ssl.create_default_context(cafile=ca)
    with Api() as plain, Api(context) as secure:
        for other in (plain, secure):
            response = proxy.agent("proxy", verify=only_their_ca).post(other.url + "/forbidden")
            assert (response.status_code, verdict(response)) == (200, None)
            assert other.effects[0].header("Proxy-Authorization") is None


def test_https_and_http2_with_more_parked_calls_than_mitmproxy_would_allow(upstream_tls, tmp_path):
    context, ca = upstream_tls

    async def talk(proxy, api):
        trust = ssl.create_default_context(cafile=proxy.home / "ca.pem")
        trust.verify_flags |= ssl.VERIFY_X509_STRICT  # Python 3.13's default
        options = {"proxy": proxy.about["proxy"], "verify": trust, "trust_env": False}
        async with httpx.AsyncClient(base_url=api.url, http2=True, timeout=30, **options) as agent:
            replies = [await agent.post("/things", json={}) for _ in "ab"]
            assert [(r.http_version, verdict(r)) for r in replies] == [
                ("HTTP/2", "allowed"),
                ("HTTP/2", "replayed"),
            ]

            async def pieces():
                for piece in (b'{"no": ', b'"length"}'):
                    yield piece

            await agent.post("/things", content=pieces())
            await agent.get("/things")
            assert api.effects[-1].body == b'{"no": "length"}'
            assert api.requests[-1].header("Transfer-Encoding") is None
            grpc = await agent.post("/a.B/C", headers={"Content-Type": "application/grpc+proto"})
            assert (grpc.headers["grpc-status"], "gRPC" in grpc.headers["grpc-message"]) == (
                "7",
                True,
            )
            parked = [asyncio.create_task(agent.post("/slow", json={"n": n})) for n in range(12)]
            await asyncio.to_thread(until, lambda: len(proxy.queue()) == 12)
            for item in proxy.queue():
                proxy.decide("approve", item["id"])
            assert {r.status_code for r in await asyncio.gather(*parked)} == {200}

    with (
        Api(context) as api,
        Proxy(tmp_path, {"shop": (api.url, POLICY)}, "--upstream-ca", ca) as proxy,
    ):
        asyncio.run(talk(proxy, api))
        assert len(api.effects) == 14
        assert api.effects[0].header("Host") == f"127.0.0.1:{api.port}"
        plain = proxy.agent("proxy").post(api.url.replace("https", "http") + "/things")
        assert verdict(plain) == "blocked"


def test_an_upstreams_certificate_is_verified(upstream_tls, tmp_path):
    with Api(upstream_tls[0]) as api, Proxy(tmp_path, {"shop": (api.url, POLICY)}) as proxy:
        for door in ("gateway", "proxy"):
            response = proxy.agent(door).post("/things", json={})
            assert verdict(response) == "unavailable"
            assert "certificate is not trusted" in message(response)
        assert api.requests == []


def test_base_paths_and_a_replaced_upstream(api, tmp_path):
    with Api() as named:
        policies = {
            "v1": (f"{api.url}/v1", POLICY),
            "inner": (f"{api.url}/v1/inner", "unmatched: {write: block}"),
            "moved": (f"{named.url}/old", POLICY),
        }
        with Proxy(tmp_path, policies, "--upstream", f"moved={api.url}/new") as proxy:
            for door in ("gateway", "proxy"):
                agent = proxy.agent(door, api="v1")
                verdicts = [verdict(agent.post(p)) for p in ("/forbidden", "/inner/x", "/fine")]
                assert verdicts == ["blocked", "blocked", "allowed"]
                assert call_id(proxy.agent(door, api="moved").post("/fine"))
            escape = b"POST /v1/../outside HTTP/1.1\r\nHost: x\r\n\r\n"
            assert raw_exchange(proxy.port("gateway"), escape)[0].status == 400
        assert [seen.target for seen in api.requests] == ["/v1/fine", "/new/fine"] * 2
        assert named.requests == []
