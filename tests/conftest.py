import collections
import contextlib
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme
from hypothesis import settings

from checkvalve.home import Home
from tests.support.proxy import Proxy, checkvalve
from tests.support.redis_server import RedisServer
from tests.support.upstream import Api

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# These mostly wait, and would leave the other workers idle at the end.
_FIRST = ("test_chaos", "test_docker", "test_crashes", "test_simulation", "test_access_request")
# With Redis left out, these need nothing but Python.
_QUICK = ("tests/unit", "tests/engine", "tests/released", "tests/server/protocols")


def pytest_addoption(parser):
    parser.addoption("--every-pair", action="store_true", help="both doors on both stores")
    parser.addoption("--quick", action="store_true", help="only what needs no system package")


def _is_quick(item):
    given = getattr(getattr(item, "callspec", None), "params", {})
    return item.nodeid.startswith(_QUICK) and not any("redis" in str(v) for v in given.values())


def pytest_collection_modifyitems(config, items):
    """A door and a store know nothing of each other, so by default each meets only one."""

    def is_spare(item):
        given = getattr(getattr(item, "callspec", None), "params", {})
        pair = given.get("redis_url"), given.get("door")
        others = (i.callspec.params for i in siblings[item.parent, item.originalname])
        is_crossed = pair in (("sqlite", "proxy"), ("redis", "gateway"))
        return is_crossed and len({(p.get("redis_url"), p.get("door")) for p in others}) == 4

    siblings = collections.defaultdict(list)
    for item in items:
        siblings[item.parent, item.originalname].append(item)
    if not config.getoption("--every-pair"):
        config.hook.pytest_deselected(items=list(filter(is_spare, items)))
        items[:] = [item for item in items if not is_spare(item)]
    if config.getoption("--quick"):
        config.hook.pytest_deselected(items=[item for item in items if not _is_quick(item)])
        items[:] = filter(_is_quick, items)
    items.sort(key=lambda item: item.path.stem not in _FIRST)


@pytest.fixture(scope="module", params=["sqlite", "redis"])
def redis_url(request, tmp_path_factory):
    """None for SQLite. A test that uses this runs on both stores."""
    if request.param == "sqlite":
        yield None
    else:
        with RedisServer(tmp_path_factory.mktemp("redis")) as server:
            yield server.url


@pytest.fixture(params=["gateway", "proxy"])
def door(request):
    return request.param


@pytest.fixture(scope="module")
def shared_api():
    with Api() as api:
        yield api


@pytest.fixture
def api(shared_api):
    shared_api.reset()
    return shared_api


@pytest.fixture(scope="module")
def real_proxy(request, shared_api, redis_url, tmp_path_factory):
    """One server for a module, with that module's POLICY and ARGS."""
    policies = {"shop": (shared_api.url, request.module.POLICY)}
    args = getattr(request.module, "ARGS", ())
    with Proxy(tmp_path_factory.mktemp("proxy"), policies, *args, redis=redis_url) as server:
        yield server


@pytest.fixture(scope="module")
def proxy(real_proxy):
    return real_proxy


@pytest.fixture
def agent(proxy, api, door):
    yield proxy.agent(door)
    proxy.close_clients()


@pytest.fixture
def own_redis_url(redis_url, tmp_path):
    """Like `redis_url`, but an empty store, for a test that starts its own server."""
    with RedisServer(tmp_path / "redis") if redis_url else contextlib.nullcontext() as server:
        yield server and server.url


@pytest.fixture
def home(tmp_path):
    """A CHECKVALVE_HOME for commands that may start a server. Any that is left is stopped."""
    yield tmp_path / "home"
    for _ in Home(tmp_path / "home").servers():
        checkvalve(tmp_path / "home", "stop")


@pytest.fixture
def threads():
    with ThreadPoolExecutor(64) as executor:
        yield executor


@pytest.fixture
def pool(threads):
    return threads


@pytest.fixture(scope="session")
def upstream_tls(tmp_path_factory):
    """A TLS context for test servers, and the file of the CA that signed it (beside server.pem)."""
    authority = trustme.CA()
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    certificate = authority.issue_cert("127.0.0.1", "localhost")
    certificate.configure_cert(context)
    path = tmp_path_factory.mktemp("tls") / "upstream-ca.pem"
    authority.cert_pem.write_to_path(path)
    certificate.private_key_and_cert_chain_pem.write_to_path(path.with_name("server.pem"))
    return context, path
