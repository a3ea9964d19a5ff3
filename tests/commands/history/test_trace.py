"""What `trace` says of a run and of a call."""

import http.client
import json
import re

import pytest

from tests.commands.history.commands import command, exported, reported
from tests.support.proxy import call_id, verdict
from tests.support.waiting import until

POLICY = """
holds: {wait: 0s}
redact: [ssn]
resources:
  charge: {read: "GET /charges/{id}", watch: [refunded]}
  person: {read: "GET /people/{ssn}"}
  note: {read: "GET /notes/{id}"}
actions:
  refund:
    match: POST /refunds
    state: {charge: charge(args.charge)}
    vars: {left: state.charge.amount - state.charge.refunded}
    rules:
      - {block: args.amount > vars.left, reason: "Only ${vars.left} is left."}
      - {hold: args.amount > 500, reason: Large.}
      - {block: args.amount == 13, reason: Unlucky., shadow: true}
    dedupe: {key: [args.charge, args.amount]}
    reconcile:
      read: GET /refunds?charge=${args.charge}
      found: response.body.data.filter(r, r.amount == args.amount)
  edit:
    match: PUT /notes/{id}
    state: {note: note(path.id)}
    undo: {send: "PUT /notes/${path.id}", json: {text: "${state.note.text}"}}
  person:
    match: POST /people/{ssn}
    vars: {copy: "'of ' + args.password"}
    rules: [{block: "path.ssn != args.password", reason: "No ${path.ssn} ${vars.copy}"}]
  pay:
    match: POST /pay
    vars: {copy: "args.card.number + headers['x-functions-key']"}
    rules: [{hold: true, reason: "Is ${vars.copy} right?"}]
  watched: {match: POST /watched, shadow: true, rules: [{block: true, reason: Never.}]}
  open: {match: POST /open, vars: {who: "args.?ssn.orValue('')"}, remember: {who: vars.who}}
  recall: {match: POST /recall, vars: {again: "[run.memory.who, args.key]"}}
  close: {match: POST /close}
workflows:
  ticket:
    key: args.ticket
    initial: new
    transitions:
      - {action: open, from: new, to: open, remember: {whose: "args.?ssn.orValue('')"}}
      - {action: close, from: open, to: closed}
"""


@pytest.fixture
def agent(proxy, api):
    yield proxy.agent()
    proxy.close_clients()


def charge(api, agent):
    """Its name, and the id of the agent's read of it."""
    name = f"ch_{agent.run[-6:]}"
    api.records[f"/charges/{name}"] = {"amount": 1000, "refunded": 0}
    return name, call_id(agent.get(f"/charges/{name}"))


def refund(agent, name, amount, **more):
    return agent.post("/refunds", json={"charge": name, "amount": amount, **more})


def sheet(proxy, call):
    """With each section on one line."""
    result = command(proxy.home, "trace", call)
    assert result.status == 0, result.err
    assert len(result.out.splitlines()) <= 24
    return re.sub(r"\n +", " ", result.out)


def test_a_double_refund_is_explained_on_one_screen(proxy, api, agent):
    name, read = charge(api, agent)
    api.fail_next(after=500)
    first = call_id(refund(agent, name, 300))
    restarted = proxy.agent(key=agent.key)
    assert verdict(refund(restarted, name, 300)) == "replayed"

    (retry,) = reported(proxy.home, "trace", restarted.run)
    assert (retry["verdict"], retry["outcome"], retry["caused_by"]) == ("replayed", None, [first])
    assert (retry["action"], retry["policy"]) == ("refund", proxy.about["policy"])
    calls = reported(proxy.home, "trace", retry["id"])
    assert [(c["id"], c["outcome"], c["caused_by"]) for c in calls] == [
        (read, None, []),
        (first, "applied", [read]),
        (retry["id"], None, [first]),
    ]
    text = sheet(proxy, retry["id"])
    assert f"replayed. It was not sent. The agent got the reply to {first} again." in text
    assert re.search(f"Repeats +{first}, .* in run {agent.run}, with the same arguments", text)
    assert re.search("unknown 500.*applied 200: A read-back found its effect", text)
    assert re.search("Why twice +The first call looked failed to the agent.*500", text)
    assert re.search(rf"charge\({name}\), read \S+s before in {read}: refunded=0", text)
    # The agent is only ever told the first call's id.
    assert re.search(f"Retried +{retry['id']}, .*{restarted.run}: replayed", sheet(proxy, first))


def test_a_retry_after_a_hang_up_says_that_the_reply_never_arrived(proxy, api, agent):
    name, _ = charge(api, agent)
    gate = api.gate_next()
    connection = http.client.HTTPConnection("127.0.0.1", proxy.port("gateway"))
    headers = {**agent.headers, "Content-Type": "application/json"}
    connection.request("POST", "/shop/refunds", json.dumps({"charge": name, "amount": 5}), headers)
    gate.wait_until_reached()
    connection.close()
    agent.get("/charges/other")  # by now the server has seen the hang-up
    gate.open()
    until(lambda: reported(proxy.home, "trace", agent.run)[1]["outcome"] == "applied")
    assert "never reached the agent" in sheet(proxy, call_id(refund(agent, name, 5)))


def test_a_refusal_shows_its_rule_what_changed_and_what_it_repeats(proxy, api, agent):
    name, _ = charge(api, agent)
    first = call_id(refund(agent, name, 13))
    assert "Shadow rule shop.refund#3 would have blocked it: Unlucky." in sheet(proxy, first)

    text = sheet(proxy, call_id(refund(agent, name, 990)))
    assert "blocked. It was not sent. Only 987 is left." in text
    assert re.search(r"shop.refund#1  block: args.amount > vars.left \(\S+yaml:\d+\)", text)
    assert "it saw args.amount=990 vars.left=987" in text
    assert f"changed by its own write {first}: refunded=13" in text

    mismatch = call_id(refund(agent, name, 13, why="again"))
    assert re.search(f"mismatch.*\n(.*\n)*Repeats +{first}", sheet(proxy, mismatch))

    api.refund(name, 7)
    stale = sheet(proxy, call_id(refund(agent, name, 1)))
    assert "refunded went from 13 to 20 since the agent read it" in stale


def test_a_hold_shows_who_approved(proxy, api, agent):
    held = call_id(refund(agent, charge(api, agent)[0], 600))
    assert "held. It has not been sent, and waits. Large." in sheet(proxy, held)
    proxy.decide("approve", held, reviewer="ana", note="Asked the customer.")
    assert "approved by ana: Note: Asked the customer." in sheet(proxy, held)
    call = reported(proxy.home, "trace", agent.run)[-1]
    assert (call["verdict"], call["outcome"]) == ("allowed", "applied")


def test_a_timeline_has_children_steps_shadow_verdicts_and_the_rollback(proxy, api, agent):
    child = proxy.agent(name="helper", run=f"{agent.run}.child")
    proxy.admin.post(f"/v1/runs/{agent.run}/labels", json={"team": "billing"})
    api.records["/notes/1"] = {"text": "old"}
    opened = call_id(agent.post("/open", json={"ticket": agent.run}))
    closed = call_id(child.post("/close", json={"ticket": agent.run}))
    proxy.agent().post("/watched", json={"of": "another run"})
    watched = call_id(agent.post("/watched", json={}))
    edit = call_id(child.put("/notes/1", json={"text": "new"}))
    proxy.admin.post(f"/v1/runs/{agent.run}/rollback", json={"by": "ana", "to": watched})

    calls = reported(proxy.home, "trace", agent.run)
    assert calls == proxy.admin.get(f"/v1/trace/{agent.run}").json()
    undo = edit.replace("c_", "u_")
    assert [(c["id"], c["outcome"], c["caused_by"]) for c in calls] == [
        (opened, "applied", []),
        (closed, "applied", [opened]),
        (watched, "applied", []),
        (edit, "undone", []),
        (undo, "applied", [edit]),
    ]
    assert re.search(
        f'4 calls.*labelled team="billing".*{opened}.*Workflow ticket: new -> open.*'
        rf"{closed}  \[helper in {child.run}\].*It would have been blocked: Never.*"
        f"applied 200 -> undone by ana.*being rolled back to {watched} by ana.*"
        f"{undo} .*undo of {edit}: PUT /notes/1.*was rolled back",
        command(proxy.home, "trace", agent.run).out,
        re.DOTALL,
    )
    assert f"was open in ticket, after {opened}" in sheet(proxy, closed)
    assert "It took effect, and was undone." in sheet(proxy, edit)
    assert re.search(f"Undoes +{edit}", sheet(proxy, undo))


def test_secrets_and_escape_codes_reach_no_output(proxy, api, agent):
    body = {"password": "hunter2-x", "\x1b[2J": "\x1b]0;x\x07\n\u202e"}
    refused = call_id(agent.post("/people/078-05-1120?token=in-the-url", json=body))
    proxy.admin.post(f"/v1/runs/{agent.run}/labels", json={"api_key": "in-a-label"})
    proxy.admin.post(f"/v1/runs/{agent.run}/freeze", json={"note": "\x1b[31m"})
    outputs = [
        command(proxy.home, "trace", name, *flags).out
        for name in (refused, agent.run)
        for flags in ((), ("--json",))
    ]
    outputs.append(command(proxy.home, "log", "export").out)
    for output in outputs:
        assert refused in output and output.replace("\n", "").isprintable()
        for secret in ("078-05", "hunter2", "in-the-url", "in-a-label", agent.key):
            assert secret not in output


def test_a_secret_is_masked_under_another_name(proxy, api, agent):
    ticket = {"ticket": agent.run}
    replies = [
        agent.post("/open", json={**ticket, "ssn": "219-09-9999"}),
        agent.post("/close", json=ticket),
        agent.post("/recall?key=a-maps-key&sig=a-signed-url", json={}),
    ]
    assert set(map(verdict, replies)) == {"allowed"}
    log = command(proxy.home, "log", "export", "--run", agent.run).out
    assert '"whose":"***"' in log and '"again":["***","***"]' in log
    assert not re.search("219-09|a-maps-key|a-signed-url", log)


def test_secrets_that_are_known_by_their_place_are_masked_too(proxy, api, agent):
    agent.get("/people/hush-1")
    form = {"card[number]": "hush-2", "a": '[{"ssn": "hush-3"}]', "b": '{ "ssn": "hush-4"}'}
    held = agent.post("/pay?key=hush-5", data=form, headers={"X-Functions-Key": "hush-6"})
    shown = command(proxy.home, "log", "export", "--run", agent.run).out
    shown += json.dumps([proxy.queue(agent.run), proxy.item(call_id(held))])
    assert "Is ****** right?" in shown and re.findall(r".{0,40}hush-.", shown) == []


@pytest.mark.parametrize(
    ("args", "status"),
    [
        (("log", "verify", "--head", "\udcff"), 2),
        (("log", "export", "--since", "9" * 400 + "d"), 0),
        (("drift", "--split", "99999999999d"), 1),
        (("drift", "--split", "9999-12-31T23:59-12:00"), 1),
    ],
)
def test_odd_options_are_no_crash(proxy, agent, args, status):
    agent.get("/anything")
    assert command(proxy.home, *args).status == status


def test_operators_actions_are_in_the_log(proxy, agent):
    proxy.admin.post(f"/v1/runs/{agent.run}/freeze", json={"by": "ana"})
    proxy.admin.post(f"/v1/runs/{agent.run}/resume", json={"by": "ana"})
    proxy.admin.post("/v1/workflows/ticket", json={"key": "k", "state": "open", "by": "ana"})
    made = proxy.admin.post("/v1/tokens", json={"reviewer": "bo"}).json()
    proxy.admin.post(f"/v1/tokens/{made['id']}/revoke")
    last = exported(proxy.home)[-5:]
    assert [(e["kind"], e.get("by") or e["grant"]["name"]) for e in last] == [
        *[("frozen", "ana"), ("resumed", "ana"), ("workflow", "ana")],
        *[("token_created", "bo"), ("token_revoked", "bo")],
    ]
    assert {event["policy"] for event in last[:3]} == {proxy.about["policy"]}
    assert made["token"] not in str(last)


@pytest.mark.parametrize("name", ["nobody", "c_0123456789abcdef", "*", "#seals", "a/b é\udcff"])
def test_an_unknown_run_or_id_gets_a_clear_error(proxy, name):
    for args in (["trace", name], ["log", "export", "--run", name]):
        result = command(proxy.home, *args)
        assert (result.status, result.out) == (1, "")
        assert "the log has no run" in result.err
