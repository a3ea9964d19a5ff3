"""With `credentials.inject`, the agent never has the real key."""

import pytest

from tests.support.proxy import Proxy, call_id, verdict

POLICY = """
holds: {wait: 0s}
credentials: {inject: true, headers: {Authorization: "Bearer ${env.SHOP_KEY}"}}
resources:
  doc: {read: "GET /docs/{id}"}
actions:
  edit: {match: "PUT /docs/{id}", state: {doc: doc(path.id)}}
"""
KEY = "the-real-key"


@pytest.fixture(scope="module")
def proxy(shared_api, tmp_path_factory):
    policies = {"shop": (shared_api.url + "/v1", POLICY)}
    with Proxy(tmp_path_factory.mktemp("inject"), policies, SHOP_KEY=KEY) as server:
        yield server


def test_every_request_carries_the_key_and_nothing_else_shows_it(api, proxy, agent, door):
    agent.get("/docs/1")
    agent.put("/docs/1", json={"door": door})
    held = call_id(agent.post("/other", json={"door": door}))
    shown = proxy.cli("queue", "show", held, "--json").stdout
    proxy.decide("approve", held)
    assert [seen.method for seen in api.writes] == ["PUT", "POST"]
    assert {tuple(v for n, v in seen.headers if n == "Authorization") for seen in api.requests} == {
        (f"Bearer {KEY}",)
    }
    assert KEY not in shown + proxy.log + proxy.cli("run", "env", SHOP_KEY=KEY).stdout


def test_the_identity_is_the_agent_whatever_key_it_makes_up(api, proxy):
    callers = [proxy.agent(name=name) for name in ("one", "one", "two")]
    verdicts = [verdict(caller.put("/docs/2", json={})) for caller in callers]
    assert verdicts == ["allowed", "replayed", "allowed"]


def test_the_key_goes_nowhere_outside_the_base_url(api, proxy):
    for url in (api.url + "/admin", "/..%2fadmin", "/..;/admin"):
        assert (verdict(proxy.agent("proxy").get(url)), api.requests) == ("blocked", [])
