import json
import os
import signal
import ssl
import subprocess
import sys
import time

import httpx
import pytest

from checkvalve import admin_client
from tests.support.proxy import CHECKVALVE, Proxy, call_id, clean_environment, message, verdict
from tests.support.redis_server import RedisServer
from tests.support.upstream import Api
from tests.support.waiting import until

POLICY = """
unmatched: {write: allow}
holds: {wait: 0s}
actions:
  slow: {match: POST /slow, rules: [{hold: true}]}
"""
ARGS = ["--require-auth"]
WRONG = "cvt_" + "0" * 16 + "_" + "0" * 48


def create(proxy, **body):
    return proxy.admin.post("/v1/tokens", json=body).raise_for_status().json()


def revoke(proxy, made):
    proxy.admin.post(f"/v1/tokens/{made['id']}/revoke").raise_for_status()


def through(proxy, login="", verify=None):
    """A client of the proxy port, with these credentials or none."""
    url = proxy.about["proxy"].replace("://", f"://{login}@" if login else "://")
    trust = ssl.create_default_context(cafile=verify or proxy.home / "ca.pem")
    return httpx.Client(proxy=url, verify=trust, trust_env=False)


def call(proxy, way, name, token, method="POST", path="/things"):
    """Each has a body of its own, so that none is a duplicate."""
    headers = {"Checkvalve-Token": token} if token and way != "password" else {}
    content = os.urandom(8).hex() if method == "POST" else None
    if way == "gateway":
        return proxy.agent(name=name).request(method, path, headers=headers, content=content)
    with through(proxy, f"{name}:{token if way == 'password' else '-'}") as client:
        url = proxy.upstreams["shop"] + path
        return client.request(method, url, headers=headers, content=content)


@pytest.fixture(scope="module")
def others(upstream_tls):
    with Api() as plain, Api(upstream_tls[0]) as secure:
        yield plain, secure


@pytest.fixture
def unknown(others):
    for other in others:
        other.reset()
    return others


@pytest.mark.parametrize("way", ["gateway", "header", "password"])
def test_only_the_agents_own_live_token_lets_a_call_through(proxy, api, way):
    own = create(proxy, agent="ann")
    admin = (proxy.home / "admin.token").read_text().strip()
    not_hers = [create(proxy, agent="bob")["token"], create(proxy, reviewer="ann")["token"], admin]
    for token in ("", WRONG, own["token"][:-48] + "0" * 48, *not_hers):
        for method in ("GET", "POST"):
            refused = call(proxy, way, "ann", token, method)
            assert (refused.status_code, verdict(refused)) == (403, "blocked")
            assert "token" in message(refused)
    assert api.requests == []

    assert verdict(call(proxy, way, "ann", own["token"])) == "allowed"
    revoke(proxy, own)
    assert verdict(call(proxy, way, "ann", own["token"])) == "blocked"
    (seen,) = api.requests
    assert not [n for n, _ in seen.headers if n.lower().startswith(("checkvalve", "proxy"))]


def test_state_needs_the_token_which_also_names_the_agent(proxy):
    url = proxy.about["gateway"] + "/_checkvalve/state"
    token = {"Checkvalve-Token": create(proxy, agent="ann")["token"]}
    assert proxy.agent(name="ann").get(url).status_code == 403
    assert proxy.agent(name="bob").get(url, headers=token).status_code == 403
    assert proxy.agent(name="").get(url, headers=token).json()["agent"] == "ann"


def test_the_proxy_is_no_open_relay(proxy, unknown, upstream_tls):
    plain, secure = unknown
    with through(proxy) as nobody:
        asked = nobody.post(plain.url)
        assert (asked.status_code, asked.headers["Proxy-Authenticate"][:5]) == (407, "Basic")
        with pytest.raises(httpx.ProxyError, match="407"):
            nobody.post(secure.url)
    made = create(proxy, agent="ann")
    for login in (f"ann:{WRONG}", f"bob:{made['token']}"):
        with through(proxy, login) as wrong:
            assert all("not this agent's" in message(wrong.post(other.url)) for other in unknown)
    header = {"Checkvalve-Token": made["token"]}
    with through(proxy, "ann:-") as late:
        assert "before the tunnel" in message(late.post(secure.url, headers=header))
        assert plain.requests == secure.requests == []
        assert late.post(plain.url, headers=header).status_code == 200
    with through(proxy, f"ann+run:{made['token']}", upstream_tls[1]) as ann:
        assert [ann.post(other.url).status_code for other in unknown] == [200, 200]
        revoke(proxy, made)
        assert verdict(ann.post(plain.url)) == "blocked"
    assert (len(plain.effects), len(secure.effects)) == (2, 1)
    assert made["token"] not in repr(plain.requests) and "Proxy-Auth" not in repr(plain.requests)


def test_a_revocation_closes_an_undecrypted_tunnel(proxy, unknown, upstream_tls):
    made = create(proxy, agent="ann")
    with through(proxy, f"ann:{made['token']}", upstream_tls[1]) as ann:
        tunnel = ann.get(unknown[1].url).extensions["network_stream"]
        revoke(proxy, made)
        assert tunnel.read(1, timeout=20) == b""


@pytest.mark.parametrize("secure", [False, True], ids=["http", "https"])
def test_git_is_asked_for_its_credentials(proxy, unknown, upstream_tls, tmp_path, secure):
    other = unknown[secure]
    login = f"://ann:{create(proxy, agent='ann')['token']}@"
    url = proxy.about["proxy"].replace("://", login)
    env = clean_environment(tmp_path, http_proxy=url, https_proxy=url, HOME=str(tmp_path))
    env["GIT_SSL_CAINFO"] = str(upstream_tls[1])
    command = ["git", "ls-remote", f"{other.url}/repo.git"]
    subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, timeout=30, check=False)
    assert [seen.path for seen in other.requests] == ["/repo.git/info/refs"]


def test_which_admin_routes_each_token_opens(proxy, api):
    agent, reviewer = create(proxy, agent="ann"), create(proxy, reviewer="rita")
    held = call_id(call(proxy, "gateway", "ann", agent["token"], path="/slow"))
    queue = ["GET /v1/queue", f"GET /v1/queue/{held}", f"POST /v1/queue/{held}/approve"]
    rest = ["GET /v1/server", "GET /v1/tokens", "POST /v1/tokens", "GET /v1/runs/r/summary"]
    rest += [f"POST /v1/server/{verb}" for verb in ("stop", "attach", "release")]
    rest += [f"POST /v1/tokens/{agent['id']}/{verb}" for verb in ("renew", "revoke")]

    def statuses(token, routes):
        given = {"headers": {"Authorization": f"Bearer {token}"}, "json": {"reviewer": "boss"}}
        return {proxy.admin.request(*route.split(), **given).status_code for route in routes}

    assert statuses(WRONG, queue + rest) == {401}
    assert statuses(agent["token"], queue + rest) == statuses(reviewer["token"], rest) == {403}
    assert api.effects == []
    assert statuses(reviewer["token"], queue) == {200}
    assert (proxy.item(held)["reviewer"], len(api.effects)) == ("rita", 1)
    revoke(proxy, reviewer)
    assert statuses(reviewer["token"], queue) == {401}


@pytest.mark.parametrize(
    "body",
    [
        *([], {}, {"agent": ""}, {"agent": "a+b"}, {"agent": 1}, {"agent": "a", "reviewer": "b"}),
        *({"agent": "a", "expires_in": value} for value in (0, -1, "1h", True, 1e300)),
    ],
)
def test_a_bad_request_makes_no_token(proxy, body):
    before = proxy.admin.get("/v1/tokens").json()
    assert proxy.admin.post("/v1/tokens", json=body).status_code == 400
    assert proxy.admin.get("/v1/tokens").json() == before


def test_a_token_expires_unless_it_is_renewed_and_a_revoked_one_stays_revoked(proxy, api):
    made = create(proxy, agent="ann", expires_in=0.05)
    time.sleep(0.2)
    assert verdict(call(proxy, "gateway", "ann", made["token"])) == "blocked"
    assert made["id"] not in proxy.admin.get("/v1/tokens").text
    renew = {"url": f"/v1/tokens/{made['id']}/renew", "json": {"expires_in": 60}}
    proxy.admin.post(**renew).raise_for_status()
    assert verdict(call(proxy, "gateway", "ann", made["token"])) == "allowed"
    revoke(proxy, made)
    assert (proxy.admin.post(**renew).status_code, len(api.effects)) == (404, 1)


class TestCommands:
    @pytest.fixture(scope="class")
    @classmethod
    def proxy(cls, shared_api, tmp_path_factory):
        policies = {"shop": (shared_api.url, POLICY)}
        with Proxy(tmp_path_factory.mktemp("proxy"), policies, *ARGS) as server:
            yield server

    def tokens_of(self, proxy, name):
        return [grant for grant in proxy.admin.get("/v1/tokens").json() if grant["name"] == name]

    def test_create_list_revoke_and_the_token_is_kept_nowhere(self, proxy, api):
        token = proxy.cli("token", "create", "--agent", "ann", "--expires", "2h").stdout.strip()
        held = call_id(call(proxy, "header", "ann", token, path="/slow"))
        (grant,) = json.loads(proxy.cli("token", "list", "--json").stdout)
        assert grant.keys() == {"id", "kind", "name", "created_at", "expires_at"}
        assert proxy.cli("token", "list").stdout.split()[5:8] == [grant["id"], "agent", "ann"]

        rita = json.loads(proxy.cli("token", "create", "--reviewer", "rita", "--json").stdout)
        assert proxy.cli("queue", "deny", held, CHECKVALVE_TOKEN=rita["token"]).returncode == 0
        assert proxy.item(held)["reviewer"] == "rita"

        mistake = proxy.cli("token", "revoke", token)
        assert mistake.returncode == 1 and token not in mistake.stderr
        assert json.loads(proxy.cli("token", "revoke", grant["id"], "--json").stdout) == grant
        assert proxy.cli("token", "create").returncode == 2
        kept = b"".join(p.read_bytes() for p in proxy.folder.rglob("*") if p.is_file())
        assert grant["id"].encode() in kept
        assert not any(secret[-48:].encode() in kept for secret in (token, rita["token"]))

    def test_run_has_a_token_for_as_long_as_it_lasts(self, proxy, api):
        script = f"""if True:
            import os, urllib.request
            urllib.request.urlopen("{api.url}/things", b"1")
            print(os.environ["HTTP_PROXY"].rpartition("@")[0].rpartition(":")[2])"""
        result = proxy.cli("run", "--agent", "cy", "--", sys.executable, "-c", script)
        assert (result.returncode, len(api.effects)) == (0, 1), result.stderr
        assert "revoked" in message(call(proxy, "gateway", "cy", result.stdout.strip()))
        differing = proxy.cli("run", "--unknown-hosts", "block", "--", "true")
        assert differing.returncode == 2 and "other --unknown-hosts" in differing.stderr

    def test_the_token_of_a_killed_run_will_expire(self, proxy):
        command = [*CHECKVALVE, "run", "--agent", "di", "--", "cat"]
        env = clean_environment(proxy.home, TMPDIR=str(proxy.folder))
        with subprocess.Popen(command, env=env, stdin=subprocess.PIPE) as run:
            until(lambda: self.tokens_of(proxy, "di"))
            run.send_signal(signal.SIGKILL)
        (grant,) = self.tokens_of(proxy, "di")
        assert grant["expires_at"] - grant["created_at"] == pytest.approx(3600)

    def test_a_lent_token_is_renewed(self, proxy, monkeypatch):
        monkeypatch.setattr(admin_client, "_RENEW_EVERY", 0.05)
        secret = (proxy.home / "admin.token").read_text().strip()
        with admin_client.AdminClient(proxy.about["admin"], secret).lent_token("ed"):
            (first,) = self.tokens_of(proxy, "ed")
            until(lambda: self.tokens_of(proxy, "ed")[0]["expires_at"] > first["expires_at"])
        assert self.tokens_of(proxy, "ed") == []


def test_replicas_share_tokens_and_pass_nothing_without_the_store(api, unknown, tmp_path):
    policies, key = {"shop": (api.url, POLICY)}, {"CHECKVALVE_SECRET_KEY": "k" * 32}
    with (
        RedisServer(tmp_path / "redis", "--appendfsync", "always") as redis,
        Proxy(tmp_path / "a", policies, *ARGS, redis=redis.url, **key) as a,
        Proxy(tmp_path / "b", policies, *ARGS, redis=redis.url, **key) as b,
    ):
        kept, ended = create(a, agent="ann"), create(a, agent="ann")
        for made in (kept, ended):
            assert verdict(call(b, "password", "ann", made["token"])) == "allowed"
        revoke(a, ended)
        assert verdict(call(b, "password", "ann", ended["token"])) == "blocked"

        redis.kill()
        assert verdict(call(b, "gateway", "ann", kept["token"], "GET")) == "unavailable"
        with through(b, f"ann:{kept['token']}") as ann:
            assert {verdict(ann.get(other.url)) for other in unknown} == {"unavailable"}
        redis.start()
        until(lambda: verdict(call(b, "gateway", "ann", kept["token"])) == "allowed")
    assert [len(server.requests) for server in (api, *unknown)] == [3, 0, 0]
