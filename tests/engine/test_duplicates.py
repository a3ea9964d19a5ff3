import gzip
import uuid

import pytest
from aiohttp import web

from tests.support.proxy import call_id, hang_up, message, verdict
from tests.support.stores import events, wait_for_calls
from tests.support.waiting import sleep, until

POLICY = """
unmatched: {write: allow}
holds: {wait: 0s}
resources:
  doc: {read: "GET /docs/{id}"}
actions:
  publish: {match: "POST /docs/{id}/{verb}", state: {doc: doc(path.id)}}
  order: {match: POST /orders, dedupe: {ignore: [sent, meta.trace]}}
  brief: {match: POST /brief, dedupe: {window: 300ms}}
  once: {match: POST /once, dedupe: {then: block}}
  ask: {match: POST /ask, dedupe: {then: hold}}
  pay: {match: POST /pay, dedupe: {key: [args.invoice]}}
  pay_or_ask: {match: POST /pay-or-ask, dedupe: {key: [args.invoice], then: hold}}
  ship: {match: POST /ship, dedupe: {key: [args.order], scope: api}}
  tick: {match: POST /tick, dedupe: false}
  search: {match: POST /search, effect: read}
"""


def new_key():
    return {"Idempotency-Key": uuid.uuid4().hex}


def hang_up_on(api, agent, path, **request):
    """The upstream commits, and answers only when the agent has gone."""
    gate = api.gate_next()
    hang_up(agent, gate, path, **request)
    gate.open()


@pytest.mark.real
def test_retry_under_a_new_key_after_hanging_up_gets_the_stored_reply(api, agent):
    hang_up_on(api, agent, "/things", json={"n": 1}, headers=new_key())
    retry = agent.post("/things", json={"n": 1}, headers=new_key())
    assert (retry.status_code, verdict(retry), retry.json()) == (200, "replayed", {"effect": 1})
    assert len(api.effects) == 1


def test_unheard_reply_stays_a_duplicate_across_other_writes(api, agent, proxy):
    hang_up_on(api, agent, "/things", json={"n": 1})
    until(lambda: "applied" in [event["kind"] for event in events(proxy, agent.run)])
    agent.post("/things", json={"n": 2})
    assert verdict(agent.post("/things", json={"n": 1})) == "replayed"
    assert verdict(agent.post("/things", json={"n": 1})) == "replayed"
    agent.post("/things", json={"n": 3})
    assert verdict(agent.post("/things", json={"n": 1})) == "allowed"
    assert len(api.effects) == 4


@pytest.mark.parametrize("path", ["/things", "/docs/1/publish"])
@pytest.mark.real
def test_fifty_equal_posts_at_once(api, agent, proxy, pool, path):
    gate = api.gate_next()
    calls = [pool.submit(agent.post, path, json={"n": 1}, headers=new_key()) for _ in range(50)]
    gate.wait_until_reached()
    wait_for_calls(proxy, agent.run, 50)
    gate.open()
    replies = [call.result() for call in calls]
    assert len(api.effects) == 1
    assert {(r.status_code, r.content, call_id(r)) for r in replies} == {
        (200, b'{"effect": 1}', call_id(replies[0]))
    }
    assert sorted(map(verdict, replies)) == ["allowed"] + ["replayed"] * 49


def test_two_credentials_with_one_key_and_body_do_not_meet(api, proxy, door):
    key = new_key()
    replies = [proxy.agent(door, run="one").post("/things", json={}, headers=key) for _ in "ab"]
    assert [(verdict(r), r.json()["effect"]) for r in replies] == [("allowed", 1), ("allowed", 2)]


def test_used_key_with_a_new_body_is_a_mismatch_also_in_flight(api, agent, proxy, pool):
    key, gate = new_key(), api.gate_next()
    first = pool.submit(agent.post, "/things", json={"n": 1}, headers=key)
    gate.wait_until_reached()
    during = agent.post("/things", json={"n": 2}, headers=key)
    gate.open()
    assert first.result().status_code == 200
    quoted = {"Idempotency-Key": f'"{key["Idempotency-Key"]}"'}
    after = agent.post("/things", json={"n": 2}, headers=quoted)
    assert [(r.status_code, verdict(r)) for r in (during, after)] == [(422, "mismatch")] * 2
    assert len(api.effects) == 1


def test_key_is_honoured_where_equality_alone_would_not_be(api, agent):
    first, second = new_key(), new_key()
    agent.post("/things", json={"n": 1}, headers=first)
    assert verdict(agent.post("/things", json={"n": 1}, headers=second)) == "replayed"
    agent.post("/things", json={"n": 2})
    for key in (first, second):
        assert verdict(agent.post("/things", json={"n": 1}, headers=key)) == "replayed"
    assert len(api.effects) == 2


def test_put_then_delete_and_different_uploads_are_all_sent(api, agent):
    agent.put("/files/a")
    agent.delete("/files/a")
    for content in (b"\xff\x00one", b"\xfe\x00one", b"\xfe\x00one"):
        agent.put("/files/a", content=content, headers={"Content-Type": "image/png"})
    assert [seen.method for seen in api.effects] == ["PUT", "DELETE", "PUT", "PUT"]


def test_a_a_is_sent_once_and_a_b_a_in_full(api, agent):
    verdicts = [verdict(agent.post("/things", json={"n": n})) for n in "AABA"]
    assert verdicts == ["allowed", "replayed", "allowed", "allowed"]
    assert len(api.effects) == 3


def test_a_failed_write_in_between_does_not_lift_the_duplicate(api, agent):
    agent.post("/things", json={"n": "A"})
    api.fail_next(before=400)
    agent.post("/things", json={"n": "B"})
    assert verdict(agent.post("/things", json={"n": "A"})) == "replayed"


def test_a_run_that_got_a_replay_can_also_do_a_b_a(api, agent, proxy, door):
    other = proxy.agent(door, key=agent.key)
    agent.post("/things", json={"n": "A"})
    verdicts = [verdict(other.post("/things", json={"n": n})) for n in "ABA"]
    assert verdicts == ["replayed", "allowed", "allowed"]


@pytest.mark.parametrize(
    ("method", "mine", "theirs", "expected"),
    [
        ("PUT", "/flags/x", "/flags/x", "allowed"),
        ("PUT", "/flags/x", "/flags/y", "replayed"),
        ("POST", "/docs/1/publish", "/docs/1/hide", "allowed"),
        ("POST", "/docs/1/publish", "/docs/2/hide", "replayed"),
        ("POST", "/things", "/things", "replayed"),
    ],
)
def test_anyones_write_to_the_same_thing_lifts_it(agent, proxy, method, mine, theirs, expected):
    agent.request(method, mine, json={"on": True})
    proxy.agent().request(method, theirs, json={"on": False})
    assert verdict(agent.request(method, mine, json={"on": True})) == expected


@pytest.mark.real
def test_spelling_does_not_make_a_write_different(api, agent):
    as_json = {"Content-Type": "application/json"}
    agent.post("/things?x=1&y=2", content=b'{"a": 1, "b": [2]}', headers=as_json)
    agent.post("/things/?y=2&x=%31", content=b'{"b":[2.0],"a":1}', headers=as_json)
    zipped = {**as_json, "Content-Encoding": "gzip"}
    agent.post("/things?x=1&y=2", content=gzip.compress(b'{"a":1,"b":[2]}'), headers=zipped)
    for _ in range(2):  # a new boundary each time
        agent.post("/things", data={"a": "1"}, files={"f": ("f.bin", b"\x00\x01")})
    assert len(api.effects) == 2


def test_a_failed_call_may_be_made_again(api, agent):
    key = new_key()
    api.fail_next(before=402)
    replies = [agent.post("/orders", json={"n": 1}, headers=key) for _ in range(2)]
    assert [(r.status_code, verdict(r)) for r in replies] == [(402, "allowed"), (200, "allowed")]
    assert len(api.effects) == 1


@pytest.mark.parametrize("method", ["POST", "PUT", "DELETE"])
@pytest.mark.parametrize(("fault", "status"), [("drop", 502), (500, 500)])
@pytest.mark.real
def test_an_unknown_write_is_never_sent_again(api, agent, method, fault, status):
    agent.get("/warm")  # on a reused connection, aiohttp would resend PUT and DELETE by itself
    api.fail_next(after=fault)
    first = agent.request(method, "/things/1", json={"n": 1})
    assert (first.status_code, verdict(first)) == (status, "unknown")
    agent.post("/things", json={"n": 2})
    retry = agent.request(method, "/things/1", json={"n": 1}, headers=new_key())
    assert (retry.status_code, verdict(retry), call_id(retry)) == (428, "unknown", call_id(first))
    assert [seen.path for seen in api.writes] == ["/things/1", "/things"]


def test_window_covers_other_runs_other_writes_and_ignored_fields(api, agent, proxy, door):
    agent.post("/orders", json={"n": 1, "sent": 1, "meta": {"trace": "a"}})
    agent.post("/orders", json={"n": 2})
    again = proxy.agent(door, key=agent.key).post("/orders", json={"n": 1, "sent": 2})
    assert (verdict(again), again.json(), len(api.effects)) == ("replayed", {"effect": 1}, 2)


def test_after_the_window_it_is_sent_again(api, agent):
    agent.post("/brief", json={})
    sleep(0.5)
    assert verdict(agent.post("/brief", json={})) == "allowed"


def test_then_block(api, agent):
    first, second = agent.post("/once", json={}), agent.post("/once", json={})
    assert (second.status_code, verdict(second), len(api.effects)) == (403, "blocked", 1)
    assert call_id(first) in message(second)


def test_then_hold_lets_a_person_allow_one_repeat(api, agent, proxy):
    agent.post("/ask", json={})
    held = agent.post("/ask", json={})
    assert (verdict(held), len(api.effects)) == ("held", 1)
    assert proxy.decide("approve", call_id(held))["state"] == "applied"
    assert agent.post("/ask", json={}).json() == {"effect": 2}
    assert (verdict(agent.post("/ask", json={})), len(api.effects)) == ("held", 2)


def test_same_intent_with_another_payload(api, agent, proxy, door):
    agent.post("/pay", json={"invoice": 7, "memo": "a"})
    other = agent.post("/pay", json={"invoice": "7", "memo": "b"})
    assert (other.status_code, verdict(other), len(api.effects)) == (422, "mismatch", 1)
    assert verdict(proxy.agent(door).post("/pay", json={"invoice": 7})) == "allowed"
    assert verdict(agent.post("/pay", json={"invoice": None})) == "blocked"


@pytest.mark.real
def test_one_of_many_payloads_with_one_intent_is_sent(api, agent, pool):
    replies = pool.map(lambda n: agent.post("/pay", json={"invoice": 1, "n": n}), range(20))
    assert sorted(map(verdict, replies)) == ["allowed"] + ["mismatch"] * 19
    assert len(api.effects) == 1


def test_intent_under_then_hold(api, agent, proxy):
    agent.post("/pay-or-ask", json={"invoice": 7, "memo": "a"})
    held = agent.post("/pay-or-ask", json={"invoice": 7, "memo": "b"})
    assert (verdict(held), len(api.effects)) == ("held", 1)
    proxy.decide("approve", call_id(held))
    assert len(api.effects) == 2


def test_scope_api_counts_across_identities_and_shares_no_reply(api, proxy, door):
    order = {"order": uuid.uuid4().hex}
    replies = [proxy.agent(door).post("/ship", json=order) for _ in range(2)]
    assert (list(map(verdict, replies)), len(api.effects)) == (["allowed", "mismatch"], 1)


def test_dedupe_false_sends_each_call_that_is_meant(api, agent, pool):
    replies = list(pool.map(lambda _: agent.post("/tick", json={}), range(10)))
    assert sorted(reply.json()["effect"] for reply in replies) == list(range(1, 11))


def test_dedupe_false_still_knows_the_retry_of_a_call_in_flight(api, agent, proxy, pool):
    gate = api.gate_next()
    hang_up(agent, gate, "/tick", json={})
    retry = pool.submit(agent.post, "/tick", json={})
    wait_for_calls(proxy, agent.run, 2)
    gate.open()
    assert (verdict(retry.result()), len(api.effects)) == ("replayed", 1)


def test_reads_are_never_deduplicated(api, agent):
    key = new_key()
    assert [agent.post("/search", json={}, headers=key).json()["effect"] for _ in "ab"] == [1, 2]


@pytest.mark.real
def test_a_compressed_reply_is_replayed_in_a_form_that_the_retry_accepts(api, agent):
    async def zipped(request):
        return web.Response(body=gzip.compress(b"done"), headers={"Content-Encoding": "gzip"})

    api.handlers["/things"] = zipped
    agent.post("/things", json={})
    retry = agent.post("/things", json={}, headers={"Accept-Encoding": "identity"})
    assert (retry.content, "Content-Encoding" in retry.headers) == (b"done", False)
    assert len(api.requests) == 1


def test_any_token_header_tells_two_accounts_apart(api, proxy):
    agent = proxy.agent(key=None)
    for who, attempt in [("alice", "1"), ("alice", "2"), ("bob", "3")]:
        agent.post("/mint", headers={"X-Vault-Token": who, "X-CSRF-Token": attempt})
    assert [seen.header("X-Vault-Token") for seen in api.effects] == ["alice", "bob"]
