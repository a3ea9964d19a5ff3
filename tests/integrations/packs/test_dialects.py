"""Each real SDK, with its default retries, against each kind of refusal."""

import uuid

import aiohttp
import anthropic
import github
import openai
import pytest
import slack_sdk
import stripe
from aiohttp import web
from slack_sdk.errors import SlackApiError

from tests.integrations.packs.serving import named_call
from tests.support.proxy import Proxy
from tests.support.upstream import Api, Threaded

# Each SDK puts the test's word into one field, and the word picks the verdict.
POLICY = """
dialect: DIALECT
holds: {wait: 0s}
resources:
  record: {read: "GET /records/{id}", watch: [version], must_read: 1h}
actions:
  write:
    match: POST /{rest...}
    schema:
      type: object
      additionalProperties: {not: {const: invalid}}
    state:
      record: "args.exists(name, args[name] == 'stale') ? record('1') : null"
    rules:
      - {block: "args.exists(name, args[name] == 'blocked')", reason: Not on a Friday.}
      - {hold: "args.exists(name, args[name] == 'held')", reason: Ask Ada first.}
"""
REASONS = {
    "blocked": "Not on a Friday.",
    "held": "Ask Ada first.",
    "stale": "must be read before it is written to",
    "invalid": "Correct it",
}


def with_github(url, key, word):
    with github.Github(base_url=url, auth=github.Auth.Token(key), lazy=True) as client:
        client.get_repo("octo/app").create_issue(word)


def with_slack(url, key, word):
    slack_sdk.WebClient(key, base_url=url + "/").chat_postMessage(channel="C1", text=word)


def with_openai(url, key, word):
    with openai.OpenAI(base_url=url, api_key=key) as client:
        client.responses.create(model=word, input="Hello")


def with_anthropic(url, key, word):
    with anthropic.Anthropic(base_url=url, api_key=key) as client:
        client.messages.create(model=word, max_tokens=1, messages=[])


def with_stripe(url, key, word):
    client = stripe.StripeClient(key, base_addresses={"api": url}, max_network_retries=2)
    client.v1.customers.create({"name": word})


SDKS = {
    "github": ("github", with_github, github.GithubException),
    "slack": ("slack", with_slack, SlackApiError),
    "openai": ("openai", with_openai, openai.APIStatusError),
    "anthropic": ("openai", with_anthropic, anthropic.APIStatusError),
    "stripe": ("stripe", with_stripe, stripe.StripeError),
}


class Counter(Threaded):
    """Stands before the gateway, and notes the status of each answer."""

    def __init__(self, gateway):
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._pass_on)
        super().__init__(app)
        self.gateway, self.statuses = gateway, []

    async def _pass_on(self, request):
        url, body = self.gateway + request.raw_path, await request.read()
        async with aiohttp.request(request.method, url, headers=request.headers, data=body) as got:
            self.statuses.append(got.status)
            return web.Response(status=got.status, headers=got.headers, body=await got.read())


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with Api() as api:
        policies = {
            name: (f"{api.url}/{name}", POLICY.replace("DIALECT", dialect))
            for name, (dialect, _, _) in SDKS.items()
        }
        with (
            Proxy(tmp_path_factory.mktemp("dialects"), policies) as proxy,
            Counter(proxy.about["gateway"]) as counter,
        ):
            yield api, counter


@pytest.fixture(params=SDKS)
def refusal(request, servers):
    """Makes the call, and gives the text of the SDK's exception and the statuses that it met."""
    api, counter = servers
    api.reset()
    _, call, exception = SDKS[request.param]
    key = f"sk_test_{uuid.uuid4().hex}"

    def refusal(word):
        counter.statuses.clear()
        with pytest.raises(exception) as caught:
            call(f"{counter.url}/{request.param}", key, word)
        return str(caught.value), list(counter.statuses)

    refusal.is_always_200 = request.param == "slack"  # as its own errors are
    return refusal


@pytest.mark.parametrize(
    ("verdict", "status"), [("blocked", 403), ("held", 428), ("stale", 412), ("invalid", 400)]
)
def test_a_refusal_is_raised_with_its_message_and_not_retried(servers, refusal, verdict, status):
    text, statuses = refusal(verdict)
    assert named_call(text, verdict) and REASONS[verdict] in text
    assert (statuses, servers[0].writes) == ([200 if refusal.is_always_200 else status], [])


def test_an_unknown_outcome_is_raised_and_ends_the_retries(servers, refusal):
    api, _ = servers
    api.fail_next(after="drop")
    first, statuses = refusal("fine")
    # A retry of the 502 is what starts a read-back.
    assert statuses in ([[200]] if refusal.is_always_200 else [[502], [502, 428]])
    again, statuses = refusal("fine")
    assert named_call(first, "unknown") == named_call(again, "unknown")
    assert (statuses, len(api.writes)) == ([200 if refusal.is_always_200 else 428], 1)
