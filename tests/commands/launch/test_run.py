import json
import os
import signal
import subprocess
import sys
import venv

import pytest

from checkvalve.home import Home
from tests.support.proxy import ANY_PORTS, CHECKVALVE, Proxy, checkvalve, clean_environment
from tests.support.upstream import Api
from tests.support.waiting import until

POLICY = "unmatched: {read: block, write: hold}\nholds: {wait: 0s}\n"


@pytest.fixture(scope="module")
def guarded(upstream_tls, tmp_path_factory):
    context, ca = upstream_tls
    with Api() as plain, Api(context) as secure:
        policies = {"http": (plain.url, POLICY), "https": (secure.url, POLICY)}
        with Proxy(tmp_path_factory.mktemp("run"), policies, "--upstream-ca", ca) as proxy:
            yield proxy, {"http": plain, "https": secure}


def test_a_client_that_trusts_certifi_alone_trusts_the_proxy(guarded):
    script = (
        "import certifi, sys, urllib3\n"
        "print(urllib3.PoolManager(ca_certs=certifi.where()).request('GET', sys.argv[1]).data)"
    )
    proxy, apis = guarded
    result = proxy.cli("run", sys.executable, "-c", script, apis["https"].url)
    assert "the policy forbids it" in result.stdout, result.stderr


def test_the_shim_chains_and_needs_no_checkvalve(guarded, tmp_path):
    venv.create(tmp_path / "bare")
    (tmp_path / "own").mkdir()
    (tmp_path / "own/sitecustomize.py").write_text("MINE = True")
    (tmp_path / "own/stripe.py").write_text("ca_bundle_path = 'shipped'")
    script = (
        "import importlib.util, os, sitecustomize, stripe\n"
        "print(sitecustomize.MINE, stripe.ca_bundle_path == os.environ['SSL_CERT_FILE'],"
        " importlib.util.find_spec('checkvalve'))"
    )
    python = tmp_path / "bare/bin/python"
    result = guarded[0].cli("run", python, "-c", script, PYTHONPATH=str(tmp_path / "own"))
    assert result.stdout == "True True None\n", result.stderr


def test_what_was_trusted_before_still_is(guarded, upstream_tls):
    context, ca = upstream_tls
    with Api(context) as unguarded:
        result = guarded[0].cli("run", "curl", "-sS", unguarded.url, CURL_CA_BUNDLE=str(ca))
    assert "no such record" in result.stdout
    assert "came through the proxy" in result.stderr


@pytest.mark.parametrize(
    ("command", "status"),
    [(["sh", "-c", "exit 7"], 7), (["sh", "-c", "kill -9 $$"], 137), (["no-such-command"], 127)],
)
def test_it_exits_as_its_command_does(guarded, command, status):
    assert guarded[0].cli("run", "--", *command).returncode == status


def test_sigterm_reaches_the_command(guarded):
    script = "trap 'exit 5' TERM; echo up; while :; do sleep 0.1; done"
    env = clean_environment(guarded[0].home)
    with subprocess.Popen([*CHECKVALVE, "run", "sh", "-c", script], env=env, stdout=-1) as run:
        run.stdout.readline()
        run.send_signal(signal.SIGTERM)
    assert run.returncode == 5


def test_options_that_differ_from_the_servers_are_wrong_usage(guarded, upstream_tls):
    proxy, apis = guarded
    same = ["--policies", proxy.folder / "policies", "--upstream-ca", upstream_tls[1]]
    assert proxy.cli("run", *same, "true").returncode == 0
    for other in (
        ["--pack", "stripe"],
        [*same, "--upstream", f"http={apis['http'].url}/x"],
        ["--redis", "redis://127.0.0.1:1"],
    ):
        result = proxy.cli("run", *other, "echo", "ran")
        assert (result.returncode, result.stdout) == (2, "")
        assert "the server that is up has other --" in result.stderr


@pytest.fixture
def options(api, tmp_path):
    credentials = 'credentials: {headers: {Key: "${env.SHOP_KEY}"}}'
    text = f"version: 1\napi: shop\nupstream: {api.url}\n{POLICY}{credentials}"
    (tmp_path / "shop.yaml").write_text(text)
    return ["--policies", tmp_path / "shop.yaml", *ANY_PORTS]


def test_tokens_and_keys_stay_out_of_the_environment(home, options):
    secrets = {
        name: f"{name}-0123456789abcdef"
        for name in ("CHECKVALVE_TOKEN", "CHECKVALVE_SECRET_KEY", "SHOP_KEY")
    }
    result = checkvalve(home, "run", *options, "env", **secrets)
    assert "HTTPS_PROXY=http://default+run_" in result.stdout
    assert "0123456789abcdef" not in result.stdout
    assert Home(home).servers() == []


def test_its_server_stays_while_an_item_is_open(api, home, options):
    result = checkvalve(home, "run", *options, "curl", "-s", "-d", "a=1", api.url, SHOP_KEY="k")
    assert "1 waiting" in result.stderr
    (item,) = json.loads(checkvalve(home, "queue", "list", "--json").stdout)
    assert checkvalve(home, "queue", "approve", item["id"]).returncode == 0
    until(lambda: not Home(home).servers(), 40)
    assert len(api.effects) == 1


def test_runs_that_start_together_share_one_server_until_the_last_ends(api, home, options):
    script = f"echo $HTTP_PROXY; read _; curl -s {api.url}"
    command = [*CHECKVALVE, "run", *options, "--run", "r", "sh", "-c", script]
    env = clean_environment(home, SHOP_KEY="k")
    runs = [subprocess.Popen(command, env=env, stdin=-1, stdout=-1, text=True) for _ in range(3)]
    assert len({run.stdout.readline() for run in runs}) == 1
    for run in runs:
        assert "the policy forbids it" in run.communicate(os.linesep)[0]
    assert Home(home).servers() == []


def test_a_server_that_cannot_start_means_that_the_command_does_not_run(home, options):
    result = checkvalve(home, "run", *options, "echo", "ran")
    assert (result.returncode, result.stdout) == (1, "")
    assert "shop.yaml:6:" in result.stderr and "SHOP_KEY is not set" in result.stderr
    assert checkvalve(home, "run", "echo", "ran").returncode == 2
