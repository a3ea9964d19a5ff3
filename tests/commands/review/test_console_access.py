import json
from types import SimpleNamespace

import httpx
import pytest

from checkvalve.server.admin.sessions import SESSION_LIFE, TICKET_LIFE, Sessions
from checkvalve.store.sqlite import SqliteStore
from checkvalve.store.vault import Vault
from tests.commands.review.calls import bearer, held, refund


@pytest.fixture
def anyone(proxy):
    with httpx.Client(base_url=proxy.about["admin"], trust_env=False, verify=False) as client:
        yield client


@pytest.fixture
def sign_in(proxy, anyone):
    def sign_in(headers=None):
        ticket = proxy.admin.post("/v1/console/tickets", headers=headers).json()["ticket"]
        return bearer(anyone.post("/v1/console/login", headers=bearer(ticket)).json()["session"])

    return sign_in


def test_the_link_holds_no_token_and_works_once(proxy, anyone, pool):
    printed = proxy.cli("console", "--json").stdout
    page, ticket = json.loads(printed)["url"].split("#ticket=")
    assert (proxy.home / "admin.token").read_text().strip() not in printed
    assert "<title>Checkvalve</title>" in anyone.get(page).text
    assert anyone.get("/v1/queue", headers=bearer(ticket)).status_code == 401
    tries = pool.map(lambda _: anyone.post("/v1/console/login", headers=bearer(ticket)), range(5))
    assert sorted(reply.status_code for reply in tries) == [200] + [401] * 4
    assert ticket not in proxy.log


def test_a_session_opens_only_what_the_console_needs(anyone, sign_in):
    session = sign_in()
    for path in ("queue", "runs", "limits", "diagrams", "workflows", "console/session"):
        assert anyone.get(f"/v1/{path}", headers=session).status_code == 200
        assert anyone.get(f"/v1/{path}").status_code == 401
    for path in ("tokens", "server/stop", "console/tickets"):
        assert anyone.post(f"/v1/{path}", headers=session).status_code == 403
    assert anyone.get("/v1/log", headers=session).status_code == 403
    assert anyone.post("/v1/console/login", headers=session).status_code == 401
    anyone.post("/v1/console/logout", headers=session)
    assert anyone.get("/v1/queue", headers=session).status_code == 401


def test_a_reviewers_session_is_theirs_and_ends_with_their_token(proxy, anyone, sign_in):
    made = proxy.admin.post("/v1/tokens", json={"reviewer": "erik"}).json()
    session = sign_in(bearer(made["token"]))
    assert anyone.get("/v1/console/session", headers=session).json()["name"] == "erik"
    assert anyone.get("/v1/limits", headers=session).status_code == 403
    assert anyone.post("/v1/runs/*/freeze", headers=session).status_code == 403
    proxy.admin.post(f"/v1/tokens/{made['id']}/revoke")
    assert anyone.get("/v1/queue", headers=session).status_code == 401


def test_naming_an_admin_session_proves_nothing(agent, proxy, anyone):
    ticket = proxy.admin.post("/v1/console/tickets", json={"name": "dana"}).json()["ticket"]
    session = bearer(anyone.post("/v1/console/login", headers=bearer(ticket)).json()["session"])
    call = held(refund(agent, 5000))
    assert anyone.post(f"/v1/queue/{call}/approve", headers=session).status_code == 409
    assert anyone.post(f"/v1/queue/{call}/deny", headers=session).json()["reviewer"] == "dana"


def test_another_sites_request_is_refused_even_with_the_token(api, agent, proxy):
    url = f"/v1/queue/{held(refund(agent, 100))}/approve"
    for headers in (
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Origin": api.url},
        {"Origin": "null"},
    ):
        reply = proxy.admin.post(url, headers=headers)
        assert (reply.status_code, api.writes) == (403, [])
        assert not any(name.startswith("access-control") for name in reply.headers)
    assert proxy.admin.post(url, headers={"Origin": proxy.about["admin"]}).status_code == 200


def test_only_the_consoles_own_files_are_served(anyone):
    assert anyone.get("/", follow_redirects=True).url.path == "/console/"
    for name in ("..%2Fsessions.py", "sessions.py", "%00"):
        assert anyone.get(f"/console/{name}").status_code == 404


async def test_tickets_and_sessions_run_out_and_the_store_holds_no_secret(tmp_path):
    store = SqliteStore(tmp_path / "store.sqlite", 3600)
    await store.open()
    sessions = Sessions(SimpleNamespace(store=store, vault=Vault("a secret of 16 or more")))
    used, late = [await sessions.issue_ticket("the-admin-token", "olga") for _ in "ab"]
    secret, start = await sessions.redeem(used), store.now()
    store.now = lambda: start + TICKET_LIFE
    assert (await sessions.redeem(late), (await sessions.find(secret)).name) == (None, "olga")
    store.now = lambda: start + SESSION_LIFE
    assert await sessions.find(secret) is None
    await store.close()
    stored = (tmp_path / "store.sqlite").read_bytes()
    assert b"console:" in stored
    assert not any(text.encode() in stored for text in ("the-admin-token", late, secret))
