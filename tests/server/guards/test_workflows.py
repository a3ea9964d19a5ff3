import json
import uuid

import pytest

from tests.support.proxy import Proxy, call_id, message, verdict
from tests.support.waiting import until

POLICY = """
holds: {wait: 0s}
unmatched: {write: allow}
actions:
  classify: {match: POST /classify}
  approve: {match: POST /approve}
  grant: {match: "POST /grant/{ticket}", verify: {expect: "!has(args.bad)"}}
  hurry: {match: POST /hurry}
  park: {match: POST /park}
workflows:
  access:
    key: args.ticket
    initial: new
    transitions:
      - action: classify
        from: [new, classified]
        to: classified
        remember: {days: args.days, receipt: response.body.effect}
      - action: approve
        from: classified
        to: approved
        rules: [{hold: "has(args.big)", reason: A manager must approve., reviewers: [manager]}]
      - action: grant
        key: path.ticket
        from: approved
        to: granted
        agents: [agent]
        rules: [{require: args.days == flow.days, reason: That is not the approved duration.}]
      - {action: hurry, from: new, to: hurried}
      - {action: park, from: new, to: parked}
    deadlines:
      hurried: {after: 200ms, to: expired}
      parked: {after: 200ms}
    max_visits: 3
"""


class Ticket:
    def __init__(self, agent, proxy):
        self.agent, self.proxy, self.key = agent, proxy, uuid.uuid4().hex

    def step(self, action, by=None, **args):
        path = f"/grant/{self.key}" if action == "grant" else f"/{action}"
        return (by or self.agent).post(path, json={"ticket": self.key, "days": 1, **args})

    def machine(self):
        return self.proxy.admin.get("/v1/workflows/access", params={"key": self.key}).json()


@pytest.fixture
def ticket(agent, proxy):
    return Ticket(agent, proxy)


def test_only_the_approval_step_approves(api, ticket):
    ticket.step("classify")
    ticket.step("comment", text="manager aware")
    refusal = message(ticket.step("grant"))
    assert f"{ticket.key} is classified" in refusal and "approve at POST /approve" in refusal
    api.fail_next(before=403)
    ticket.step("approve")
    assert verdict(ticket.step("grant")) == "blocked"
    ticket.step("approve")
    assert "not the approved duration" in message(ticket.step("grant", days=30))
    assert "not for the agent other" in message(
        ticket.step("grant", ticket.proxy.agent(name="other"))
    )
    assert [verdict(ticket.step("grant")) for _ in "ab"] == ["allowed", "replayed"]
    assert [seen.path.split("/")[1] for seen in api.effects] == [
        "classify",
        "comment",
        "approve",
        "grant",
    ]
    assert ticket.machine()["flow"] == {"days": 1, "receipt": 1}


def test_one_of_many_agents_makes_a_step(api, ticket, proxy, pool):
    ticket.step("classify")
    replies = pool.map(
        lambda agent: ticket.step("approve", agent), [proxy.agent() for _ in range(10)]
    )
    assert sorted(map(verdict, replies)) == ["allowed"] + ["blocked"] * 9


@pytest.mark.parametrize(("outcome", "ends"), [("applied", "granted"), ("failed", "classified")])
def test_an_unknown_step_stops_the_machine_until_it_is_settled(api, ticket, proxy, outcome, ends):
    ticket.step("classify")
    api.fail_next(after="drop")
    unknown, held = call_id(ticket.step("approve")), ticket.step("grant")
    assert (verdict(held), ticket.machine()["reserved_by"]) == ("held", unknown)
    body = {"key": ticket.key, "state": "new"}
    assert proxy.admin.post("/v1/workflows/access", json=body).status_code == 409
    proxy.decide("resolve", unknown, outcome=outcome)
    until(lambda: proxy.item(call_id(held))["state"] in ("applied", "refused"))
    assert ticket.machine()["state"] == ends


def test_a_result_that_fails_its_check_moves_no_workflow(ticket):
    ticket.step("classify")
    ticket.step("approve")
    assert (verdict(ticket.step("grant", bad=1)), ticket.machine()["state"]) == (
        "unverified",
        "approved",
    )


def test_max_visits_and_a_null_key(ticket):
    replies = [ticket.step("classify", days=days) for days in range(4)]
    assert list(map(verdict, replies)) == ["allowed"] * 3 + ["blocked"]
    assert "classified 3 times" in message(replies[3]) and "classify at" not in message(replies[3])
    assert "workflow access has no key" in message(ticket.step("classify", ticket=None))


def test_only_a_named_reviewer_approves(api, proxy):
    ticket = Ticket(proxy.agent(), proxy)
    ticket.step("classify")
    held = call_id(ticket.step("approve", big=True))
    assert (
        proxy.admin.post(f"/v1/queue/{held}/approve", json={"reviewer": "manager"}).status_code
        == 409
    )
    for name, status in (("intern", 1), ("manager", 0)):
        token = proxy.admin.post("/v1/tokens", json={"reviewer": name}).json()["token"]
        assert proxy.cli("queue", "approve", held, CHECKVALVE_TOKEN=token).returncode == status
    assert ticket.machine()["state"] == "approved"


def test_deadlines(api, proxy):
    hurried, parked = (Ticket(proxy.agent(), proxy) for _ in "ab")
    hurried.step("hurry")
    parked.step("park")
    (item,) = until(lambda: proxy.queue(parked.agent.run))
    assert (item["kind"], item["args"]["key"]) == ("deadline", parked.key)
    assert all(
        parked.key in proxy.cli("queue", *args).stdout for args in (["list"], ["show", item["id"]])
    )
    assert "is expired" in message(hurried.step("classify"))
    assert hurried.machine()["history"][-1]["by"] == "deadline"
    assert proxy.cli("workflows", "set", "access", parked.key, "new").returncode == 0
    assert proxy.queue(parked.agent.run) == []


def test_the_commands(api, proxy):
    ticket = Ticket(proxy.agent(), proxy)
    ticket.key += "\x1b[2J/?x"
    made = call_id(ticket.step("classify"))
    assert proxy.cli("workflows", "set", "access", ticket.key, "nowhere").returncode == 2
    assert proxy.cli("workflows", "show", "other").returncode == 1
    proxy.cli("workflows", "set", "access", ticket.key, "approved", "--note", "By phone.")
    sheet = proxy.cli("workflows", "show", "access", ticket.key).stdout
    assert all(part in sheet for part in (": approved", "grant (by agent)", made, "By phone."))
    assert "\x1b" not in sheet + proxy.cli("workflows", "list").stdout
    listed = json.loads(proxy.cli("workflows", "list", "--json").stdout)
    assert [m["state"] for m in listed if m["key"] == ticket.key] == ["approved"]
    diagram = proxy.cli("workflows", "show", "access", ticket.key, "--mermaid").stdout
    assert diagram.startswith("stateDiagram-v2\n") and "class s2 current" in diagram


def test_a_state_in_use_that_the_policy_has_lost_is_reported(api, tmp_path):
    with Proxy(tmp_path, {"shop": (api.url, POLICY)}) as proxy:
        ticket = Ticket(proxy.agent(), proxy)
        ticket.step("classify")
        proxy.write_policies({"shop": (api.url, POLICY.replace("classified", "sorted"))})
        proxy.restart()
        assert "in the state classified" in proxy.about["warnings"][0]
        assert "no longer has" in message(ticket.step("approve"))
        assert "not in the policy" in proxy.cli("workflows", "list").stdout
        proxy.cli("workflows", "set", "access", ticket.key, "sorted")
        assert verdict(ticket.step("approve")) == "allowed"
