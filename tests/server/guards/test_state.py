import time

import pytest
from aiohttp import web

from tests.support.proxy import Proxy, call_id, message, verdict
from tests.support.upstream import Api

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
    time.sleep(1.1)
    assert (verdict(agent.put("/fresh/1", json={})), api.writes) == ("stale", [])
    assert agent.get("/fresh/1", headers={"If-None-Match": etag}).status_code == 304
    assert verdict(agent.put("/fresh/1", json={})) == "allowed"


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


def test_a_named_caller_gets_its_own_verified_state(api, proxy, charge):
    charge["client_secret"] = "hidden-value"
    agent = proxy.agent()
    agent.get("/charges/c")
    write = refund(agent, 5)
    url = proxy.about["gateway"] + "/_checkvalve/state"
    (entry,) = agent.get(url).json()["resources"]
    assert (entry["resource"], entry["params"], entry["call"]) == ("charge", ["c"], call_id(write))
    assert (entry["state"]["refunded"], entry["state"]["client_secret"]) == (5, "***")
    assert 0 <= entry["age"] < 60
    assert proxy.agent().get(url).json()["resources"] == []
    assert proxy.agent(name="other", run=agent.run).get(url).json()["resources"] == []
    assert proxy.agent(name="default", run=None).get(url).status_code == 400
    through_proxy = proxy.agent("proxy", run=agent.run).get(url)
    assert len(through_proxy.json()["resources"]) == 1


def test_state_of_another_api_is_read_with_that_apis_credentials(api, tmp_path):
    desk_policy = """
    credentials: {headers: {Authorization: "Bearer ${env.DESK_KEY}"}}
    resources: {ticket: {read: "GET /tickets/{id}", watch: [note]}}
    """
    shop_policy = """
    actions:
      grant:
        match: POST /grants
        state: {ticket: desk.ticket(args.ticket)}
        rules: [{require: state.ticket.approved}]
    """
    with Api() as desk:
        policies = {"shop": (api.url, shop_policy), "desk": (desk.url, desk_policy)}
        with Proxy(tmp_path, policies, DESK_KEY="desk-secret") as proxy:
            agent = proxy.agent()
            ticket = desk.records["/tickets/1"] = {"approved": False, "note": "a"}
            assert verdict(agent.post("/grants", json={"ticket": 1})) == "blocked"
            assert desk.requests[0].header("Authorization") == "Bearer desk-secret"
            assert agent.key not in str(desk.requests)
            proxy.agent(api="desk", run=agent.run).get("/tickets/1")
            ticket |= {"approved": True, "note": "b"}
            assert verdict(agent.post("/grants", json={"ticket": 1})) == "stale"
            ticket["note"] = "a"
            assert verdict(agent.post("/grants", json={"ticket": 1})) == "allowed"
            assert len(api.effects) == 1


@pytest.mark.parametrize(("reply", "second"), [("itself", "stale"), ("a receipt", "allowed")])
def test_an_edit_just_after_an_own_write_is_not_believed(api, tmp_path, reply, second):
    policy = """
    resources: {doc: {read: "GET /docs/{id}", watch: [lines, status]}}
    actions: {put: {match: "PUT /docs/{id}", state: {doc: doc(path.id)}}}
    """
    doc = {"id": 1, "lines": [], "status": "draft"}

    async def serve(request):
        if request.method == "GET":
            return web.json_response(doc)
        left = doc | await request.json()
        doc.update(left, lines=[*left["lines"], "theirs"] if reply == "itself" else left["lines"])
        return web.json_response(left if reply == "itself" else {"id": 1, "status": "ok"})

    api.handlers["/docs/1"] = serve
    with Proxy(tmp_path, {"shop": (api.url, policy)}) as proxy:
        agent = proxy.agent()
        agent.get("/docs/1")
        agent.put("/docs/1", json={"lines": ["a"]})
        assert verdict(agent.put("/docs/1", json={"lines": ["a", "b"]})) == second
