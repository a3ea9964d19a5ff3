"""What tests/engine/test_unknown.py cannot show without a real server."""

from tests.engine import test_unknown as in_process
from tests.support.proxy import call_id, message, verdict

POLICY = in_process.POLICY
refund = in_process.refund
charge = in_process.charge


def test_two_items_that_fit_leave_it_to_a_person(api, proxy, charge):
    agent = proxy.agent()
    api.fail_next(after="drop")
    first = refund(agent, charge, 20)
    api.refund(charge, 20)
    assert "found 2 items" in message(refund(agent, charge, 20))
    sheet = proxy.cli("queue", "show", call_id(first)).stdout
    assert all(
        part in sheet for part in ("connection was closed", "found 2 items", "queue resolve")
    )


def test_resolve(api, agent, proxy):
    api.fail_next(after="drop", times=2)
    ran, did_not = (call_id(agent.post("/things", json={"n": n})) for n in (1, 2))
    assert proxy.cli("queue", "approve", ran).returncode == 1
    assert proxy.cli("queue", "resolve", ran).returncode == 2
    assert proxy.cli("queue", "resolve", ran, "--applied").returncode == 0
    assert proxy.cli("queue", "resolve", ran, "--failed").returncode == 1
    proxy.decide("resolve", did_not, outcome="failed")
    told = agent.post("/things", json={"n": 1})
    assert (told.status_code, call_id(told)) == (424, ran)
    assert "This call ran" in message(told) and "reply was lost" in message(told)
    assert (verdict(agent.post("/things", json={"n": 2})), len(api.writes)) == ("allowed", 3)
