import uuid

import pytest

from tests.support.proxy import call_id, message, verdict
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


@pytest.mark.real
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


@pytest.mark.real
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
