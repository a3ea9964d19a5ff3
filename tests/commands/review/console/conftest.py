"""The console, in headless Chromium. Every test runs at `desk`.

`desk` is one server on SQLite. `phone` is 360 px wide, and reaches two replicas on Redis in turn,
over HTTPS and below a path prefix. The tests marked `phone` run there too, and with `--every-pair`
all do.
"""

import contextlib
import itertools
import shutil
import ssl

import aiohttp
import pytest
import trustme
from aiohttp import web
from playwright.sync_api import expect, sync_playwright

from tests.commands.review.conftest import POLICY
from tests.support.proxy import Proxy
from tests.support.redis_server import RedisServer
from tests.support.upstream import Threaded

PREFIX = "/tools/checkvalve"

expect.set_options(timeout=20_000)


def pytest_configure(config):
    config.addinivalue_line("markers", "phone: width, HTTPS, a prefix or replicas can matter")


def pytest_generate_tests(metafunc):
    both = metafunc.definition.get_closest_marker("phone") or metafunc.config.option.every_pair
    sites = ["desk", "phone"] if both else ["desk"]
    metafunc.parametrize("server", sites, indirect=True, scope="package")


def reverse_proxy(replicas):
    turns = itertools.cycle(replica.about["admin"] for replica in replicas)

    async def relay(request):
        url = next(turns) + request.raw_path.removeprefix(PREFIX)
        sent = {"headers": request.headers, "data": await request.read(), "allow_redirects": False}
        async with aiohttp.request(request.method, url, **sent) as reply:
            return web.Response(status=reply.status, headers=reply.headers, body=await reply.read())

    app, tls = web.Application(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    app.router.add_route("*", PREFIX + "/{rest:.*}", relay)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(tls)
    return Threaded(app, tls)


@pytest.fixture(scope="package")
def server(request, shop, tmp_path_factory):
    with contextlib.ExitStack() as stack:

        def start(**options):
            folder = tmp_path_factory.mktemp("console")
            return stack.enter_context(Proxy(folder, {"shop": (shop.url, POLICY)}, **options))

        if request.param == "desk":
            first = start()
            first.site, first.width = first.about["admin"], 1280
        else:
            redis = stack.enter_context(RedisServer(tmp_path_factory.mktemp("redis")))
            shared = {"home": tmp_path_factory.mktemp("home")}  # for the key and the admin token
            first, second = (start(redis=redis.url, **shared) for _ in range(2))
            first.site = stack.enter_context(reverse_proxy([first, second])).url + PREFIX
            first.width = 360
        yield first


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, channel=None if path else "chrome")


@pytest.fixture
def page(browser, proxy):
    """No script fails, nothing is loaded from elsewhere, and nothing is wider than the screen."""
    size = {"width": proxy.width, "height": 800}
    with browser.new_context(viewport=size, ignore_https_errors=True) as context:
        page, errors, urls = context.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error.message))
        page.on("request", lambda request: urls.append(request.url))
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= proxy.width
    assert errors == []
    assert all(url.startswith(proxy.site) for url in urls)


@pytest.fixture
def visit(page, proxy):
    """As the admin, or with a reviewer's token."""

    def visit(place="", headers=None):
        if page.url == "about:blank" or headers:
            made = proxy.admin.post("/v1/console/tickets", json={"name": "olga"}, headers=headers)
            page.goto("about:blank")
            page.goto(f"{proxy.site}/console/#ticket={made.json()['ticket']}")
            expect(page.get_by_role("button", name="Sign out")).to_be_visible()
        if place:
            page.goto(f"{proxy.site}/console/#/{place}")

    return visit


@pytest.fixture
def confirm(page):
    def confirm(note=""):
        page.get_by_role("dialog").get_by_role("textbox").last.fill(note)
        page.keyboard.press("Control+Enter")

    return confirm
