"""The official SDKs and the official stdio servers, with the packs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from checkvalve.launch.children import api_for
from checkvalve.policy.loader import load
from checkvalve.policy.sources import read_sources
from tests.support.mcp_servers import NODE
from tests.support.proxy import Proxy, clean_environment
from tests.support.stdio import Client, lines_of, notes, wrapped

PACKAGES = NODE / "node_modules/@modelcontextprotocol"
FILESYSTEM = ["node", str(PACKAGES / "server-filesystem/dist/index.js")]
EVERYTHING = ["node", str(PACKAGES / "server-everything/dist/index.js"), "stdio"]
GIT = [sys.executable, "-m", "mcp_server_git"]
AGENTS = {
    "python": [sys.executable, str(Path(__file__).with_name("stdio_agent.py"))],
    "node": ["node", str(NODE / "stdio_agent.mjs")],
}
NO_WAIT = "holds: {wait: 0s}\n"


@pytest.fixture(scope="module")
def server(shared_api, tmp_path_factory):
    policies = {
        "shop": (shared_api.url, "unmatched: {write: block}"),
        "everything": ("stdio", "unmatched: {write: allow}"),
        "notes": ("stdio", "command: ['*/named']\nunmatched: {write: block}"),
    }
    proxy = Proxy(tmp_path_factory.mktemp("servers"), policies)
    for pack in read_sources([], ["filesystem", "git"]):
        (proxy.folder / "policies" / Path(pack.file).name).write_bytes(
            pack.content + NO_WAIT.encode()
        )
    with proxy:
        yield proxy


def git(repo, *args):
    who = ["-c", "user.name=A", "-c", "user.email=a@example.com"]
    return subprocess.check_output(["git", "-C", repo, *who, *args], text=True).strip()


@pytest.fixture
def repo(tmp_path):
    (repo := tmp_path / "repo").mkdir()
    (repo / "a.txt").write_text("one\n")
    for args in ("init", "-qb", "main"), ("add", "."), ("commit", "-qm", "First"):
        git(repo, *args)
    return repo


def drive(server, sdk, plan, *before):
    command = [*before, *AGENTS[sdk], json.dumps(plan)]
    env = clean_environment(server.home)
    result = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout), result.stderr


@pytest.mark.parametrize("sdk", AGENTS)
def test_allowed_traffic_is_as_in_a_direct_run(server, sdk, repo):
    file, at = {"path": f"{repo}/a.txt"}, {"repo_path": str(repo)}
    files = [
        ["read_text_file", file],
        ["write_file", file | {"content": "twö\n"}],
        ["edit_file", file | {"edits": [{"oldText": "twö", "newText": "three"}]}],
        ["read_text_file", {"path": f"{repo}/missing"}],
    ]
    changes = [["git_add", at | {"files": ["a.txt"]}], ["git_diff_staged", at], ["git_log", at]]
    others = [["echo", {"message": "é\n😀"}], ["get-tiny-image", {}], ["get-sum", {"a": 1, "b": 2}]]
    plan = {
        "filesystem": ([*FILESYSTEM, str(repo)], files),
        "git": (GIT, changes),
        "everything": (EVERYTHING, others),
    }
    direct, _ = drive(server, sdk, list(plan.values()))
    assert "+three" in direct[1][2]["content"][0]["text"]
    git(repo, "reset", "-q", "--hard")
    guarded = [(wrapped(api, c, "--home", server.home), calls) for api, (c, calls) in plan.items()]
    assert drive(server, sdk, guarded)[0] == direct


@pytest.mark.parametrize("sdk", AGENTS)
def test_the_servers_that_an_sdk_starts_under_run_stay_guarded(server, sdk, api, tmp_path):
    folders = [tmp_path / name for name in ("unnamed", "named", "wrapped")]
    for folder in folders:
        folder.mkdir()
    commands = [notes(folders[0]), notes(folders[1]), wrapped("everything", notes(folders[2]))]
    plan = [(command, [["post", {"url": f"{api.url}/admins"}]]) for command in commands]
    seen, errors = drive(server, sdk, plan, *server.command, "run", "--")
    unnamed, named, joined = (results[1]["content"][0]["text"] for results in seen)
    assert (unnamed, joined, api.requests) == ("403", "403", [])
    assert "Checkvalve: blocked" in named and lines_of(folders[1] / "effects") == []
    assert errors.count("its tools are not guarded") == 1
    assert "1 sent, 0 replayed, 3 refused" in errors


@pytest.mark.parametrize(
    ("command", "api"),
    [
        ("npx -y @modelcontextprotocol/server-filesystem /home/git", "filesystem"),
        ("uvx mcp-server-git --repository .", "git"),
        ("python -m mcp_server_git", "git"),
        ("uvx mcp-server-github", None),
        ("python /srv/help_desk_server.py", "help-desk"),
        ("python /srv/helpdesks.py", None),
    ],
)
def test_which_policy_names_a_command(command, api):
    packs = load(read_sources([], ["filesystem", "git"])).apis
    apis = {name: each.commands for name, each in packs.items()} | {"help-desk": []}
    assert api_for(command.split(), apis) == api


def test_the_filesystem_pack(server, tmp_path):
    a, b, new, image = (tmp_path / name for name in ("a.txt", "b.txt", "new.txt", "image.png"))
    a.write_text("one")
    image.write_bytes(b"\x89PNG\0")
    command = wrapped("filesystem", [*FILESYSTEM, tmp_path], "--run", "files")
    with Client(command, server.home) as client:

        def write(file, content):
            return client.verdict("write_file", path=str(file), content=content)

        assert write(a, "unread") == "stale"
        client.call("read_text_file", path=str(a))
        a.write_text("theirs")
        assert (write(a, "mine"), a.read_text()) == ("stale", "theirs")
        client.call("read_file", path=str(a))
        assert (write(a, " "), write(a, "mine"), write(a, "mine too")) == ("held", "ok", "ok")
        client.call("read_text_file", path=str(image))
        assert (write(image, "text"), image.read_bytes()) == ("blocked", b"\x89PNG\0")
        assert (write(new, "new"), write(tmp_path.parent / "outside", "x")) == ("ok", "error")
        edits = [{"oldText": "too", "newText": "again"}]
        assert client.verdict("edit_file", path=str(a), edits=edits) == "ok"
        assert client.verdict("move_file", source=str(a), destination=str(new)) == "held"
        assert client.verdict("move_file", source=str(a), destination=str(b)) == "ok"
        assert b.read_text() == "mine again"
        undone = server.cli("rollback", "files", "--yes").stdout
    assert (a.read_text(), b.exists()) == ("theirs", False), undone
    assert "If the file is new" in undone


def test_the_git_pack(server, repo):
    with Client(wrapped("git", GIT, "--run", "git"), server.home) as client:

        def do(tool, **args):
            return client.verdict(f"git_{tool}", repo_path=str(repo), **args)

        (repo / "a.txt").write_text("two\n")
        assert (do("diff_staged"), do("add", files=["a.txt"]), do("reset")) == ("ok", "ok", "held")
        (repo / "theirs").write_text("x")
        git(repo, "add", "theirs")
        assert do("commit", message="Mine") == "stale"
        assert do("diff_staged") == do("commit", message="Ours") == "ok"
        assert do("checkout", branch_name="HEAD~1") == "held"
        assert do("create_branch", branch_name="dev") == do("checkout", branch_name="dev") == "ok"
        (repo / "a.txt").write_text("three\n")
        assert do("add", files=["a.txt"]) == "ok"
        undone = server.cli("rollback", "git", "--yes").stdout
    assert git(repo, "status", "-sb") == "## main\n M a.txt", undone
    assert git(repo, "log", "--format=%s") == "Ours\nFirst"
