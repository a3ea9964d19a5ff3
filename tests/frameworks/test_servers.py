"""`--run-from request` under the servers that Python services are deployed with."""

import re
from pathlib import Path

import httpx
import pytest

from tests.conversations.serving import events, service
from tests.support.ports import free_port
from tests.support.proxy import Proxy
from tests.support.waiting import until

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def guard(shared_api, tmp_path_factory):
    policies = {"helpdesk": (shared_api.url, "unmatched: {write: allow}")}
    with Proxy(tmp_path_factory.mktemp("servers"), policies, "--run-from=request") as proxy:
        yield proxy


@pytest.mark.parametrize(
    "line",
    [
        "gunicorn --bind=127.0.0.1:PORT --threads=2 bare:wsgi",
        "gunicorn --bind=127.0.0.1:PORT --worker-class=uvicorn.workers.UvicornWorker bare:asgi",
        "uvicorn --host=127.0.0.1 --port=PORT --no-proxy-headers bare:asgi",
        "hypercorn --bind=127.0.0.1:PORT bare:wsgi",
        "waitress-serve --listen=127.0.0.1:PORT bare:wsgi",
    ],
)
def test_each_request_on_a_kept_connection_is_a_run(guard, api, tmp_path, line):
    port = free_port()
    program, *args = line.replace("PORT", str(port)).split()
    command, run = [HERE / ".venv/bin" / program, *args], f"server-{port}"
    env = {"HELPDESK": api.url, "PYTHONPATH": str(HERE / "services"), "HOME": str(tmp_path)}
    with (
        service(guard, run, port, command, **env) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=60) as client,
    ):
        assert [client.get(f"/{port}/who{n}").text for n in range(3)] == ["done"] * 3

    def calls():
        found = ((re.search(r"/who\d", str(event)), event) for event in events(guard, run))
        return {event["call"]: (who[0], event["run"]) for who, event in found if who}

    until(lambda: len(calls()) == 6)
    pairs = set(calls().values())
    assert len(pairs) == len({child for _, child in pairs}) == 3
