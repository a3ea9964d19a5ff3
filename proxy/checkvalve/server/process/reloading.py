"""Replaces the policy in every process of a server, or in none."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from checkvalve.core.errors import CheckvalveError, StoreError
from checkvalve.core.stdio import is_stdio
from checkvalve.engine.admin import workflows
from checkvalve.engine.build import Engine
from checkvalve.eventlog.events import OperatorEvent, of_operator
from checkvalve.policy.model import Policy
from checkvalve.policy.sources import Source
from checkvalve.server.process.children import Child, Gone, Orders
from checkvalve.server.process.policy_files import (
    PolicyFiles,
    Reading,
    being_written,
    compile_beside_calls,
    packed,
    unpacked,
)
from checkvalve.settings import Settings

log = logging.getLogger(__name__)

_SETTLE = 0.4  # editors save in several steps, and a deployment changes several files
_HUNG = 120.0  # a child that is silent for this long is replaced
_CATCH_UP = 10.0


def guarded_hosts(policy: Policy) -> dict[str, list[str]]:
    """All that the interceptor knows of a policy."""
    apis = [api for api in policy.apis.values() if not (api.is_stdio or api.is_model)]
    return {
        "guarded": [
            url.origin for url, a in policy.guarded if not (is_stdio(url.origin) or a.is_model)
        ],
        "upstreams": [url.origin for api in apis for url in api.upstreams],
    }


def gateway_orders(engine: Engine, settings: Settings) -> Orders:
    """A worker's half of a reload."""
    prepared: list[Policy] = []

    async def prepare(sources: list[tuple[str, str]]) -> None:
        prepared[:] = [await compile_beside_calls(unpacked(sources), settings)]

    async def switch(_: None) -> None:
        engine.context.latest_policy = prepared.pop()

    return {"prepare": prepare, "switch": switch}


class Reloader:
    def __init__(
        self,
        engine: Engine,
        settings: Settings,
        sources: Sequence[Source],
        children: Sequence[Child],
        check: Callable[[Policy], None],
    ) -> None:
        """`check` raises if this server cannot take a policy."""
        self.sources = tuple(sources)
        self.policy = engine.context.latest_policy  # once every process has it
        self.warnings: list[str] = []
        self.problem = ""  # why the files are not what is in force
        self.loaded_at = engine.context.store.now()
        self.counts: Counter[str] = Counter(ok=0, failed=0)
        self.lock = asyncio.Lock()
        self._context = engine.context
        self._settings = settings
        self._children = children
        self._check = check
        self._files = PolicyFiles(settings)
        self._watches = not settings.no_watch and self._files.can_be_reread
        self._tried = Reading(self.sources)
        self._wanted = asyncio.Event()

    def request(self) -> None:
        self._wanted.set()

    async def run(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._files.pause if self._watches else None):
                    await self._wanted.wait()
            requested = self._wanted.is_set()
            self._wanted.clear()
            try:
                if requested:
                    await self._try(await self._files.read())
                else:
                    await self._look()
            except Exception:
                log.exception("the policy files could not be watched")

    async def _look(self) -> None:
        if (reading := await self._files.read()) == self._tried:
            return
        await asyncio.sleep(_SETTLE)
        changed = [source for source in reading.sources if source not in self.sources]
        unfinished = await asyncio.to_thread(being_written, changed)
        if await self._files.read() == reading:
            if unfinished:
                reading = Reading(problem=f"{unfinished} is still being written")
            if reading != self._tried:
                await self._try(reading)

    async def catch_up(self) -> None:
        """Waits for an edit that has just been made to be taken or refused."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CATCH_UP):
                before = self._tried
                if self._watches and await self._files.read() != before and not before.problem:
                    while self._tried is before and await self._files.read() != before:  # noqa: ASYNC110
                        await asyncio.sleep(0.1)

    async def _try(self, reading: Reading) -> None:
        problem = reading.problem
        try:
            if reading.sources == self.sources:
                log.info("the files hold policy %s, which is in force", self._context.policy.hash)
            elif not problem:
                async with self.lock:
                    await self._replace(reading.sources)
        except CheckvalveError as error:
            problem = str(error)
        except Exception:
            log.exception("a policy could not be compiled")
            problem = "the compiler had an internal error"
        self._tried, self.problem = reading, problem
        if problem:
            self.counts["failed"] += 1
            kept = self._context.policy.hash
            fields = {"event": "reload_failed", "policy": kept}
            log.warning("policy %s stays in force: %s", kept, problem, extra={"fields": fields})

    async def _replace(self, sources: tuple[Source, ...]) -> None:
        _, policy = results = await asyncio.gather(
            self._order("gateway", "prepare", packed(sources)),
            compile_beside_calls(sources, self._settings),
            return_exceptions=True,
        )
        for result in reversed(results):
            if isinstance(result, BaseException):
                raise result
        assert isinstance(policy, Policy)
        self._check(policy)

        # The gateways come first: they would refuse a host that only the interceptor guards.
        previous, now = self._context.latest_policy.hash, self._context.store.now()
        await self._order("gateway", "switch", must=True)
        self._context.latest_policy = policy
        await self._order("interceptor", "guard", guarded_hosts(policy), must=True)
        self.sources, self.policy, self.loaded_at = sources, policy, now
        self.counts["ok"] += 1
        fields = {"event": "reloaded", "policy": policy.hash, "previous": previous}
        log.info("policy %s is in force, after %s", policy.hash, previous, extra={"fields": fields})

        append = of_operator(
            OperatorEvent(kind="reloaded", at=now, policy=policy.hash, previous=previous)
        )
        await self._context.background.persist(lambda: self._context.store.commit([append]))
        with contextlib.suppress(StoreError):
            self.warnings = await workflows.warnings(self._context)
            for warning in self.warnings:
                log.warning("%s", warning)

    async def _order(self, role: str, order: str, details: Any = None, must: bool = False) -> None:
        """A child that has ended, or is ended here, starts again with the policy in force."""

        async def ask(child: Child) -> None:
            try:
                await asyncio.wait_for(child.ask(order, details), _HUNG)
            except (Gone, TimeoutError):
                child.kill()
            except CheckvalveError:
                if not must:
                    raise
                child.kill()

        asked = (ask(child) for child in self._children if child.role == role)
        for error in await asyncio.gather(*asked, return_exceptions=True):
            if error:
                raise error
