"""A client stays behind the gateway, a web page stays out, and OAuth's sign-in works."""

import socket
import threading
import uuid
from urllib.parse import parse_qs, urlsplit

import httpx2
import pytest
import uvicorn
from aiohttp import web
from mcp import Client
from mcp.client.auth import OAuthClientProvider
from mcp.client.streamable_http import streamable_http_client
from mcp.server.auth.provider import AccessToken, AuthorizationCode
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions
from mcp.server.mcpserver import MCPServer
from mcp.shared.auth import AuthorizationCodeResult, OAuthClientMetadata, OAuthToken

from tests.support.proxy import Proxy, verdict
from tests.support.waiting import until

CALLBACK = "http://127.0.0.1:9/callback"


class Provider:
    """Signs anyone in, and gives a token for the resource that was asked for."""

    def __init__(self):
        self.clients, self.codes, self.tokens = {}, {}, {}

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client):
        self.clients[client.client_id] = client

    async def authorize(self, client, params):
        given = params.model_dump(exclude={"state", "scopes"})
        code = AuthorizationCode(
            code=uuid.uuid4().hex, scopes=[], expires_at=2**40, client_id=client.client_id, **given
        )
        self.codes[code.code] = code
        return f"{params.redirect_uri}?code={code.code}&state={params.state}"

    async def load_authorization_code(self, client, code):
        return self.codes.get(code)

    async def exchange_authorization_code(self, client, code):
        token = uuid.uuid4().hex
        self.tokens[token] = AccessToken(
            token=token, client_id=client.client_id, scopes=[], resource=code.resource
        )
        return OAuthToken(access_token=token)

    async def load_access_token(self, token):
        return self.tokens.get(token)


class Storage:
    async def get_tokens(self):
        return None

    get_client_info = get_tokens

    async def set_tokens(self, _):
        return None

    set_client_info = set_tokens


@pytest.fixture(scope="module")
def desk():
    listener, provider = socket.create_server(("127.0.0.1", 0)), Provider()
    origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
    provider.url, provider.effects = f"{origin}/mcp", []
    settings = AuthSettings(
        issuer_url=origin,
        resource_server_url=provider.url,
        client_registration_options=ClientRegistrationOptions(enabled=True),
    )
    tools = MCPServer("desk", log_level="CRITICAL", auth=settings, auth_server_provider=provider)

    @tools.tool()
    def note(text: str) -> str:
        provider.effects.append(text)
        return text

    config = uvicorn.Config(
        tools.streamable_http_app(), log_level="critical", timeout_graceful_shutdown=1
    )
    server = uvicorn.Server(config)
    (thread := threading.Thread(target=server.run, args=([listener],))).start()
    until(lambda: server.started)
    yield provider
    server.should_exit = True
    thread.join()


@pytest.fixture(scope="module")
def proxy(shared_api, desk, redis_url, tmp_path_factory):
    policies = {
        "shop": (f"{shared_api.url}/v1", "unmatched: {write: allow}"),
        "desk": (desk.url, "actions: {note: {match: mcp note}}"),
    }
    with Proxy(tmp_path_factory.mktemp("proxy"), policies, redis=redis_url) as server:
        yield server


@pytest.mark.parametrize("in_a_browser", [False, True])
async def test_the_official_sdk_signs_in(proxy, desk, door, in_a_browser):
    url = f"{proxy.about['gateway']}/desk" if door == "gateway" else desk.url
    way = {"trust_env": False, "proxy": proxy.about["proxy"] if door == "proxy" else None}
    answer, text = {}, uuid.uuid4().hex

    async def visit(page):
        headers = {"Sec-Fetch-Mode": "navigate", "Sec-Fetch-Site": "none"} if in_a_browser else {}
        async with httpx2.AsyncClient(headers=headers, **way) as browser:
            while not page.startswith(CALLBACK):
                page = (await browser.get(page)).headers["Location"]
        answer.update({name: values[0] for name, values in parse_qs(urlsplit(page).query).items()})

    async def callback():
        return AuthorizationCodeResult(**answer)

    metadata = OAuthClientMetadata(redirect_uris=[CALLBACK])
    auth = OAuthClientProvider(url, metadata, Storage(), visit, callback)
    async with (
        httpx2.AsyncClient(auth=auth, **way) as http,
        Client(streamable_http_client(url, http_client=http)) as client,
    ):
        results = [await client.call_tool("note", {"text": text}) for _ in "ab"]
    assert ([r.content[0].text for r in results], desk.effects.count(text)) == ([text] * 2, 1)
    assert {token.resource for token in desk.tokens.values()} == {desk.url}


@pytest.mark.parametrize("to", ["{url}/v1/things/", "/v1/things/", "things/", "{url}/v2/things"])
def test_a_redirect_leads_back_through_the_gateway(api, proxy, to):
    async def moved(request):
        return web.Response(status=307, headers={"Location": to.format(url=api.url)})

    api.handlers["/v1/things"], agent = moved, proxy.agent(follow_redirects=True)
    assert [verdict(agent.post("/things")) for _ in "ab"] == ["allowed", "replayed"]
    assert len(api.effects) == 1


def test_every_header_is_rewritten_and_a_body_is_not(api, proxy):
    def headers(base):
        return {
            "Link": f'<{base}/a?page=2>; rel="next", <http://127.0.0.1:1/a>; rel="other"',
            "Azure-AsyncOperation": f"{base}/jobs/1",
            "Refresh": f"0; url={base}/b",
            "Location": f"{base}/c?d=%2F#e",
        }

    async def linking(request):
        return web.json_response(f"{api.url}/v1/a", headers=headers(f"{api.url}/v1"))

    api.handlers["/v1/a"] = linking
    for door, base in [
        ("gateway", f"{proxy.about['gateway']}/shop"),
        ("proxy", f"{api.url}/v1"),
    ] * 2:
        reply = proxy.agent(door).get("/a")
        assert {name: reply.headers[name] for name in headers(base)} == headers(base)
        assert reply.json() == f"{api.url}/v1/a"
    assert proxy.log.count(f"body links to {api.url}") == 1


def test_a_link_that_the_gateway_did_not_make_leads_nowhere(api, proxy):
    forged = f"/_checkvalve/link/{'0' * 16}/{api.url.replace('://', '/')}/admin"
    assert (verdict(proxy.agent().get(proxy.about["gateway"] + forged)), api.requests) == (
        "blocked",
        [],
    )


@pytest.mark.parametrize(
    "headers",
    [{"Origin": "http://page.example"}, {"Origin": "null"}, {"Sec-Fetch-Site": "cross-site"}],
)
def test_a_web_page_is_refused(api, agent, headers):
    assert (verdict(agent.post("/things", headers=headers)), api.requests) == ("blocked", [])


@pytest.mark.parametrize("more", [{}, {"Origin": "http://page.example"}])
def test_so_is_one_whose_name_points_at_this_machine(api, proxy, more):
    refused = proxy.agent().get("/things", headers={"Host": "page.example", **more})
    assert ("web page" in refused.text, api.requests) == (True, [])
