import http.client
import select
import socket
import ssl
import subprocess

import httpx
import pytest

from tests.support.proxy import ANY_PORTS, CHECKVALVE, Proxy, clean_environment, message, verdict
from tests.support.upstream import Api

POLICY = "unmatched: {write: allow}\nactions: {no: {match: POST /no, rules: [{block: true}]}}"

# Loaded by every process of a server: the named check raises when it is asked about one port.
BUG = """
import os, sys
if "interceptor" in sys.orig_argv:
    from checkvalve.server.proxy.destinations import Destinations
    real = Destinations.is_guarded
    def is_guarded(self, host, port):
        if port == int(os.environ["BROKEN_PORT"]):
            raise RuntimeError
        return real(self, host, port)
    Destinations.is_guarded = is_guarded
"""


@pytest.fixture(scope="module")
def blocking(shared_api, tmp_path_factory):
    folder = tmp_path_factory.mktemp("blocking")
    with Proxy(folder, {"shop": (shared_api.url, POLICY)}, "--unknown-hosts", "block") as proxy:
        yield proxy


@pytest.fixture
def untouched():
    """A port that nothing may connect to."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]
        assert select.select([listener], [], [], 0.05)[0] == []


def tunnel(proxy, host, port):
    connection = http.client.HTTPConnection("127.0.0.1", proxy.port("proxy"), timeout=10)
    connection.set_tunnel(host, port)
    connection.connect()
    return connection


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("body", [b"small", b"x" * 200_000], ids=["small", "streamed"])
def test_block_refuses_with_the_reason(blocking, untouched, scheme, body):
    agent = blocking.agent("proxy", http2=True)
    response = agent.post(f"{scheme}://localhost:{untouched}/", content=body)
    assert (response.status_code, verdict(response)) == (403, "blocked")
    assert f"No policy names localhost:{untouched}" in message(response)


def test_block_refuses_inside_a_plain_tunnel_and_relays_no_other_protocol(blocking, untouched):
    connection = tunnel(blocking, "127.0.0.1", untouched)
    connection.request("GET", "/")
    assert b"No policy names" in connection.getresponse().read()
    connection.close()
    with tunnel(blocking, "127.0.0.1", untouched).sock as raw:
        raw.sendall(b"SSH-2.0-client\r\n\r\n")
        assert raw.recv(100).startswith(b"HTTP/1.1 400")


def test_block_leaves_guarded_hosts_and_the_gateway_as_they_are(blocking, api):
    agent = blocking.agent("proxy")
    urls = ["/things", blocking.about["gateway"] + "/shop/others", "/no"]
    assert [verdict(agent.post(url)) for url in urls] == ["allowed", "allowed", "blocked"]
    assert len(api.effects) == 2


def test_a_hook_that_raises_connects_to_nothing_even_under_pass(api, tmp_path, untouched):
    (tmp_path / "sitecustomize.py").write_text(BUG)
    env = {"PYTHONPATH": str(tmp_path), "BROKEN_PORT": str(untouched)}
    with Proxy(tmp_path, {"shop": (api.url, POLICY)}, **env) as proxy:
        assert verdict(proxy.agent("proxy").post(f"http://127.0.0.1:{untouched}/")) == "blocked"
        with pytest.raises(httpx.TransportError):
            proxy.agent("proxy", timeout=1).post(f"https://127.0.0.1:{untouched}/")


def test_a_tunnel_to_another_address_is_guarded_if_its_handshake_names_a_guarded_host(
    upstream_tls, tmp_path
):
    context, ca = upstream_tls
    with Api(context) as api:
        policies = {"shop": (f"https://localhost:{api.port}", POLICY)}
        with Proxy(tmp_path, policies, "--upstream-ca", ca) as proxy:
            trust = ssl.create_default_context(cafile=proxy.home / "ca.pem")
            connection = tunnel(proxy, "127.0.0.2", api.port)
            connection.sock = trust.wrap_socket(connection.sock, server_hostname="localhost")
            connection.request("POST", "/yes", headers={"Host": f"localhost:{api.port}"})
            assert connection.getresponse().headers["Checkvalve-Verdict"] == "allowed"
            connection.close()
        assert len(api.effects) == 1


@pytest.mark.parametrize(("mode", "fate"), [("pass", "passed through"), ("block", "blocked")])
def test_start_up_says_which(home, mode, fate):
    pack = ["--pack", "stripe", "--upstream", "stripe=http://127.0.0.1:9"]
    env = clean_environment(home, CHECKVALVE_UNKNOWN_HOSTS=mode)
    command = [*CHECKVALVE, "serve", *pack, *ANY_PORTS]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as server:
        line = next(line for line in server.stdout if line.startswith("Hosts"))
        server.terminate()
    assert line.startswith(f"Hosts that no policy names are {fate}")
