"""The log, as commands reach it: through a server if one is up, or else in the store itself.

    with open_log() as log:
        for event in log.calls(run="nightly"):
            ...

Heavy imports are late, as a command that asks a server needs none of them.
"""

import asyncio
import contextlib
import json
import math
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlencode

import msgspec

from checkvalve.admin_client import AdminClient, NoServer
from checkvalve.core.errors import CheckvalveError, StoreError, UsageError
from checkvalve.eventlog.events import CallEvent, from_json
from checkvalve.history.calls import Traced
from checkvalve.home import Home

if TYPE_CHECKING:
    from checkvalve.store.redis import RedisStore
    from checkvalve.store.sqlite import SqliteStore
    from checkvalve.store.vault import Vault

T = TypeVar("T")


class Log(ABC):
    def calls(
        self, run: str | None = None, since: float | None = None, until: float | None = None
    ) -> Iterator[CallEvent]:
        events = map(from_json, self.export(run, since, until))
        return (event for event in events if isinstance(event, CallEvent))

    @abstractmethod
    def export(
        self, run: str | None = None, since: float | None = None, until: float | None = None
    ) -> Iterator[Any]:
        """Each event's JSON, the oldest first, in constant memory. Times are Unix seconds.

        With `run`, the events of its calls and its children's; an unknown run raises an error.
        Without, also those of operators.
        """

    @abstractmethod
    def size(self) -> int | None:
        """About how many events there are in all."""

    @abstractmethod
    def trace(self, run_or_call: str) -> Traced: ...

    @abstractmethod
    def verify(self, head: str = "") -> Iterator[dict[str, Any]]:
        """Reports of progress, and last the result, which has `ok`."""


class _ServerLog(Log):
    def __init__(self, client: AdminClient) -> None:
        self._client = client

    def export(
        self, run: str | None = None, since: float | None = None, until: float | None = None
    ) -> Iterator[Any]:
        wanted = {"run": run, "since": since, "until": until}
        given = {name: value for name, value in wanted.items() if value is not None}
        query = "?" + urlencode(given, errors="replace")
        return map(json.loads, self._client.lines("log", query=query))

    def size(self) -> int | None:
        size: int | None = self._client.get("log", "size")["events"]
        return size

    def trace(self, run_or_call: str) -> Traced:
        return msgspec.convert(self._client.get("trace", run_or_call, query="?full=1"), Traced)

    def verify(self, head: str = "") -> Iterator[dict[str, Any]]:
        query = "?" + urlencode({"head": head}, errors="replace")
        return map(json.loads, self._client.lines("log", "verify", query=query))


class _StoreLog(Log):
    def __init__(self, store: "SqliteStore | RedisStore", runner: asyncio.Runner) -> None:
        self._store = store
        self._runner = runner

    def _each(self, stream: AsyncGenerator[T, None]) -> Iterator[T]:
        async def step() -> T | None:
            return await anext(stream, None)

        while (item := self._runner.run(step())) is not None:
            yield item

    def export(
        self, run: str | None = None, since: float | None = None, until: float | None = None
    ) -> Iterator[Any]:
        from checkvalve.history.reading import pages

        for page in self._each(pages(self._store, run, since, until)):
            yield from page

    def size(self) -> int | None:
        return self._runner.run(self._store.log_size())

    def trace(self, run_or_call: str) -> Traced:
        from checkvalve.history.trace import causes, finding

        found = self._runner.run(finding.trace(self._store, run_or_call))
        if causes.needs_key(found) and (vault := _own_vault()):
            with contextlib.suppress(StoreError):  # it is not the servers' key
                self._runner.run(causes.add_causes(self._store, vault, found))
        return found

    def verify(self, head: str = "") -> Iterator[dict[str, Any]]:
        from checkvalve.history.verify import Verification

        if not (vault := _own_vault()):
            raise CheckvalveError("this needs the servers' key; set CHECKVALVE_SECRET_KEY")
        return self._each(Verification(self._store, vault, head).run())


def _own_vault() -> "Vault | None":
    from checkvalve.store.vault import Vault

    home = Home()
    has_key = os.environ.get("CHECKVALVE_SECRET_KEY") or (home.path / "secret.key").exists()
    return Vault(home.secret_key()) if has_key else None


def _find_server(*, local: bool) -> AdminClient | None:
    if os.environ.get("CHECKVALVE_ADMIN_URL"):
        return AdminClient.find()
    # The one that `run` started may be stopping just now.
    with contextlib.suppress(NoServer):
        if local and not (client := AdminClient.find()).is_stopping():
            return client
    return None


def _find_store(redis: str | None, namespace: str | None, home: Home) -> "SqliteStore | RedisStore":
    if redis:
        from checkvalve.store.redis import RedisStore

        return RedisStore(redis, math.inf, namespace)
    if not home.database.exists():
        raise CheckvalveError(
            f"no server is up, and there is no log in {home.path}; if it is in Redis, give --redis"
        )
    from checkvalve.store.sqlite import SqliteStore

    return SqliteStore(home.database, math.inf)


@contextlib.contextmanager
def open_log(redis: str | None = None, namespace: str | None = None) -> Iterator[Log]:
    """The first there is of: CHECKVALVE_ADMIN_URL, Redis, a local server, the SQLite file."""
    home = Home()
    redis = redis or os.environ.get("CHECKVALVE_REDIS")
    if namespace and not redis and not os.environ.get("CHECKVALVE_ADMIN_URL"):
        raise UsageError("--namespace needs --redis")
    if client := _find_server(local=not redis):
        yield _ServerLog(client)
        return
    store = _find_store(redis, namespace, home)
    with asyncio.Runner() as runner:
        runner.run(store.open_to_read())
        try:
            yield _StoreLog(store, runner)
        finally:
            runner.run(store.close())
