"""Commands read the same log through a server and, with none up, from the store."""

import time

import pytest

from checkvalve.core.errors import CheckvalveError
from checkvalve.history.source import open_log
from tests.support.proxy import Proxy, call_id

POLICY = "unmatched: {read: allow, write: allow}"


def test_events_come_in_order_with_and_without_a_server(tmp_path, api, own_redis_url, monkeypatch):
    def check(redis):
        with open_log(redis) as log:
            family = [e["call"] for e in log.export(run="a") if e["kind"] == "sending"]
            assert family == [made[0], made[2], made[3]]
            assert {e["call"] for e in log.export(since=middle)} == set(made[2:])
            assert {e["call"] for e in log.export(until=middle)} == set(made[:2])
            assert log.size() >= 8
            with pytest.raises(CheckvalveError, match="no run nobody"):
                list(log.export(run="nobody"))

    with Proxy(tmp_path, {"shop": (api.url, POLICY)}, redis=own_redis_url) as proxy:
        monkeypatch.setenv("CHECKVALVE_HOME", str(proxy.home))
        made = []
        for n, run in enumerate(["a", "b", "a.child", "a"]):
            if n == 2:
                middle = time.time()
            made.append(call_id(proxy.agent(run=run).post("/things", json={"n": n})))
        check(None)
    check(own_redis_url)


def test_looking_for_a_log_creates_none(tmp_path, monkeypatch):
    monkeypatch.setenv("CHECKVALVE_HOME", str(tmp_path / "home"))
    with pytest.raises(CheckvalveError, match="there is no log"), open_log():
        pass
    assert not (tmp_path / "home").exists()
