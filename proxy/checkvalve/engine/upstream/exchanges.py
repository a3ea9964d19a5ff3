"""Exchanges with upstreams: how long they may be silent, and the circuit breaker."""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import AsyncIterable, AsyncIterator, Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace

from checkvalve.core.http import Reply, Request
from checkvalve.engine.context import Context
from checkvalve.engine.ports import Broken, NotSent, Response
from checkvalve.policy.model import Api

log = logging.getLogger(__name__)

_MOST_BREAKERS = 10_000
_CONNECT_TIMEOUT = 10.0
LOOK_EVERY = 0.25  # how often a silent exchange asks whether it is still wanted
CANCELLED = "the agent cancelled it"


class Silent(Broken):
    """The upstream said nothing in time. `late` still waits for its reply."""

    def __init__(self, timeout: float, late: "asyncio.Task[Response]") -> None:
        super().__init__(f"no reply within {timeout:g}s")
        self.late = late


# Whose calls this task makes. Checkvalve's own reads count as those of the call that needs them.
caller: ContextVar[str] = ContextVar("caller", default="checkvalve")
_EVERYONE = ""


@dataclass
class _Health:
    """Recent failures, for the circuit breaker."""

    failures: int = 0
    open_until: float = 0.0


class Breakers(dict[tuple[str, str], _Health]):
    """By origin and caller: an upstream that keeps failing is left alone for a while.

    A request can cause an error or a silence, so those count only against its own run. A host that
    takes no connection does so for everyone.
    """

    def __init__(self) -> None:
        self.trips: Counter[str] = Counter()  # by API, since the last report

    def check(self, api: Api, origin: str) -> None:
        for who in (caller.get(), _EVERYONE) if self else ():
            health = self.get((origin, who))
            if health and (left := health.open_until - asyncio.get_running_loop().time()) > 0:
                raise NotSent(
                    f"{api.name} failed {health.failures} times in a row, "
                    f"so it is left alone for another {math.ceil(left)}s"
                )

    def note(self, api: Api, origin: str, outcome: Exception | int) -> None:
        who = _EVERYONE if isinstance(outcome, NotSent) else caller.get()
        if isinstance(outcome, int):
            self.pop((origin, _EVERYONE), None)
            if outcome < 500:
                self.pop((origin, who), None)
                return
        if not api.breaker:
            return
        if len(self) >= _MOST_BREAKERS:
            del self[next(iter(self))]
        health, now = self.setdefault((origin, who), _Health()), asyncio.get_running_loop().time()
        health.failures += 1
        if health.failures >= api.breaker.failures:
            if health.open_until <= now:
                self.trips[api.name] += 1
                details = api.name, health.failures, who or "everyone", api.breaker.cooldown
                log.warning("%s failed %d times in a row: the breaker stops %s for %gs", *details)
            health.open_until = now + api.breaker.cooldown


class Quickest(dict[str, float]):
    """By API: the shortest time that one of Checkvalve's own reads has taken."""


class _Upload:
    """Notes progress, as an upstream that is still taking a body is not silent."""

    def __init__(self, body: AsyncIterable[bytes]) -> None:
        self._body = body
        self.moved_at = 0.0

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for piece in self._body:
            yield piece
            self.moved_at = asyncio.get_running_loop().time()


def with_credentials(api: Api, request: Request) -> Request:
    """At the last moment, so that an injected key is never stored or shown."""
    if api.certificate:
        request = replace(request, certificate=api.certificate)
    if not api.inject or not api.credentials:
        return request
    headers = request.headers.copy()
    headers.update(api.credentials)
    return replace(request, headers=headers)


async def start(
    ctx: Context, api: Api, request: Request, give_up: Callable[[], bool] | None, *, breaker: bool
) -> Response:
    """Raises NotSent, Silent or Broken. `give_up` is asked while the upstream is silent."""
    breakers = ctx.local(Breakers)
    if breaker:
        breakers.check(api, request.origin)
    try:
        response = await _first_byte(ctx, with_credentials(api, request), api.timeout, give_up)
    except (NotSent, Broken) as error:
        if str(error) != CANCELLED:
            breakers.note(api, request.origin, error)
        raise
    breakers.note(api, request.origin, response.head.status)
    return response


async def _first_byte(
    ctx: Context, request: Request, timeout: float, give_up: Callable[[], bool] | None
) -> Response:
    loop = asyncio.get_running_loop()
    upload = None if isinstance(request.body, bytes) else _Upload(request.body)
    request = replace(request, body=upload) if upload else request
    # Connecting gives up first, so that a call which never left is not called unknown.
    task = loop.create_task(ctx.upstream.open(request, min(_CONNECT_TIMEOUT, timeout * 0.9)))
    deadline, left = loop.time() + timeout, timeout
    try:
        while left > 0 and not task.done():
            await asyncio.wait([task], timeout=min(left, LOOK_EVERY) if give_up else left)
            if give_up and not task.done() and give_up():
                raise Broken(CANCELLED)
            left = max(deadline, upload.moved_at + timeout if upload else 0) - loop.time()
    except (asyncio.CancelledError, Broken):
        task.cancel()
        raise
    if not task.done():
        raise Silent(timeout, task)
    return task.result()


async def fetch(ctx: Context, api: Api, request: Request, timeout: float, breaker: bool) -> Reply:
    """One of Checkvalve's own reads, whole. Raises NotSent or Broken."""
    request = replace(with_credentials(api, request), is_harmless=True)
    timeout = min(timeout, api.timeout)
    if not breaker:
        return await _whole(ctx, request, timeout)
    breakers = ctx.local(Breakers)
    breakers.check(api, request.origin)
    began, quickest = ctx.store.now(), ctx.local(Quickest)
    try:
        reply = await _whole(ctx, request, timeout)
    except (NotSent, Broken) as error:
        breakers.note(api, request.origin, error)
        raise
    breakers.note(api, request.origin, reply.status)
    quickest[api.name] = min(quickest.get(api.name, math.inf), ctx.store.now() - began)
    return reply


async def _whole(ctx: Context, request: Request, timeout: float) -> Reply:
    body = bytearray()
    try:
        async with asyncio.timeout(timeout):
            response = await ctx.upstream.open(request, _CONNECT_TIMEOUT)
            try:
                while piece := await response.read():
                    body += piece
                    if len(body) > ctx.bounds.size:
                        raise Broken(f"the reply is larger than {ctx.bounds.size} bytes")
            finally:
                response.close()
    except TimeoutError:
        raise Broken(f"no reply within {timeout:g}s") from None
    return replace(response.head, body=bytes(body))
