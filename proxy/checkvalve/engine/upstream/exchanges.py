"""Exchanges with upstreams: how long they may be silent, and the circuit breaker."""

import asyncio
import math
from collections.abc import AsyncIterable, AsyncIterator, Callable
from dataclasses import dataclass, replace

from checkvalve.core.http import Reply, Request
from checkvalve.engine.context import Context
from checkvalve.engine.ports import Broken, NotSent, Response
from checkvalve.policy.model import Api

_CONNECT_TIMEOUT = 10.0
LOOK_EVERY = 0.25  # how often a silent exchange asks whether it is still wanted
CANCELLED = "the agent cancelled it"


class Silent(Broken):
    """The upstream said nothing in time. `late` still waits for its reply."""

    def __init__(self, timeout: float, late: "asyncio.Task[Response]") -> None:
        super().__init__(f"no reply within {timeout:g}s")
        self.late = late


@dataclass
class _Health:
    """One API's recent failures, for the circuit breaker."""

    failures: int = 0
    open_until: float = 0.0


class Breakers(dict[str, _Health]):
    """By origin: an upstream that keeps failing is left alone for a while."""

    def check(self, api: Api, origin: str) -> None:
        health = self.get(origin)
        if health and (left := health.open_until - asyncio.get_running_loop().time()) > 0:
            raise NotSent(
                f"{api.name} failed {health.failures} times in a row, "
                f"so it is left alone for another {math.ceil(left)}s"
            )

    def note(self, api: Api, origin: str, *, failed: bool) -> None:
        if not failed:
            self.pop(origin, None)
        elif api.breaker:
            health = self.setdefault(origin, _Health())
            health.failures += 1
            if health.failures >= api.breaker.failures:
                health.open_until = asyncio.get_running_loop().time() + api.breaker.cooldown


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
            breakers.note(api, request.origin, failed=True)
        raise
    breakers.note(api, request.origin, failed=response.head.status >= 500)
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
    breakers = ctx.local(Breakers) if breaker else Breakers()
    breakers.check(api, request.origin)
    try:
        reply = await _whole(ctx, with_credentials(api, request), min(timeout, api.timeout))
    except (NotSent, Broken):
        breakers.note(api, request.origin, failed=True)
        raise
    breakers.note(api, request.origin, failed=reply.status >= 500)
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
