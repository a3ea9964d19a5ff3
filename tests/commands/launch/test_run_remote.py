"""`run` on another machine than its server: it has an agent's token, and no home folder."""

import json
import sys

import click
import httpx
import pytest

from checkvalve.cli.options import server_options, settings_from
from checkvalve.cli.run import guarded, run
from checkvalve.core.errors import CheckvalveError, UsageError
from tests.support.proxy import Proxy, checkvalve, verdict

POLICY = """
credentials: {headers: {X-Key: "${env.SHOP_KEY}"}}
holds: {wait: 0s}
actions:
  order: {match: POST /orders}
"""
AGENT = """
import json, os, sys, urllib.request as u
for path in ("/orders", "/orders", "/other"):
    try:
        print(u.urlopen(sys.argv[1] + path, b"a=1").headers["Checkvalve-Verdict"])
    except u.HTTPError as refusal:
        print(refusal.headers["Checkvalve-Verdict"])
print(sorted({"CHECKVALVE_TOKEN", "CHECKVALVE_GATEWAY_URL", "SHOP_KEY"} & set(os.environ)))
"""
# As for Services named checkvalve, checkvalve-proxy, checkvalve-gateway and checkvalve-admin.
INJECTED = {
    f"CHECKVALVE_{name}PORT": "tcp://127.0.0.1:9" for name in ("", "PROXY_", "GATEWAY_", "ADMIN_")
}


@pytest.fixture(scope="module")
def server(shared_api, tmp_path_factory):
    policies = {"shop": (shared_api.url, POLICY)}
    args = ("--require-auth", "--proxy-port=0")
    with Proxy(tmp_path_factory.mktemp("server"), policies, *args, SHOP_KEY="sk_own") as started:
        started.tokens = {
            name: started.admin.post("/v1/tokens", json={kind: name}).json()["token"]
            for kind, name in (("agent", "billing"), ("agent", "other"), ("reviewer", "rita"))
        }
        yield started


def ask(server, path, who, **headers):
    headers |= {"Checkvalve-Token": server.tokens[who]} if who else {}
    url = f"{server.about['gateway']}/_checkvalve/{path}"
    return httpx.get(url, headers=headers, trust_env=False, verify=False)


@pytest.mark.parametrize("port", ["gateway", "admin"])
def test_an_agents_token_is_enough(server, api, tmp_path, port):
    env = {f"CHECKVALVE_{port.upper()}_URL": server.about[port], "SHOP_KEY": "sk_own", **INJECTED}
    env["CHECKVALVE_TOKEN"] = server.tokens["billing"] + "\n"
    command = [sys.executable, "-c", AGENT.replace("a=1", f"a={port}"), api.url]
    ran = checkvalve(tmp_path / "home", "run", "--run", port, "--", *command, **env)
    assert ran.stdout.split() == ["allowed", "replayed", "held", "[]"], ran.stderr
    assert f"{port}: 1 sent, 1 replayed, 0 refused, 1 waiting" in ran.stderr
    assert (ran.returncode, len(api.writes)) == (0, 1)
    assert [item["agent"] for item in server.queue(port)] == ["billing"]
    assert not (tmp_path / "home").exists()
    named = {"Checkvalve-Run": port}
    assert not any(ask(server, "summary", "other", **named).json().values())
    assert ask(server, "summary?since=9e9", "billing", **named).json()["sent"] == 0


def test_the_gateway_tells_only_agents_and_no_secret(server):
    for path in ("server", "summary"):
        assert [verdict(ask(server, path, who)) for who in (None, "rita")] == ["blocked"] * 2
    told = json.dumps(ask(server, "server", "billing").raise_for_status().json())
    assert not any(secret in told for secret in ("PRIVATE", "sk_own", str(server.folder)))
    assert verdict(ask(server, "summary", "billing")) == "invalid"
    assert (
        verdict(ask(server, "summary?since=noon", "billing", **{"Checkvalve-Run": "r"}))
        == "invalid"
    )


@pytest.fixture
def enter(server, monkeypatch, tmp_path):
    def entered(*args, token="billing", port="gateway"):
        monkeypatch.setenv("CHECKVALVE_HOME", str(tmp_path))
        monkeypatch.setenv("CHECKVALVE_TOKEN", server.tokens.get(token, token))
        words = ["--gateway-url", server.about[port], *args, "true"]
        options = run.make_context("run", words).params
        del options["command"]
        with guarded(options) as launch:
            return launch.steering

    return entered


def test_options_that_agree_with_the_server_are_taken(enter):
    args = ("--agent=billing", "--require-auth", "--unknown-hosts=pass", "--host=0.0.0.0")
    assert enter(*args).agent == "billing"


@pytest.mark.parametrize(
    ("args", "given", "kind", "words"),
    [
        (["--label", "a=b"], {}, UsageError, "need the admin"),
        (["--chaos"], {}, UsageError, "need the admin"),
        (["--pack", "stripe"], {}, UsageError, "neither set nor check --pack "),
        (["--unknown-hosts", "block"], {}, UsageError, "--unknown-hosts"),
        (["--gateway-url", "checkvalve:8081"], {}, UsageError, "takes http://HOST:PORT"),
        (["--gateway-url", "http://127.0.0.1:port"], {}, UsageError, "takes http://HOST:PORT"),
        (["--agent", "other"], {}, CheckvalveError, "not this agent's"),
        ([], {"token": "rita"}, CheckvalveError, "not this agent's"),
        ([], {"token": ""}, CheckvalveError, "with no CHECKVALVE_TOKEN"),
        ([], {"token": "a\nb"}, UsageError, "one line"),
        ([], {"port": "admin"}, CheckvalveError, "is that Checkvalve's gateway port"),
    ],
)
def test_the_command_is_not_started_on_other_terms_than_were_asked(enter, args, given, kind, words):
    with pytest.raises(kind, match=words):
        enter(*args, **given)


def test_kubernetes_variables_are_no_ports_and_others_still_count(monkeypatch):
    def settings():
        command = click.command()(server_options(lambda **_: None))
        return settings_from(command.make_context("serve", []).params)

    for name, value in {**INJECTED, "CHECKVALVE_ADMIN_PORT": "9000"}.items():
        monkeypatch.setenv(name, value)
    assert (settings().proxy_port, settings().gateway_port, settings().admin_port) == (
        None,
        None,
        9000,
    )
    monkeypatch.setenv("CHECKVALVE_PROXY_PORT", "eighty")
    with pytest.raises(click.BadParameter):
        settings()
