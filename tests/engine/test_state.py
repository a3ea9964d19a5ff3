import pytest
from aiohttp import web

from tests.support.proxy import message, verdict
from tests.support.waiting import sleep

POLICY = """
holds: {wait: 0s}
breaker: false
resources:
  charge:
    read: GET /charges/{id}
    watch: [refunded, owner.name]
    listed_by: {read: GET /charges, items: response.body.data, as: charge(item.id)}
  fresh: {read: "GET /fresh/{id}", must_read: 1s}
  tagged: {read: "GET /tagged/{id}", precondition: etag}
  soft: {read: "GET /soft/{id}", missing: "response.body.?error.orValue('') == 'gone'"}
  row:
    read: POST /rpc
    json: {op: get, id: "{id}"}
    watch: [v]
    listed_by: {read: POST /rpc, items: response.body.rows, as: row(item.id)}
  cell: {read: POST /cell, json: {id: "{id}"}, watch: [v]}
  node: {read: "GET /nodes/{id}"}
actions:
  refund:
    match: POST /refunds
    state: {charge: charge(args.charge)}
    rules:
      - {hold: args.amount == 77}
      - {require: state.charge != null, reason: No such charge.}
      - block: args.amount > state.charge.amount - state.charge.refunded
        reason: Only ${state.charge.amount - state.charge.refunded} left.
  edit: {match: "PUT /charges/{id}", state: {charge: charge(path.id)}}
  edit_fresh: {match: "PUT /fresh/{id}", state: {it: fresh(path.id)}}
  edit_tagged: {match: "PUT /tagged/{id}", state: {it: tagged(path.id)}}
  create_soft:
    match: PUT /soft/{id}
    state: {it: soft(path.id)}
    rules: [{require: state.it == null}]
  upload: {match: POST /upload, rules: [{block: args.file.size > 2 || args.to != 'a'}]}
  get_cell: {match: POST /cell, effect: read}
  set_cell: {match: POST /set-cell, state: {cell: cell(args.id)}}
  set_row: {match: POST /rpc, when: args.op == 'set', state: {row: row(args.id)}}
  link:
    match: POST /link
    state:
      first: node(args.id)
      peers: state.first.peers.map(p, node(p))
      extra: "has(args.extra) ? node(args.extra) : null"
    rules: [{require: "state.peers.all(p, p.open)", reason: A peer is closed.}]
"""


@pytest.fixture
def charge(api):
    api.records["/charges/c"] = {"id": "c", "amount": 100, "refunded": 0, "owner": {"name": "A"}}
    return api.records["/charges/c"]


def refund(agent, amount, charge="c"):
    return agent.post("/refunds", json={"charge": charge, "amount": amount})


@pytest.mark.real
def test_b_is_stale_after_a_wrote_until_it_reads_again(api, proxy, door, charge):
    a, b = proxy.agent(door), proxy.agent(door)
    a.get("/charges/c")
    b.get("/charges/c")
    assert verdict(refund(a, 10)) == "allowed"
    for _ in range(2):
        stale = refund(b, 20)
        assert (stale.status_code, verdict(stale), len(api.effects)) == (412, "stale", 1)
    assert "refunded was 0 and is now 10" in message(stale)
    assert "GET /charges/c" in message(stale)
    b.get("/charges/c")
    assert (verdict(refund(b, 20)), len(api.effects)) == ("allowed", 2)


def test_one_run_reads_writes_and_writes(api, agent, charge):
    agent.get("/charges/c")
    assert [verdict(refund(agent, amount)) for amount in (10, 20, 30)] == ["allowed"] * 3
    charge["owner"]["name"] = "B"
    assert 'owner.name was "A" and is now "B"' in message(refund(agent, 1))


def test_agents_in_one_run_and_unnamed_runs_keep_their_own_beliefs(api, proxy, door, charge):
    reader = proxy.agent(door, name="reader")
    partner = proxy.agent(door, name="partner", run=reader.run, key=reader.key)
    unnamed = proxy.agent(door, run=None)
    reader.get("/charges/c")
    unnamed.get("/charges/c")
    assert verdict(refund(partner, 1)) == "allowed"
    assert verdict(refund(reader, 2)) == "stale"
    assert verdict(refund(proxy.agent(door, run=None, key=unnamed.key), 3)) == "stale"


def test_writes_create_no_belief_and_unwatched_fields_may_change(api, agent, charge):
    refund(agent, 10)
    charge["refunded"] = 50
    assert verdict(refund(agent, 11)) == "allowed"
    agent.get("/charges/c")
    charge["amount"] = 200
    assert verdict(refund(agent, 12)) == "allowed"


def test_block_beats_stale_beats_hold(agent, charge):
    agent.get("/charges/c")
    charge["refunded"] = 10
    assert verdict(refund(agent, 77)) == "stale"
    charge["refunded"] = 90
    assert "Only 10 left" in message(refund(agent, 77))


def test_a_deleted_or_created_resource_is_a_change(api, agent, charge):
    agent.get("/charges/c")
    del api.records["/charges/c"]
    assert "no longer exists" in message(agent.put("/charges/c", json={"n": 1}))
    assert agent.get("/charges/c").status_code == 404
    api.records["/charges/c"] = charge
    assert "exists now" in message(agent.put("/charges/c", json={"n": 1}))
    assert api.writes == []


@pytest.mark.real
def test_two_runs_each_refund_60_of_100_at_once(api, proxy, door, charge, pool):
    replies = pool.map(lambda agent: refund(agent, 60), [proxy.agent(door) for _ in range(8)])
    assert sorted(map(verdict, replies)) == ["allowed"] + ["blocked"] * 7
    assert charge["refunded"] == 60


def test_writes_to_other_resources_do_not_wait(api, agent, charge, pool):
    api.records["/charges/d"] = dict(charge)
    gate = api.gate_next()
    slow = pool.submit(refund, agent, 1)
    gate.wait_until_reached()
    assert verdict(refund(agent, 1, "d")) == "allowed"
    gate.open()
    assert verdict(slow.result()) == "allowed"


@pytest.mark.parametrize(
    ("fault", "expected"),
    [(500, "unavailable"), (429, "unavailable"), ("drop", "unavailable"), (401, "blocked")],
)
def test_a_failed_re_fetch_sends_nothing_and_leaves_no_lock(api, agent, charge, fault, expected):
    api.fail_next(method="GET", before=fault)
    assert (verdict(refund(agent, 1)), api.writes) == (expected, [])
    assert verdict(refund(agent, 1)) == "allowed"


@pytest.mark.real
def test_the_re_fetch_carries_the_calls_credential_and_not_its_key(api, agent, charge):
    headers = {"Idempotency-Key": "k", "Account": "acct_1", "If-None-Match": "*"}
    agent.post("/refunds", json={"charge": "c", "amount": 1}, headers=headers)
    read = api.requests[0]
    assert (read.method, read.header("Authorization")) == ("GET", f"Bearer {agent.key}")
    assert [read.header(name) for name in headers] == [None, "acct_1", None]


def test_missing_makes_the_resource_null(api, agent):
    assert "No such charge." in message(refund(agent, 1, "nope"))
    api.records |= {"/soft/a": {"error": "gone"}, "/soft/b": {"v": 1}}
    assert [verdict(agent.put(f"/soft/{n}", json={})) for n in "ab"] == ["allowed", "blocked"]


@pytest.mark.parametrize("hostile", ["..", ".", ""])
@pytest.mark.real
def test_an_id_cannot_steer_the_re_fetch_away(api, agent, hostile):
    assert (verdict(refund(agent, 1, hostile)), api.requests) == ("blocked", [])
    refund(agent, 1, "../admin?x=#")
    assert [seen.target for seen in api.requests] == ["/charges/..%2Fadmin%3Fx%3D%23"]


def test_a_list_gives_beliefs_as_far_as_it_has_the_fields(api, agent, charge):
    api.records["/charges"] = {"data": [{"id": "c", "refunded": 0}]}
    agent.get("/charges?limit=5")
    charge["owner"]["name"] = "B"
    assert verdict(refund(agent, 1)) == "allowed"
    charge["refunded"] = 50
    assert verdict(refund(agent, 2)) == "stale"


def test_must_read_needs_a_young_belief_and_a_304_renews_it(api, agent):
    api.records["/fresh/1"] = {}
    assert "must be read" in message(agent.put("/fresh/1", json={}))
    etag = agent.get("/fresh/1").headers["ETag"]
    sleep(1.1)
    assert (verdict(agent.put("/fresh/1", json={})), api.writes) == ("stale", [])
    assert agent.get("/fresh/1", headers={"If-None-Match": etag}).status_code == 304
    assert verdict(agent.put("/fresh/1", json={})) == "allowed"


@pytest.mark.real
def test_a_precondition_closes_the_gap_between_re_fetch_and_send(api, agent, pool):
    api.records["/tagged/1"] = {"v": 1}
    gate = api.gate_next("before")
    write = pool.submit(agent.put, "/tagged/1", json={"v": 2})
    gate.wait_until_reached()
    api.records["/tagged/1"] = {"v": "theirs"}
    gate.open()
    assert (write.result().status_code, api.effects) == (412, [])
    agent.put("/tagged/1", json={"v": 3}, headers={"If-Match": '"mine"'})
    assert api.writes[-1].header("If-Match") == '"mine"'
    assert agent.put("/tagged/1", json={"v": 4}).status_code == 200


def test_a_resource_can_be_read_by_post(api, agent):
    row = {"v": 1}

    async def rpc(request):
        return web.json_response(row if (await request.json()).get("op") != "set" else {})

    api.handlers["/rpc"] = api.handlers["/cell"] = rpc
    agent.post("/cell", json={"id": 5})
    assert agent.post("/rpc", json={"op": "get", "id": 5}).json() == {"v": 1}
    row["v"] = 2
    assert verdict(agent.post("/rpc", json={"op": "set", "id": "5"})) == "stale"
    assert verdict(agent.post("/set-cell", json={"id": 5})) == "stale"
    assert verdict(agent.post("/rpc", json={"op": "drop", "id": 5})) == "held"


@pytest.mark.real
def test_chained_and_listed_state_in_opposite_orders_does_not_deadlock(api, proxy, door, pool):
    for name, peers in {"a": "bc", "b": "ca", "c": "ab"}.items():
        api.records[f"/nodes/{name}"] = {"open": True, "peers": list(peers)}
    agent = proxy.agent(door)
    calls = [{"id": "abc"[n % 3], "n": n} for n in range(18)]
    assert {verdict(r) for r in pool.map(lambda c: agent.post("/link", json=c), calls)} == {
        "allowed"
    }
    api.records["/nodes/c"]["open"] = False
    assert "A peer is closed" in message(agent.post("/link", json={"id": "a", "extra": "b"}))
    api.records["/nodes/a"]["peers"] = [str(n) for n in range(101)]
    assert "more than 100" in message(agent.post("/link", json={"id": "a"}))
    assert len(api.effects) == 18


def test_a_rule_can_read_an_uploaded_file_and_a_field_that_is_given_twice(api, agent):
    files = ({"file": ("f.txt", content)} for content in (b"ab", b"abc"))
    replies = [agent.post("/upload", data={"to": ["a", "a"]}, files=file) for file in files]
    assert (list(map(verdict, replies)), len(api.effects)) == (["allowed", "blocked"], 1)
