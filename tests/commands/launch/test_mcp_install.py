import codecs
import json
import shlex
import sys

import pytest

from checkvalve.core.errors import CheckvalveError
from checkvalve.home import Home
from checkvalve.launch.configs.formats import Config
from checkvalve.launch.configs.install import install, uninstall
from tests.support.proxy import checkvalve
from tests.support.stdio import Client, lines_of, notes
from tests.support.waiting import until

FILES = {
    "claude_desktop_config.json": """{
    "mcpServers": {"files": {"command": "npx", "args": ["server-filesystem", "/é"]},
        "web": {"url": "https://tools.example/mcp"}, "git": {"command": "mcp-server-git"}}}""",
    ".claude.json": """{"projects": {"/p": {"mcpServers": {
  "files": {"command": "npx", "args": ["server-filesystem", "/é"]}}}},
  "mcpServers": {"git": {"command": "mcp-server-git"}}, "history": ["\\ud83d"]}
""",
    "mcp.json": """// mine
{
\t"servers": {
\t\t"files": {"command": /* a */ "npx", "args": ["server-filesystem", // mine
\t\t\t"/é",],},
\t\t"git": {"type": "stdio", "command": "mcp-server-git"},
\t},
}
""",
    "settings.json": """{"mcp": {"servers": { // mine
  "files": {"command": "npx", "args": ["server-filesystem", "/é"]}, // mine
  "git": {"command": "mcp-server-git", "args": []}}}}""",
    "config.toml": """model = "m" # mine
[mcp_servers.files]
command = 'npx'
args = [
  "server-filesystem", # mine
  "/é",
]
[mcp_servers.git]
command = "mcp-server-git"
[mcp_servers.git.env]
A = "b"
""",
}
OWN = {"files": ["npx", "server-filesystem", "/é"], "git": ["mcp-server-git"]}
SAVED = {
    "plain": str.encode,
    "windows": lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
}


@pytest.fixture(autouse=True)
def own_home(home, monkeypatch):
    monkeypatch.setenv("CHECKVALVE_HOME", str(home))


def commands(file):
    servers = Config(file, file.read_bytes()).servers()
    return {at[-1]: [e["command"], *e.get("args", [])] for at, e in servers if "command" in e}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", FILES)
def test_it_can_be_run_twice_and_taken_back(name, saved, tmp_path, home):
    file, original = tmp_path / name, SAVED[saved](FILES[name])
    file.write_bytes(original)
    file.chmod(0o640)
    install(file, None, dry_run=True)
    assert list(tmp_path.iterdir()) == [file] and file.read_bytes() == original

    report = install(file, None, dry_run=False)
    for api, command in commands(file).items():
        options = ["--api", api, "--policies", str(home / "policies"), "--home", str(home)]
        assert command[command.index("mcp") :] == ["mcp", "run", *options, "--", *OWN[api]]
    changed = file.read_bytes()
    assert changed.count(b"mine") == original.count(b"mine")
    assert (tmp_path / report.copy).read_bytes() == original
    assert {path.stat().st_mode & 0o777 for path in (file, tmp_path / report.copy)} == {0o640}
    assert "api: files\n" in (home / "policies/files.yaml").read_text()

    assert install(file, None, dry_run=False).policies == [] and file.read_bytes() == changed
    assert uninstall(file, dry_run=False).restored and file.read_bytes() == original
    assert uninstall(file, dry_run=False).servers == []


@pytest.mark.parametrize("name", FILES)
def test_what_was_edited_since_outlasts_the_uninstall(name, tmp_path):
    (real := tmp_path / "dotfile").write_text(FILES[name])
    (file := tmp_path / name).symlink_to(real)
    install(file, None, dry_run=False)
    real.write_text(real.read_text().replace("/é", "/other"))
    assert uninstall(file, dry_run=False).copy
    assert commands(file) == OWN | {"files": ["npx", "server-filesystem", "/other"]}
    assert file.is_symlink()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", b'{"mcpServers": {\n"a": }}', "is not JSON.*line 2"),
        ("a.json", b"", "is not JSON"),
        ("a.json", b"[]", "names no MCP server"),
        ("a.json", "{}".encode("utf-16"), "not saved as UTF-8"),
        ("a.toml", b"[mcp_servers.a\n", "is not TOML.*line 1"),
    ],
)
def test_a_file_that_cannot_be_read_is_left_alone(name, content, cause, tmp_path):
    (file := tmp_path / name).write_bytes(content)
    with pytest.raises(CheckvalveError, match=cause):
        install(file, None, dry_run=False)
    assert list(tmp_path.iterdir()) == [file] and file.read_bytes() == content


def test_what_it_writes_starts_and_guards_the_server(tmp_path, home):
    program, *args = notes("${workspaceFolder}")
    servers = {
        "My Notes": {"command": program, "args": args, "env": {"KEY": "hunter2"}},
        "broken": {"command": sys.executable, "args": ["-c", "exit(4)", "--key=hunter2"]},
        "web": {"url": "https://tools.example/mcp"},
    }
    (file := tmp_path / ".mcp.json").write_text(json.dumps({"mcpServers": servers}))
    shown = checkvalve(home, "mcp", "install", file).stdout
    assert "My Notes: its policy is a draft" in shown and "web: NOT guarded" in shown
    assert "every call will be held" in shown and "exited with status 4" in shown
    assert "+ " in shown and "hunter2" not in shown
    assert checkvalve(home, "test", home / "policies").returncode == 0

    command = [
        word.replace("${workspaceFolder}", str(tmp_path)) for word in commands(file)["My Notes"]
    ]
    ports = {f"CHECKVALVE_{name}_PORT": "0" for name in ("PROXY", "GATEWAY", "ADMIN")}
    with Client(command, tmp_path / "another-home", **ports) as client:
        assert [client.verdict("get_note") for _ in range(2)] == ["ok", "ok"]
        assert len(Home(home).servers()) == 1
    assert lines_of(tmp_path / "effects") == []
    until(lambda: not Home(home).servers())


@pytest.mark.parametrize("is_quoted", [True, False])
def test_init_takes_a_command(tmp_path, home, is_quoted):
    command = [shlex.join(notes(tmp_path))] if is_quoted else ["--", *notes(tmp_path)]
    result = checkvalve(home, "init", "--out", tmp_path / "out", "--mcp", *command)
    assert "checkvalve mcp run --api notes" in result.stdout, result.stderr
    assert "upstream: stdio\n" in (tmp_path / "out/notes.yaml").read_text()


def test_a_file_with_one_server_wrapped_by_hand_is_copied_too(tmp_path):
    by_hand = {"command": "checkvalve", "args": ["mcp", "run", "--api", "mine", "--", "server"]}
    original = json.dumps({"mcpServers": {"mine": by_hand, "git": {"command": "mcp-server-git"}}})
    (file := tmp_path / "mcp.json").write_text(original)
    install(file, None, dry_run=False)
    assert (tmp_path / "mcp.json.before-checkvalve").read_text() == original
    assert [server.name for server in uninstall(file, dry_run=False).servers] == ["git"]
    assert file.read_text() == original


def test_a_later_install_keeps_the_first_copy(tmp_path):
    (file := tmp_path / "config.toml").write_text(FILES["config.toml"])
    copy = tmp_path / install(file, None, dry_run=False).copy
    file.write_text(file.read_text() + '[mcp_servers.more]\ncommand = "mcp-server-git"\n')
    install(file, None, dry_run=False)
    assert copy.read_text() == FILES["config.toml"]
    uninstall(file, dry_run=False)
    assert commands(file) == OWN | {"more": ["mcp-server-git"]}
