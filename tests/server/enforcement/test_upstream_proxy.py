"""`--upstream-proxy` and client certificates."""

import base64
import contextlib
import select
import socket
import socketserver
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import httpx
import pytest
import trustme

from checkvalve.core.errors import UsageError
from checkvalve.core.proxies import Proxies
from tests.support.ports import free_port
from tests.support.proxy import ANY_PORTS, Proxy, checkvalve, message, verdict
from tests.support.upstream import Api
from tests.support.waiting import until

LOGIN = "Basic " + base64.b64encode("ann:p@ss/wörd".encode()).decode()
POLICY = """
holds: {wait: 0s}
resources: {thing: {read: "GET /things/{id}"}}
actions:
  change: {match: "PUT /things/{id}", state: {thing: thing(path.id)}}
  order: {match: POST /orders}
"""


class Company(socketserver.ThreadingTCPServer):
    """A proxy that wants a login. `seen` has the method and the port of each request."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", free_port()), _Forwarding)
        self.seen, self.answer = [], None
        self.url = f"http://ann:p%40ss/w%C3%B6rd@127.0.0.1:{self.server_address[1]}"


class _Forwarding(socketserver.StreamRequestHandler):
    rbufsize = 0

    def handle(self):
        first, *lines = iter(lambda: self.rfile.readline().decode().rstrip(), "")
        method, target, _ = first.split()
        url = urlsplit(f"//{target}" if method == "CONNECT" else target)
        self.server.seen.append((method, url.port))
        status = self.server.answer or (0 if f"Proxy-Authorization: {LOGIN}" in lines else 407)
        if status:
            if status != "drop":
                self.wfile.write(b"HTTP/1.1 %d No\r\nContent-Length: 0\r\n\r\n" % status)
            return
        with socket.create_connection(("127.0.0.1", url.port)) as far, contextlib.suppress(OSError):
            if method == "CONNECT":
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                kept = [line for line in lines if not line.startswith(("Proxy-", "Connection"))]
                head = [f"{method} {url.path} HTTP/1.1", *kept, "Connection: close", "", ""]
                far.sendall("\r\n".join(head).encode())
            ends = {far: self.request, self.request: far}
            while piece := (source := select.select(list(ends), [], [])[0][0]).recv(2**16):
                ends[source].sendall(piece)


class _Counting(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.effects.append(self.path)
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass


class Bank(ThreadingHTTPServer):
    """It wants a client certificate. Unlike asyncio's TLS, it says so when it rejects one."""

    def __init__(self, server_pem, clients):
        super().__init__(("127.0.0.1", free_port()), _Counting)
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(server_pem)
        self.tls.verify_mode = ssl.CERT_REQUIRED
        clients.configure_trust(self.tls)
        self.effects, self.url = [], f"https://127.0.0.1:{self.server_port}"

    def finish_request(self, request, address):
        with request.dup() as plain:
            try:
                with self.tls.wrap_socket(request, server_side=True) as secure:
                    super().finish_request(secure, address)
            except ssl.SSLError:
                while plain.recv(2**16):  # closing with unread bytes would lose the alert
                    pass


@contextlib.contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    with server:
        yield server
        server.shutdown()


def certificate(authority, folder, name):
    made = authority.issue_cert("agent.example")
    made.cert_chain_pems[0].write_to_path(folder / f"{name}.pem")
    made.private_key_pem.write_to_path(folder / f"{name}.key")
    return f"credentials: {{certificate: {{cert: ../{name}.pem, key: ../{name}.key}}}}{POLICY}"


@pytest.fixture(scope="module")
def network(upstream_tls, tmp_path_factory):
    (context, ca), folder, clients = upstream_tls, tmp_path_factory.mktemp("company"), trustme.CA()
    with contextlib.ExitStack() as stack:
        company = stack.enter_context(serving(Company()))
        bank = stack.enter_context(serving(Bank(ca.with_name("server.pem"), clients)))
        kinds = {"http": None, "https": context, "other-http": None, "other-https": context}
        apis = {name: stack.enter_context(Api(tls)) for name, tls in kinds.items()}
        apis["hook"] = stack.enter_context(Api())
        policies = {name: (apis[name].url, POLICY) for name in ("http", "https")}
        policies["known"] = f"{bank.url}/known", certificate(clients, folder, "known")
        policies["strange"] = f"{bank.url}/strange", certificate(trustme.CA(), folder, "strange")
        policies["none"] = f"{bank.url}/none", POLICY
        options = "--upstream-proxy", company.url, "--upstream-ca", ca, "--notify", apis["hook"].url
        yield stack.enter_context(Proxy(folder, policies, *options)), company, apis, bank


@pytest.fixture
def company(network):
    network[1].seen.clear()
    yield network[1]
    network[1].answer = None


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_guarded_calls_and_own_reads_go_through_it(network, company, scheme, door):
    proxy, _, apis, _ = network
    (api := apis[scheme]).reset()
    assert verdict(proxy.agent(door, api=scheme).put("/things/1", json={})) == "allowed"
    assert [seen.method for seen in api.requests] == ["GET", "PUT"]
    assert not any(seen.header("Proxy-Authorization") for seen in api.requests)
    if scheme == "http":
        assert company.seen == [("GET", api.port), ("PUT", api.port)]
    assert all(port == api.port for _, port in company.seen)


def test_so_do_notifications(network, company):
    proxy, _, apis, _ = network
    assert verdict(proxy.agent(api="http").post("/unnamed")) == "held"
    until(lambda: apis["hook"].effects)
    assert ("POST", apis["hook"].port) in company.seen


@pytest.mark.parametrize(("scheme", "method"), [("http", "POST"), ("https", "CONNECT")])
def test_so_do_hosts_that_no_policy_names(network, company, upstream_tls, scheme, method):
    proxy, _, apis, _ = network
    other, trust = apis[f"other-{scheme}"], ssl.create_default_context(cafile=upstream_tls[1])

    def post():
        return httpx.post(f"{other.url}/x", proxy=proxy.about["proxy"], verify=trust)

    assert post().json() == {"effect": 1}
    assert company.seen == [(method, other.port)]
    company.answer = 403
    with pytest.raises(httpx.HTTPError):
        post().raise_for_status()
    assert len(other.effects) == 1
    assert scheme == "http" or until(lambda: "refused HTTP CONNECT request: 403" in proxy.log)


@pytest.mark.parametrize(
    ("api", "answer", "cause"),
    [
        ("http", 407, "refused with 407, so check the login"),
        ("known", 407, "refused with 407, so check the login"),
        ("known", 502, "refused with 502"),
        ("known", "drop", "through the upstream proxy"),
    ],
)
def test_a_proxy_that_refuses_has_sent_nothing(network, company, api, answer, cause):
    agent, company.answer = network[0].agent(api=api), answer
    refused = agent.post("/orders")
    assert verdict(refused) == "unavailable" and cause in message(refused)
    assert "p%40ss" not in refused.text + network[0].log
    company.answer = None
    assert verdict(agent.post("/orders")) == "allowed"


def test_a_client_certificate_is_only_for_its_api(network, company):
    proxy, _, _, bank = network
    bank.effects.clear()
    assert verdict(proxy.agent(api="known").post("/orders")) == "allowed"
    for api, alert in ("strange", "unknown ca"), ("none", "certificate required"):
        refused = proxy.agent(api=api).post("/orders")
        assert verdict(refused) == "unavailable"
        assert f"wants a client certificate that it trusts ({alert})" in message(refused)
    assert bank.effects == ["/known/orders"]
    assert company.seen == [("CONNECT", bank.server_port)] * 3


def test_a_certificate_that_cannot_be_used_stops_the_start(home, tmp_path):
    credentials = "credentials: {certificate: {cert: a.yaml, key: gone.key}}"
    policy = tmp_path / "a.yaml"
    policy.write_text(f"version: 1\napi: a\nupstream: https://127.0.0.1:9\n{credentials}")
    result = checkvalve(home, "serve", "--policies", policy, *ANY_PORTS)
    assert result.returncode == 1 and f"{tmp_path}/gone.key: No such file" in result.stderr


def test_checkvalve_is_not_its_own_proxy(home):
    port = free_port()
    options = *ANY_PORTS, f"--proxy-port={port}", "--pack=git", "--upstream-proxy=env"
    result = checkvalve(home, "serve", *options, HTTPS_PROXY=f"http://localhost:{port}")
    assert result.returncode == 2 and "is Checkvalve itself" in result.stderr


def test_variables_that_are_not_followed_get_one_line(home, company):
    result = checkvalve(home, "run", "--pack=git", *ANY_PORTS, "true", HTTPS_PROXY=company.url)
    (line,) = [line for line in result.stderr.splitlines() if "HTTPS_PROXY" in line]
    assert "--upstream-proxy env" in line and "ann" not in line


def test_env_follows_the_variables(monkeypatch):
    given = {"https_proxy": "one:1", "all_proxy": "http://two:2/", "http_proxy": ""}
    for name, value in (given | {"no_proxy": "*.corp, here:81,10.0.0.0/8"}).items():
        monkeypatch.setenv(name, value)
    proxies = Proxies("env")
    assert [str(proxies.to(scheme, "a", 1)) for scheme in ("https", "http")] == ["one:1", "two:2"]
    places = ("git.corp", 443), ("here", 81), ("10.1.2.3", 443), ("here", 82), ("notcorp", 443)
    assert [bool(proxies.to("https", *place)) for place in places] == [False] * 3 + [True] * 2


@pytest.mark.parametrize("url", ["socks5://a:hunter2@b:1", "http://a:hunter2@b:x", "http://"])
def test_a_wrong_url_is_named_without_its_password(url):
    with pytest.raises(UsageError, match="must be http://") as error:
        Proxies(url)
    assert "hunter2" not in str(error.value)
