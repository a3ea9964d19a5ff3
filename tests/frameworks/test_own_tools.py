"""Real agents run real commands, under `checkvalve run`. Each command adds a line to one file."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.conversations.serving import events
from tests.support.model import Model, Say
from tests.support.proxy import CHECKVALVE, Proxy
from tests.support.waiting import until

HERE = Path(__file__).parent
POLICY = """
holds: {wait: 60s}
actions:
  shell:
    match: [tool shell, tool Bash]
    rules:
      - {block: "args.command.contains('forbidden')", reason: That is never done.}
      - {hold: "args.command.contains('risky')", reason: That needs a person.}
"""
QUIET = ["DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER", "DISABLE_ERROR_REPORTING"]
QUIET += ["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "OPENAI_AGENTS_DISABLE_TRACING"]
CLAUDE = ["node", HERE.parent / "node/node_modules/@anthropic-ai/claude-code/cli-wrapper.cjs"]
CLAUDE += ["--print", "--verbose", "--input-format=stream-json", "--output-format=stream-json"]
CLAUDE += ["--model=scripted", "--tools=Bash", "--allowedTools=Bash"]


def script(asked):
    """`Add: a b` is one reply with two calls."""
    words = asked.user.rpartition("Add: ")[2].split()
    if asked.results or not asked.body.get("tools"):
        return Say("Done.")
    tool = "Bash" if asked.format == "anthropic" else "shell"
    return Say("I will.", [(tool, {"command": f"echo {w} >> effects"}) for w in words], True)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Model(script) as openai, Model(script) as anthropic:
        args = ["--conversations", "--unknown-hosts=block", "--pack=openai", "--pack=anthropic"]
        args += [f"--upstream=openai={openai.url}/v1", f"--upstream=anthropic={anthropic.url}"]
        with Proxy(tmp_path_factory.mktemp("tools"), {"local": ("model", POLICY)}, *args) as proxy:
            yield proxy, openai, anthropic


@contextlib.contextmanager
def started(proxy, client, model, folder):
    """Gives a function that says one thing to the agent, and returns its last words."""
    (home := folder / "home").mkdir()
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "CHECKVALVE_HOME": str(proxy.home)}
    env |= {"ANTHROPIC_BASE_URL": model.url, "ANTHROPIC_API_KEY": "dummy"}
    env |= dict.fromkeys(QUIET, "1")
    own = [HERE / ".venv/bin/python", HERE / "services/with_shell.py", client, model.url]
    line = [*CHECKVALVE, "run", "--run", client, "--", *(CLAUDE if client == "claude" else own)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, line)), env=env, cwd=folder, **pipes) as process:

        def say(text):
            message = {"type": "user", "message": {"role": "user", "content": text}}
            print(json.dumps(message), file=process.stdin, flush=True)
            return next(e for e in map(json.loads, process.stdout) if e["type"] == "result")[
                "result"
            ]

        try:
            yield say
        finally:
            process.terminate()


@pytest.mark.parametrize("client", ["openai-agents", "langgraph", "claude"])
def test_a_blocked_command_does_nothing_and_a_held_one_runs_once(site, client, tmp_path, threads):
    proxy, model = site[0], site[2 if client == "claude" else 1]
    (effects := tmp_path / "effects").touch()
    with started(proxy, client, model, tmp_path) as say:
        assert "That is never done." in say("Add: forbidden")
        assert effects.read_text() == ""

        turn = threads.submit(say, "Add: risky")
        (held,) = until(proxy.queue)
        assert (held["operation"].split()[0], effects.read_text()) == ("tool", "")
        if client == "claude":
            assert (
                "tool Bash, proposed by the model" in proxy.cli("queue", "show", held["id"]).stdout
            )
        proxy.decide("approve", held["id"])
        assert (turn.result(60), effects.read_text()) == ("Done.", "risky\n")

        assert say("Add: forbidden plain") == "Done."
    assert effects.read_text() == "risky\nplain\n"
    assert str(model.asked[-1].history).count("That is never done.") >= 2
    calls = [event for event in events(proxy, client) if event.get("api") == "local"]
    assert [event["kind"] for event in calls] == [
        *("refused", "held", "approved", "sending", "applied"),
        *("refused", "sending", "applied"),
    ]
    assert len({event["run"] for event in calls}) == 1
    if client == "claude":
        for event in calls[:2]:
            traced = proxy.cli("trace", event["call"]).stdout
            assert 'It proposed "Bash"' in traced and event["facts"]["args"]["command"] in traced
            assert ".invalid" not in traced
