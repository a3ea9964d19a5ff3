"""These tests run in process, on a virtual clock, and each has an engine of its own.

One that is marked `real` also runs against a real server, through both doors and on both stores.
`--every-pair` does that for all that ask for `proxy`.
"""

from contextlib import nullcontext

import pytest

from tests.support.in_process import LocalApi, LocalProxy
from tests.support.redis_server import RedisServer
from tests.support.virtual import World


def pytest_generate_tests(metafunc):
    if "door" in metafunc.fixturenames:
        ways = [("memory", "memory")]
        if metafunc.config.getoption("--every-pair"):
            ways += [(s, d) for s in ("sqlite", "redis") for d in ("gateway", "proxy")]
        elif metafunc.definition.get_closest_marker("real"):
            ways += [("sqlite", "gateway"), ("redis", "proxy")]
        ids = ["-".join(dict.fromkeys(way)) for way in ways]
        metafunc.parametrize(("redis_url", "door"), ways, indirect=True, ids=ids, scope="module")


@pytest.fixture(scope="module")
def redis_url(request, tmp_path_factory):
    is_redis = request.param == "redis"
    with RedisServer(tmp_path_factory.mktemp("redis")) if is_redis else nullcontext() as server:
        yield server and server.url


@pytest.fixture(scope="module")
def door(request):
    return request.param


@pytest.fixture
def world():
    with World() as world:
        yield world


@pytest.fixture
def local_api(world):
    return LocalApi(world)


@pytest.fixture
def api(request, door, redis_url):
    if door == "memory":
        return request.getfixturevalue("local_api")
    (api := request.getfixturevalue("shared_api")).reset()
    return api


@pytest.fixture
def local_proxy(request, world, local_api):
    with LocalProxy(world, local_api, request.module.POLICY) as proxy:
        yield proxy


@pytest.fixture
def proxy(request, door, redis_url):
    return request.getfixturevalue("local_proxy" if door == "memory" else "real_proxy")


@pytest.fixture
def pool(request, door):
    return request.getfixturevalue("world" if door == "memory" else "threads")
