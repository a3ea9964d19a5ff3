"""A call through a real server becomes a test that gives the same verdict offline."""

import json

import pytest
import yaml

from checkvalve.history.source import open_log
from tests.support.proxy import Proxy, call_id, verdict

POLICY = """
holds: {wait: 0s}
redact: [iban]
resources:
  charge: {read: "GET /charges/{id}", watch: [refunded]}
actions:
  refund:
    match: POST /refunds
    schema: {properties: {amount: {type: integer}}}
    state: {charge: charge(args.charge)}
    rules:
      - {require: state.charge != null, reason: No such charge.}
      - {hold: args.amount > 100, reason: That is much.}
  note: {match: POST /notes}
  pay: {match: POST /pay, rules: [{block: "args.iban.startsWith('XX')", reason: Not there.}]}
  trial: {match: POST /trials, shadow: true, rules: [{block: true, reason: Not yet.}]}
  cancel: {match: mcp cancel, rules: [{hold: args.id == 7, reason: Seven.}]}
  ship: {match: "POST /orders/{id}/ship"}
limits:
  notes: {actions: [note], max: 1, per: run.id}
workflows:
  order: {key: path.id, initial: new, transitions: [{action: ship, from: new, to: shipped}]}
"""


@pytest.fixture(scope="module")
def server(shared_api, tmp_path_factory):
    with Proxy(tmp_path_factory.mktemp("proxy"), {"shop": (shared_api.url, POLICY)}) as server:
        yield server


@pytest.fixture
def agent(server, api, monkeypatch):
    monkeypatch.setenv("CHECKVALVE_HOME", str(server.home))
    api.records["/charges/ch_1"] = {"amount": 500, "refunded": 0}
    return server.agent()


@pytest.fixture
def export(server, command, write):
    def export(response, call=None):
        policies = server.folder / "policies"
        result = command("test", policies, "--from-call", call or call_id(response)[:-2])
        assert result.exit_code == 0, result.output
        write("call.test.yaml", result.stdout)
        assert command("test", "call.test.yaml", "--policies", policies).exit_code == 0
        (steps,) = yaml.safe_load(result.stdout)["tests"].values()
        assert steps[-1].get("expect", steps[-1].get("again")) == verdict(response)
        return steps

    return export


def test_a_held_form_with_awkward_text(agent, export):
    form = {"charge": "ch_1", "amount": 200, "note": "no: #1\n\x1b é", "n": "007", "iban": "DE12"}
    state, call = export(agent.post("/refunds?dry=1", data=form))
    assert state == {"upstream": {"GET /charges/ch_1": {"amount": 500, "refunded": 0}}}
    assert call == {
        "call": "POST /refunds?dry=1",
        "form": {**form, "iban": "***"},
        "expect": "held",
        "fired": ["shop.refund#2"],
    }


def test_a_stale_call_comes_with_its_read(agent, api, export):
    agent.get("/charges/ch_1")
    api.records["/charges/ch_1"]["refunded"] = 9
    assert (
        export(agent.post("/refunds", json={"charge": "ch_1", "amount": 1}))[-1]["expect"]
        == "stale"
    )


def test_other_verdicts_and_what_they_rest_on(agent, export):
    missing = export(agent.post("/refunds", json={"charge": "none", "amount": 1}))
    assert missing[0] == {"upstream": {"GET /charges/none": 404}}
    assert export(agent.post("/notes", json={"n": 1}))[-1]["expect"] == "allowed"
    assert export(agent.post("/notes", json={"n": 2}))[0] == {"used": {"shop.notes": 1}}
    agent.post("/orders/1/ship")
    assert export(agent.post("/orders/1/ship", json={"n": 2}))[0]["state"] == "shipped"
    assert export(agent.post("/trials"))[-1]["shadow"] == "blocked"
    assert "no field" in export(agent.post("/refunds", json={"charge": "ch_1"}))[-1]["reason"]
    params = {"name": "cancel", "arguments": {"id": 7}}
    tool = agent.post(
        "/mcp", json={"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    )
    assert export(tool)[-1]["call"] == "mcp cancel"


def test_a_duplicate_comes_with_the_call_that_it_repeats(agent, server, export):
    refund = {"charge": "ch_1", "amount": 300}
    server.decide("deny", call_id(agent.post("/refunds", json=refund)))
    again = agent.post("/refunds", json=refund)
    with open_log() as log:
        *_, last = (event for event in log.export(run=agent.run) if event["kind"] == "refused")
    steps = [step for step in export(again, last["call"]) if "wait" not in step]
    assert steps[1]["json"] == refund
    assert steps[2:] == [{"deny": "last"}, {"again": "denied"}]


def test_a_verdict_that_rests_on_a_masked_value_is_reported(agent, server, command):
    blocked = call_id(agent.post("/pay", json={"iban": "XX12345"}))
    result = command("test", server.folder / "policies", "--from-call", blocked, "--json")
    assert (result.exit_code, json.loads(result.stdout)["passes"]) == (1, False)
    assert "does not pass yet" in result.stderr
    assert "XX12345" not in result.output


def test_calls_that_cannot_be_exported(agent, server, refused):
    as_json = {"Content-Type": "application/json"}
    invalid = call_id(agent.post("/refunds", content=b"{", headers=as_json))
    agent.post("/notes")
    for start, cause in [(invalid, "not in the log"), ("c_none", "no call"), ("c_", "give more")]:
        assert cause in refused("test", server.folder / "policies", "--from-call", start)
