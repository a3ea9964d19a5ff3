"""Duplicates, beliefs and approvals outlive a credential, and no account gets another's reply."""

import base64
import itertools
import json
import uuid

import pytest
from aiohttp import web

from checkvalve.engine.context import Context
from checkvalve.engine.guards import duplicates
from checkvalve.engine.request import identity
from checkvalve.policy.loader import load
from checkvalve.policy.sources import Source
from checkvalve.wire import credentials
from tests.support.in_process import LocalProxy
from tests.support.proxy import call_id, hang_up, message, verdict
from tests.support.stores import events
from tests.support.waiting import sleep, until

POLICY = """
holds: {wait: 0s}
resources:
  doc: {read: "GET /docs/{id}", watch: [title]}
actions:
  note: {match: POST /notes}
  keyed: {match: POST /keyed, upstream_key: Idempotency-Key}
  order: {match: POST /orders, dedupe: {key: [args.n]}}
  edit: {match: "PATCH /docs/{id}", state: {doc: doc(path.id)}}
  ask: {match: POST /ask, rules: [{hold: true}]}
  ask_doc: {match: "POST /docs/{id}/ask", state: {doc: doc(path.id)}, rules: [{hold: true}]}
  mint: {match: "POST /app/installations/{id}/access_tokens", effect: read}
"""


def jwt(subject, **claims):
    parts = [{"alg": "RS256"}, {"iss": "idp", "sub": subject, "jti": uuid.uuid4().hex, **claims}]
    encoded = [base64.urlsafe_b64encode(json.dumps(p).encode()).decode() for p in parts]
    return ".".join([*encoded, "c2ln"]).replace("=", "")


def bearer(token=None, **more):
    return {"Authorization": f"Bearer {token or uuid.uuid4().hex}", **more}


def lose_reply(api, agent, path, **request):
    gate = api.gate_next()
    hang_up(agent, gate, path, **request)
    gate.open()
    until(lambda: "applied" in [event["kind"] for event in events(agent.server, agent.run)])


def issue_tokens(api, path, field="access_token"):
    async def issue(request):
        return web.json_response({field: uuid.uuid4().hex, "refresh_token": uuid.uuid4().hex})

    api.handlers[path] = issue


@pytest.mark.parametrize(
    "name", ["X-PagerDuty-Token", "X-Page-Access-Token", "X-Sync-Api-Key", "X-Auth", "X-Tenant-Id"]
)
def test_a_doubtful_header_tells_accounts_apart(api, agent, name):
    replies = [agent.post("/notes", headers={name: who} if who else {}) for who in ("", *"aba")]
    assert [reply.json()["effect"] for reply in replies[:3]] == [1, 2, 3]


@pytest.mark.real
def test_token_and_bearer_are_one_account_and_a_page_token_is_none(api, agent):
    for scheme, page in (("token", "1"), ("Bearer", "2")):
        agent.post(
            "/notes", headers={"Authorization": f"{scheme} {agent.key}", "X-Page-Token": page}
        )
    assert len(api.effects) == 1


@pytest.mark.real
def test_a_refresh_that_passed_through_proves_the_account(api, agent, proxy):
    issue_tokens(api, "/oauth/token")
    secret = {"grant_type": "authorization_code", "code": "the-secret-code"}
    first = agent.post("/oauth/token", data=secret).json()
    lose_reply(api, agent, "/notes", headers=bearer(first["access_token"]))
    refresh = {"grant_type": "refresh_token", "refresh_token": first["refresh_token"]}
    second = agent.post("/oauth/token", data=refresh).json()
    retry = agent.post("/notes", headers=bearer(second["access_token"]))
    assert (verdict(retry), retry.json(), len(api.effects)) == ("replayed", {"effect": 1}, 1)
    stranger = agent.post("/oauth/token", data=secret).json()
    assert agent.post("/notes", headers=bearer(stranger["access_token"])).json() == {"effect": 2}
    logged = json.dumps(events(proxy, agent.run))
    assert not any(value in logged for value in ("the-secret-code", *first.values()))


def test_an_apps_tokens_are_one_account_for_each_installation(api, agent):
    paths = [f"/app/installations/{number}/access_tokens" for number in (1, 1, 2)]
    for path in paths:
        issue_tokens(api, path, "token")
    replies = [agent.post("/notes", headers=bearer(agent.post(p).json()["token"])) for p in paths]
    assert list(map(verdict, replies)) == ["allowed", "replayed", "allowed"]


@pytest.mark.parametrize("path", ["/users/1/ban", "/tokens", "/ban;/token"])
def test_grant_type_makes_no_other_write_a_read(api, agent, path):
    sent = agent.post(path, data={"grant_type": "refresh_token", "admin": "1"})
    assert (verdict(sent), api.requests) == ("held", [])


@pytest.mark.real
def test_without_proof_the_retry_of_a_lost_reply_is_held(api, agent, proxy):
    lose_reply(api, agent, "/notes")
    retry = agent.post("/notes", headers=bearer())
    assert (verdict(retry), len(api.effects)) == ("held", 1)
    assert "But for its credential" in message(retry)
    assert proxy.decide("approve", call_id(retry))["state"] == "applied"


@pytest.mark.parametrize("run", ["named", None])
@pytest.mark.parametrize("place", ["headers", "params"])
def test_it_goes_on_once_the_first_has_failed(api, proxy, door, run, place):
    agent = proxy.agent(door, name=uuid.uuid4().hex, run=run, key=None)
    old, new = ({place: bearer(t) if place == "headers" else {"access_token": t}} for t in "ab")
    api.fail_next(before=500)
    first = agent.post("/notes", **old)
    assert (verdict(agent.post("/notes", **new)), len(api.writes)) == ("held", 1)
    proxy.decide("resolve", call_id(first), outcome="failed")
    assert (verdict(agent.post("/notes", **new)), len(api.effects)) == ("allowed", 1)


def test_a_third_token_still_finds_the_first_call(api, agent, proxy):
    api.fail_next(after="drop")
    agent.post("/notes")
    proxy.decide("deny", call_id(agent.post("/notes", headers=bearer())))
    assert (verdict(agent.post("/notes", headers=bearer())), len(api.effects)) == ("held", 1)


def test_many_accounts_of_one_run_write_the_same_at_once(api, agent, pool):
    replies = pool.map(lambda _: agent.post("/notes", headers=bearer()), range(10))
    assert sorted(reply.json()["effect"] for reply in replies) == list(range(1, 11))


@pytest.mark.real
def test_the_same_run_and_key_is_the_same_call(api, agent):
    key, api.records["/docs/1"] = {"Idempotency-Key": uuid.uuid4().hex}, {"title": "a"}
    lose_reply(api, agent, "/notes", headers=key)
    renewed = bearer(**key)
    assert [verdict(agent.post("/notes", headers=renewed)) for _ in "ab"] == ["unverified"] * 2
    agent.get("/docs/1", headers=renewed)
    assert [agent.post("/notes", headers=renewed).json() for _ in "ab"] == [{"effect": 1}] * 2


def test_a_jwt_gets_the_reply_only_once_the_upstream_has_accepted_it(api, agent, proxy, door):
    who, api.records["/docs/1"], api.records["/public"] = uuid.uuid4().hex, {"title": "a"}, {}
    lose_reply(api, agent, "/orders", json={"n": 1}, headers=bearer(jwt(who)))
    forged, genuine = (proxy.agent(door, key=jwt(who)) for _ in "ab")
    forged.get("/public")
    assert verdict(forged.post("/orders", json={"n": 1})) == "held"
    genuine.get("/docs/1")
    assert verdict(genuine.post("/orders", json={"n": 1})) == "replayed"
    assert verdict(genuine.post("/orders", json={"n": 1, "memo": "x"})) == "mismatch"
    other_tenant = proxy.agent(door, key=jwt(who, org_id="other"))
    assert other_tenant.post("/orders", json={"n": 1}).json() == {"effect": 2}


@pytest.mark.parametrize("run", ["", None])
@pytest.mark.parametrize(("token", "is_shown"), [(lambda _: None, False), (jwt, True)])
def test_a_belief_outlives_its_credential(api, proxy, door, run, token, is_shown):
    agent = proxy.agent(door, name=uuid.uuid4().hex, run=run)
    api.records["/docs/1"], (old, new) = {"title": "secret"}, (bearer(token("ann")) for _ in "ab")
    agent.get("/docs/1", headers=old)
    api.records["/docs/1"] = {"title": "edited"}
    refused = agent.patch("/docs/1", json={"title": "mine"}, headers=new)
    assert (verdict(refused), "secret" in message(refused), api.writes) == ("stale", is_shown, [])
    agent.get("/docs/1", headers=new)
    for title in "bc":
        assert verdict(agent.patch("/docs/1", json={"title": title}, headers=new)) == "allowed"


@pytest.mark.parametrize(
    ("path", "asks_early"), list(itertools.product(["/ask", "/docs/1/ask"], [False, True]))
)
@pytest.mark.real
def test_an_approval_outlives_its_credential(api, agent, proxy, path, asks_early):
    api.records["/docs/1"], renewed = {"title": "a"}, bearer()
    held = call_id(agent.post(path))
    if asks_early:
        assert verdict(agent.post(path, headers=renewed)) == "held"
    api.fail_next(method="write" if path == "/ask" else "GET", before=401, times=2)
    assert proxy.decide("approve", held)["state"] == "approved"
    assert agent.post(path).status_code == 401
    assert verdict(proxy.agent().post(path)) == "held"  # another run's call does not get it
    verdicts = [verdict(agent.post(path, headers=renewed)) for _ in "ab"]
    assert (verdicts, len(api.effects), proxy.queue(agent.run)) == (["allowed", "replayed"], 1, [])


def test_a_key_in_the_query_goes_with_the_re_fetch(api, proxy, door):
    proxy.agent(door, key=None).patch("/docs/1?key=K&notify=1", json={})
    assert api.requests[0].target == "/docs/1?key=K"


@pytest.mark.parametrize("headers", [{"Authorization": "token a"}, {"X-PagerDuty-Token": "a"}])
@pytest.mark.parametrize(("fault", "expected"), [(None, "replayed"), ("drop", "unknown")])
def test_a_call_under_its_released_identity_is_found(
    local_api, local_proxy, monkeypatch, headers, fault, expected
):
    with monkeypatch.context() as released:
        released.setattr(credentials, "further_credentials", lambda _: [])
        released.setattr(identity, "_as_bearer", lambda value: value)
        released.setattr(duplicates, "claims_of", lambda matched: [matched.call.fingerprint])
        local_api.fail_next(after=fault)
        local_proxy.agent(key=None).post("/notes", headers=headers)
    retry = local_proxy.agent(key=None).post("/notes", headers=headers)
    assert (verdict(retry), len(local_api.effects)) == (expected, 1)


@pytest.mark.parametrize("headers", [{"Stripe-Account": "a"}, {"X-PagerDuty-Token": "a"}])
@pytest.mark.parametrize(("fault", "expected"), [(None, "replayed"), ("drop", "unknown")])
def test_a_released_replica_finds_a_call_whose_header_it_overlooks(
    local_api, local_proxy, monkeypatch, headers, fault, expected
):
    agent = local_proxy.agent()
    local_api.fail_next(after=fault)
    agent.post("/notes", headers=headers)
    monkeypatch.setattr(credentials, "further_credentials", lambda _: [])
    monkeypatch.setattr(credentials, "account_headers", lambda _: [])
    monkeypatch.setattr(duplicates, "_is_equal", lambda *_: True)  # it trusts a pointer
    assert (verdict(agent.post("/notes", headers=headers)), len(local_api.effects)) == (expected, 1)


@pytest.mark.parametrize("order", list(itertools.permutations(["", "a", "b"])))
def test_pointers_for_released_replicas_mix_no_accounts(api, agent, order):
    accounts = [{"Stripe-Account": who} if who else {} for who in order]
    replies = [agent.post("/orders", json={"n": 1}, headers=headers) for headers in accounts * 2]
    assert [reply.json()["effect"] for reply in replies] == [1, 2, 3] * 2


REFRESH = {"grant_type": "refresh_token", "refresh_token": "for-all-tenants"}
CLIENT = {"grant_type": "client_credentials", "client_id": "c", "client_secret": "s"}


@pytest.mark.parametrize(
    "exchange",
    [
        lambda tenant: (f"/{tenant}/oauth/token", REFRESH, {}),
        lambda tenant: ("/oauth/token", REFRESH, {"X-Tenant-Id": tenant}),
        lambda tenant: ("/oauth/token", {**CLIENT, "scope": f"tenant:{tenant}"}, {}),
    ],
    ids=["path", "header", "scope"],
)
def test_one_grant_can_give_tokens_for_two_tenants(api, agent, exchange):
    effects = []
    for path, fields, headers in map(exchange, "aba"):
        issue_tokens(api, path)
        token = agent.post(path, data=fields, headers=headers).json()["access_token"]
        effects.append(agent.post("/orders", json={"n": 1}, headers=bearer(token)).json()["effect"])
    assert effects == [1, 2, 1]


@pytest.mark.parametrize(("is_echo", "expected"), [(True, "held"), (False, "replayed")])
def test_a_token_that_is_only_echoed_was_not_issued(api, agent, proxy, is_echo, expected):
    token = jwt("ann")

    async def answer(request):
        return web.json_response({"token": token})

    api.handlers["/oauth/tokens"] = answer
    agent.post("/orders", json={"n": 1}, headers=bearer(jwt("ann")))
    other = proxy.agent()
    other.post("/oauth/tokens", data={**CLIENT, "token": token} if is_echo else CLIENT)
    assert verdict(other.post("/orders", json={"n": 1}, headers=bearer(token))) == expected


def test_a_key_does_not_join_tokens_that_were_issued_for_two_accounts(api, agent):
    issue_tokens(api, "/oauth/token")
    issued = (agent.post("/oauth/token", data={**CLIENT, "client_id": who}) for who in "ab")
    one, other = (bearer(r.json()["access_token"], **{"Idempotency-Key": "k"}) for r in issued)
    lose_reply(api, agent, "/notes", headers=one)
    assert (verdict(agent.post("/notes", headers=other)), len(api.effects)) == ("held", 1)


@pytest.mark.parametrize("key", [{}, {"Idempotency-Key": "k"}])
def test_a_refused_token_gets_no_reply_of_the_approval_that_it_tried(api, agent, proxy, key):
    first, forged, genuine = (bearer(jwt("ann"), **key) for _ in "abc")
    held = call_id(agent.post("/ask", headers=first))
    api.fail_next(before=401, times=2)
    proxy.decide("approve", held)
    assert agent.post("/ask", headers=forged).status_code == 401
    assert agent.post("/ask", headers=genuine).json() == {"effect": 1}
    verdicts = [verdict(agent.post("/ask", headers=who)) for who in (forged, first, genuine)]
    assert (verdicts, len(api.effects)) == (["held", "unverified", "replayed"], 1)


def test_a_jwt_that_can_read_nothing_is_shown_no_believed_value(api, agent):
    api.records["/docs/1"] = {"title": "secret"}
    agent.get("/docs/1", headers=bearer(jwt("ann")))
    api.fail_next(method="GET", before=404)
    refused = agent.patch("/docs/1", json={}, headers=bearer(jwt("ann")))
    assert (verdict(refused), "secret" in message(refused)) == ("stale", False)


@pytest.mark.parametrize(("is_issuer", "expected"), [(False, "held"), (True, "replayed")])
def test_another_host_vouches_only_for_its_own_jwts(world, local_api, is_issuer, expected):
    issuer = local_api.url if is_issuer else "idp"

    async def issue(request):
        return web.json_response({"access_token": jwt("ann", iss=issuer)})

    local_api.handlers["/other/oauth/token"] = issue
    texts = [
        f"version: 1\napi: shop\nupstream: {local_api.url}\n{POLICY}",
        f"version: 1\napi: other\nupstream: {local_api.url}/other\n",
    ]
    proxy = LocalProxy(world, local_api, POLICY)
    proxy.policy = load([Source(f"{n}.yaml", text.encode()) for n, text in enumerate(texts)])
    with proxy:
        proxy.agent(key=jwt("ann", iss=issuer)).post("/orders", json={"n": 1})
        token = proxy.agent().post("/other/oauth/token", data=CLIENT).json()["access_token"]
        assert verdict(proxy.agent(key=token).post("/orders", json={"n": 1})) == expected


def test_a_token_in_use_stays_accepted_past_the_retention(world, local_api, monkeypatch):
    monkeypatch.setattr(Context, "keep", 60)
    local_api.records["/docs/1"] = {"title": "a"}
    with LocalProxy(world, local_api, POLICY) as proxy:
        refreshed = proxy.agent(key=jwt("ann"))
        for _ in range(3):
            refreshed.get("/docs/1")
            sleep(40)
        proxy.agent(key=jwt("ann")).post("/orders", json={"n": 1})
        assert verdict(refreshed.post("/orders", json={"n": 1})) == "replayed"
