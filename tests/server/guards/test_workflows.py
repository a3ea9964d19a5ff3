"""What tests/engine/test_workflows.py cannot show without a real server."""

import json

from tests.engine import test_workflows as in_process
from tests.support.proxy import Proxy, call_id, message, verdict
from tests.support.waiting import until

POLICY = in_process.POLICY
Ticket = in_process.Ticket
ticket = in_process.ticket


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
