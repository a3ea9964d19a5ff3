import json
import signal
import subprocess
import time
from types import SimpleNamespace

import pytest

from checkvalve.cli.queue.items import whole_id
from checkvalve.core.errors import UsageError
from tests.commands.review.calls import held, refund
from tests.commands.review.terminal import Terminal
from tests.support.proxy import CHECKVALVE, call_id, clean_environment, message

PROMPT = "[q] quit > "


def queue_of(*items):
    return SimpleNamespace(get=lambda _: list(items))


def choose(terminal, key, call):
    terminal.type(key)
    asked = terminal.expect(" to confirm: ")
    terminal.type(f"{call[-4:]}\n")
    return asked


def test_no_typing_approves_or_settles_in_review(api, agent, proxy):
    call = held(refund(agent, 101))
    with Terminal(proxy, "queue", "review") as terminal:
        terminal.expect(PROMPT)
        for text in ("not a valid refund\n", "already refunded\n", "a\n", "ay\n"):
            for key in text:
                terminal.type(key)
                time.sleep(0.03)  # as fast as a person types
            terminal.expect(PROMPT)
        assert (proxy.item(call)["state"], api.writes) == ("held", [])
        asked = choose(terminal, "a", call)
        assert f'refund /refunds charge="ch_1" amount=101 by {agent.name}?' in asked
        terminal.expect("1 approved.")
    assert len(api.effects) == 1


def test_a_waiver_is_made_from_an_item_and_found_in_the_history(api, agent, proxy, token_of):
    call, as_ann = held(refund(agent, 101)), {"CHECKVALVE_TOKEN": token_of("ann")}
    with Terminal(proxy, "queue", "review", **as_ann) as terminal:
        terminal.expect(PROMPT)
        choose(terminal, "w", call)
        terminal.type("args.amount < 200\n1h\n1\nSmall ones.\n")
        assert f"is active: shop.refund by {agent.name} when" in terminal.expect(PROMPT)
    passed = call_id(refund(agent, 102))
    held(refund(agent, 103))
    (row,) = proxy.cli(
        "queue", "history", "--agent", agent.name, "--since=1h", **as_ann
    ).stdout.splitlines()[1:]
    assert all(
        part in row
        for part in (passed, "amount=102", "waived by ann", "Small ones.", "applied 200")
    )
    assert "waived by ann" in proxy.cli("trace", passed, **as_ann).stdout

    made = proxy.cli("waiver", "create", "--from", call[:8], "--for=1h", "--note=Outage.", "--json")
    waiver = json.loads(made.stdout)["id"]
    audit = proxy.cli("audit", proxy.folder / "policies", "--waivers").stdout
    assert f"The waiver {waiver}" in audit and waiver in proxy.cli("waiver", "list").stdout
    assert "is revoked" in proxy.cli("waiver", "revoke", waiver).stdout
    endless = proxy.cli("waiver", "create", "--action=shop.refund", "--note=x")
    assert (endless.returncode, "--for 2h" in endless.stderr, len(api.effects)) == (2, True, 1)


def test_review_approves_denies_skips_and_resolves(api, agent, proxy):
    calls = [held(refund(agent, amount)) for amount in (101, 102, 103)]
    api.fail_next(after="drop")
    lost = call_id(agent.post("/cases/lost/open"))
    with Terminal(proxy, "queue", "review") as terminal:
        first = terminal.expect(PROMPT)
        assert "4 to review" in first and "amount=101" in first and calls[1] not in first
        choose(terminal, "a", calls[0])
        assert f"{calls[0]}: sent and applied" in terminal.expect(PROMPT)
        terminal.type("d")
        terminal.expect("Note for the agent: ")
        terminal.type("Ask billing.\n")
        assert "amount=103" in terminal.expect(PROMPT)
        terminal.type("s")
        assert "[a] approve" not in terminal.expect(PROMPT)
        choose(terminal, "y", lost)
        terminal.expect("How do you know? ")
        terminal.type("\n")
        terminal.expect("1 approved, 1 denied, 1 skipped, 1 resolved. 1 still open.")
        assert terminal.ends() == 0
    assert [r["amount"] for r in api.refunds] == [101]
    assert "Ask billing." in message(refund(agent, 102))
    assert [proxy.item(call)["state"] for call in (calls[2], lost)] == ["held", "applied"]


def test_review_takes_no_key_from_before_an_item_was_shown(api, agent, proxy):
    first = held(refund(agent, 101))
    second = held(agent.post("/notes", json={"text": "\x1b[2J\x1b]0;title\x07\u202e"}))
    gate = api.gate_next()
    with Terminal(proxy, "queue", "review") as terminal:
        terminal.expect(PROMPT)
        choose(terminal, "a", first)
        gate.wait_until_reached()
        terminal.type("a")
        gate.open()
        assert "\\x1b[2J" in terminal.expect(PROMPT)
        assert b"\x1b[2J" not in terminal.raw and b"\x07" not in terminal.raw
        terminal.process.send_signal(signal.SIGINT)
        terminal.expect("1 approved. 1 still open.")
        assert terminal.ends() == 0
    assert (proxy.item(second)["state"], len(api.effects)) == ("held", 1)


def test_review_shows_an_item_anew_if_it_was_held_again(api, agent, proxy, charge):
    call = held(refund(agent, 101))
    with Terminal(proxy, "queue", "review") as terminal:
        terminal.expect(PROMPT)
        charge["flagged"] = True
        proxy.decide("approve", call)
        choose(terminal, "a", call)
        terminal.expect("was not approved")
        assert ("Why        The charge is flagged." in terminal.expect(PROMPT), api.writes) == (
            True,
            [],
        )
        choose(terminal, "a", call)
        terminal.expect("Nothing is waiting.")
    assert len(api.effects) == 1


def test_review_needs_a_terminal(proxy):
    result = proxy.cli("queue", "review")
    assert (result.returncode, "needs a terminal" in result.stderr) == (2, True)


def test_watch_follows_the_queue_in_a_terminal_and_in_a_pipe(agent, proxy):
    command = [*CHECKVALVE, "queue", "list", "--watch", "--json"]
    with (
        Terminal(proxy, "queue", "list", "--watch") as terminal,
        subprocess.Popen(
            command, env=clean_environment(proxy.home), stdout=subprocess.PIPE
        ) as pipe,
    ):
        try:
            terminal.expect("Nothing is waiting.")
            assert json.loads(pipe.stdout.readline()) == []
            call = held(refund(agent, 101))
            terminal.expect(call)
            assert [item["id"] for item in json.loads(pipe.stdout.readline())] == [call]
        finally:
            pipe.terminate()
        terminal.process.send_signal(signal.SIGINT)
        assert terminal.ends() == 0


def test_a_prefix_must_name_one_item():
    first, second = "c_12345678aaaaaaaa", "c_1299999999999999"
    queue = queue_of({"id": first}, {"id": second})
    assert [whole_id(queue, given) for given in ("c_123", "129", "c_7")] == [first, second, "c_7"]
    with pytest.raises(UsageError, match=f"starts 2 ids .{first}, {second}"):
        whole_id(queue, "c_12")
    with pytest.raises(UsageError, match="at least 4"):
        whole_id(queue, "c_123", least=4)
    with pytest.raises(UsageError):
        whole_id(queue_of({"id": first}), "")


def test_bulk_deny_takes_only_what_was_named_or_confirmed(api, agent, proxy):
    mine = [held(refund(agent, amount)) for amount in (101, 102)]
    others = [held(refund(proxy.agent(), amount)) for amount in (103, 104)]
    unasked = proxy.cli("queue", "deny", "--all")
    assert (unasked.returncode, "--yes" in unasked.stderr, len(proxy.queue())) == (2, True, 4)
    with Terminal(proxy, "queue", "deny", "--run", agent.run, "--note", "No.") as terminal:
        terminal.expect("Deny these 2?")
        late = held(refund(agent, 105))
        terminal.type("y\n")
        assert terminal.ends() == 0
    assert [item["id"] for item in proxy.queue()] == [*others, late]

    result = proxy.cli("queue", "deny", mine[0], others[0][:10], late[2:10], "--json")
    assert (result.returncode, f"{mine[0]} is denied" in result.stderr) == (1, True)
    assert [item["id"] for item in json.loads(result.stdout)] == [others[0], late]
    assert ([item["id"] for item in proxy.queue()], api.writes) == ([others[1]], [])


def test_bash_completes_the_id_of_a_held_call(agent, proxy, tmp_path):
    call = held(refund(agent, 101))
    program = tmp_path / "checkvalve"
    program.write_text(f'#!/bin/sh\nexec {" ".join(CHECKVALVE)} "$@"\n')
    program.chmod(0o755)
    script = f"""
        PATH={tmp_path}:$PATH
        eval "$(checkvalve completion bash)"
        COMP_WORDS=(checkvalve queue approve c_) COMP_CWORD=3
        _checkvalve_completion checkvalve
        echo "${{COMPREPLY[@]}}"
    """
    result = subprocess.run(
        ["bash", "-c", script], env=clean_environment(proxy.home), capture_output=True, check=True
    )
    assert result.stdout.decode().split() == [call]


def test_list_starts_without_the_servers_libraries(agent, proxy):
    call = held(refund(agent, 101))
    result = proxy.cli("queue", "list", "--action", "refund", PYTHONPROFILEIMPORTTIME="1")
    loaded = {line.rpartition("| ")[2].strip().split(".")[0] for line in result.stderr.splitlines()}
    assert call in result.stdout and "click" in loaded
    assert not loaded & {"mitmproxy", "aiohttp", "redis", "jsonschema", "cel_expr_python"}
