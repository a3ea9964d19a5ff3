from tests.support.proxy import call_id, verdict


def refund(agent, amount):
    return agent.post("/refunds", json={"charge": "ch_1", "amount": amount})


def held(response):
    assert verdict(response) == "held", response.text
    return call_id(response)


def bearer(token):
    return {"Authorization": f"Bearer {token}"}
