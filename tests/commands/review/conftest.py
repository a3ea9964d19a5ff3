"""One server for all these tests. Each has a run of its own, and leaves the queue empty."""

import pytest

from tests.support.proxy import Proxy
from tests.support.upstream import Api

POLICY = """
holds: {wait: 0s}
redact: [iban]
resources:
  charge: {read: "GET /charges/{id}", watch: [refunded]}
  customer: {read: "GET /customers/{id}", watch: [plan]}
actions:
  refund:
    match: POST /refunds
    state: {charge: charge(args.charge)}
    rules:
      - {hold: args.amount >= 100, reason: "A refund of ${args.amount} needs a person."}
      - {hold: args.amount >= 5000, reason: That much needs two people., approvals: 2}
      - {hold: state.charge.flagged, reason: The charge is flagged.}
      - {hold: state.charge.disputed, reason: The charge is disputed., approvals: 2}
    irreversible: Money that has left cannot be called back.
  update_customer:
    match: PATCH /customers/{id}
    state: {customer: customer(path.id)}
    rules:
      - hold: has(args.plan)
        reason: A change of plan needs a person.
    undo:
      send: PATCH /customers/${path.id}
      json: {plan: "${state.customer.plan}", seats: "${state.customer.seats}"}
  delete_customer:
    match: DELETE /customers/{id}
    state: {customer: customer(path.id)}
    rules: [{hold: true, reason: A deletion needs a person.}]
  payout:
    match: POST /payouts
    rules:
      - {hold: true, reason: Finance must agree., reviewers: [alice, bob, carol], approvals: 2}
      - {hold: has(args.abroad), reason: Legal must agree., reviewers: [dana]}
  note: {match: POST /notes, rules: [{hold: true, reason: "The note says ${args.text}"}]}
  tool: {match: mcp send, rules: [{hold: true}]}
  ping: {match: POST /pings}
  trial: {match: POST /trials, shadow: true, rules: [{block: args.n > 1}]}
  probe: {match: POST /probes, rules: [{hold: args.n > 1, shadow: true}, {block: args.n > 2}]}
  open_case: {match: "POST /cases/{id}/open"}
  escalate: {match: "POST /cases/{id}/escalate"}
  hand_back: {match: "POST /cases/{id}/back"}
  close_case: {match: "POST /cases/{id}/close"}
  park_case: {match: "POST /cases/{id}/park"}
limits:
  daily_refunds: {actions: [refund], sum: args.amount, max: 50000, per: call.agent, window: 24h}
  pings: {actions: [ping], max: 10}
  transfers: {actions: [note], max: 1000, per: "args.?iban.orValue('none')", window: 60h}
workflows:
  case:
    key: path.id
    initial: new
    transitions:
      - {action: open_case, from: [new, open], to: open}
      - {action: escalate, from: open, to: escalated}
      - {action: hand_back, from: escalated, to: open}
      - action: close_case
        from: [open, escalated]
        to: closed
        rules: [{hold: true, reason: A person closes a case.}]
      - {action: park_case, from: new, to: parked}
    deadlines: {parked: {after: 1ms}}
"""


@pytest.fixture(scope="package")
def shop():
    with Api() as api:
        yield api


@pytest.fixture(scope="package")
def server(shop, tmp_path_factory):
    with Proxy(tmp_path_factory.mktemp("review"), {"shop": (shop.url, POLICY)}) as proxy:
        yield proxy


@pytest.fixture
def api(shop):
    shop.reset()
    charge = {"amount": 20000, "refunded": 0, "flagged": False, "disputed": False}
    shop.records["/charges/ch_1"] = charge
    shop.records["/customers/cus_1"] = {"name": "Acme", "plan": "team", "seats": 5, "iban": "DE11"}
    return shop


@pytest.fixture
def charge(api):
    return api.records["/charges/ch_1"]


@pytest.fixture
def proxy(server, api):
    yield server
    ids = [item["id"] for item in server.queue() if item["state"] == "held"]
    for start in range(0, len(ids), 200):
        server.admin.post("/v1/queue/deny", json={"ids": ids[start : start + 200]})
    for item in server.queue():
        server.decide("resolve", item["id"], outcome="failed")
    server.close_clients()


@pytest.fixture
def agent(proxy, request):
    """Named after its test, so that it has a counter of its own."""
    return proxy.agent(name=request.node.originalname[5:45])


@pytest.fixture
def token_of(proxy):
    return lambda name: proxy.admin.post("/v1/tokens", json={"reviewer": name}).json()["token"]
