import json
import signal
import socket
import subprocess
import sys

import pytest

from checkvalve.home import Home
from tests.support.ports import free_port
from tests.support.proxy import ANY_PORTS, Proxy, checkvalve
from tests.support.waiting import accepts

PACK = ["--pack", "stripe", "--upstream", "stripe=http://127.0.0.1:9"]


def assert_one_line(result, status, *parts):
    assert (result.returncode, result.stderr.count("\n")) == (status, 1), result.stderr
    assert all(part in result.stderr for part in parts), result.stderr


def test_init_then_check_and_init_never_overwrites(home, tmp_path):
    assert checkvalve(home, "init", "--pack", "stripe", cwd=tmp_path).returncode == 0
    report = json.loads(checkvalve(home, "check", "policies", "--json", cwd=tmp_path).stdout)
    assert report["ok"] and "refund" in report["apis"][0]["actions"]
    (tmp_path / "policies/stripe.yaml").write_text("mine")
    assert_one_line(checkvalve(home, "init", "--pack", "stripe", cwd=tmp_path), 1, "exists")
    assert (tmp_path / "policies/stripe.yaml").read_text() == "mine"
    assert_one_line(checkvalve(home, "init", "--pack", "strip"), 2, "the packs are:", "stripe")


@pytest.mark.parametrize("command", [["check"], ["serve", *ANY_PORTS, "--policies"]])
def test_a_policy_mistake_has_file_line_cause_and_hint(home, tmp_path, command):
    (tmp_path / "a.yaml").write_text(
        "version: 1\napi: a\nupstream: http://127.0.0.1:9\nactoins: {}\n"
    )
    result = checkvalve(home, *command, "a.yaml", cwd=tmp_path)
    assert result.returncode == 1
    line = "    4 | actoins: {}\n      | ^\n" if command == ["check"] else ""
    assert result.stderr.removeprefix("checkvalve: ") == (
        f"a.yaml:4:1: unknown key 'actoins' in the policy\n{line}  hint: Did you mean 'actions'?\n"
    )


@pytest.mark.parametrize("name", ["proxy", "gateway", "admin"])
def test_a_taken_port(home, name):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        result = checkvalve(home, "serve", *PACK, *ANY_PORTS, f"--{name}-port", port)
    assert_one_line(result, 1, f"port {port} is taken", f"--{name}-port")


def test_an_unreachable_redis_is_named_without_its_password(home):
    port = free_port()
    result = checkvalve(
        home, "serve", *PACK, *ANY_PORTS, CHECKVALVE_REDIS=f"redis://:pw1@127.0.0.1:{port}"
    )
    assert_one_line(result, 1, f"Redis at redis://127.0.0.1:{port}")
    assert "pw1" not in result.stderr


@pytest.mark.parametrize(
    ("args", "status", "cause"),
    [
        ([], 2, "--policies PATH or --pack NAME"),
        (["--policies", "absent.yaml"], 1, "cannot read absent.yaml"),
        ([*PACK, "--upstream", "other=http://127.0.0.1:9"], 2, "the APIs are: stripe"),
        ([*PACK, "--upstream", "stripe=127.0.0.1:9"], 2, "http://"),
        ([*PACK, "--redis", "127.0.0.1:9"], 2, "redis://"),
        ([*PACK, "--upstream-ca", "absent.pem"], 1, "absent.pem"),
        ([*PACK, "--host", "0.0.0.0"], 2, "--require-auth, or --no-auth"),
        ([*PACK, "--require-auth", "--no-auth"], 2, "only one of"),
    ],
)
def test_wrong_options(home, args, status, cause):
    assert_one_line(checkvalve(home, "serve", *ANY_PORTS, *args), status, cause)


def test_an_upstream_cannot_be_the_admin_port(home):
    port = free_port()
    args = ["--admin-port", port, "--upstream", f"stripe=http://localhost:{port}"]
    assert_one_line(checkvalve(home, "serve", *PACK, *ANY_PORTS, *args), 2, "own ports")


@pytest.mark.parametrize("command", [["queue", "list"], ["queue", "approve", "c_1"], ["stop"]])
def test_no_server_is_up(home, command):
    assert_one_line(checkvalve(home, *command), 1, "no server is up")
    url = f"http://127.0.0.1:{free_port()}"
    assert_one_line(checkvalve(home, *command, CHECKVALVE_ADMIN_URL=url), 1, url)


@pytest.mark.parametrize("how", ["stop", signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_stopping_leaves_nothing_behind(tmp_path, how):
    with Proxy(tmp_path, {}, *PACK) as proxy:
        if how == "stop":
            assert proxy.cli("stop").returncode == 0
            proxy.process.wait(30)
        assert proxy.stop(how) == (-9 if how == signal.SIGKILL else 0)
        assert not any(accepts(proxy.port(name)) for name in ("proxy", "gateway", "admin"))
        assert (Home(proxy.home).servers(), proxy.log) == ([], "")


def test_a_remote_server_is_named_by_variables_and_its_keys_are_private(tmp_path):
    with Proxy(tmp_path, {}, *PACK) as proxy:
        env = {"CHECKVALVE_ADMIN_URL": proxy.about["admin"], "CHECKVALVE_TOKEN": "wrong"}
        assert_one_line(checkvalve(tmp_path / "elsewhere", "queue", "list", **env), 1, "token")
        env["CHECKVALVE_TOKEN"] = (proxy.home / "admin.token").read_text()
        assert checkvalve(tmp_path / "elsewhere", "queue", "list", "--json", **env).stdout == "[]\n"
        for name in (".", "admin.token", "secret.key", "store.sqlite", "ca"):
            assert (proxy.home / name).stat().st_mode & 0o077 == 0


def test_the_cli_loads_no_server_library():
    script = (
        "import sys, checkvalve.cli; print({'mitmproxy', 'aiohttp', 'redis'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_the_demo_shows_both_ledgers_and_cleans_up(home, tmp_path):
    (tmp_path / "tmp").mkdir()
    env = {"TMPDIR": str(tmp_path / "tmp"), "CHECKVALVE_REDIS": "redis://127.0.0.1:9"}
    result = json.loads(checkvalve(home, "demo", "--json", **env).stdout)
    assert list(result["without"]["refunds"].values()) == [
        [3000, 3000],
        [8000],
        [4000, 4000],
        [250000],
    ]
    assert list(result["with"]["refunds"].values()) == [[3000], [], [4000], []]
    assert list(result["with"]["verdicts"].values()) == ["replayed", "blocked", "stale", "held"]
    assert list(result["with"]["refunds_at_last"].values()) == [[], [], [4000], []]
    assert "replayed" in " ".join(result["with"]["commands"]["trace demo"])
    assert (list((tmp_path / "tmp").iterdir()), home.exists()) == ([], False)
    assert "stand-in" in checkvalve(home, "demo").stdout
