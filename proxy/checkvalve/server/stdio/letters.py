"""Carries one of Checkvalve's own requests to the process that has the link, through the store.

A rollback, a read-back or a reviewer's look at fresh state can happen in any worker or replica.
The letter is one key, which goes from `posted` to `taken` to `answered`, `unsent` or `broken`.
Taking it and taking it back both expect its first version, so it is sent at most once.
"""

import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from checkvalve.core.errors import StoreError
from checkvalve.core.ids import new_token
from checkvalve.engine.context import Context
from checkvalve.engine.ports import Broken, NotSent, Response
from checkvalve.server.stdio.messages import Whole, parse
from checkvalve.store.base import Conflict, Delete, Expect, Index, Put, version_of

_PICK_UP = 1.5
_LOOK_AGAIN = 5.0
_KEPT = 3600.0
_NOBODY = (
    "no `checkvalve mcp run` is up for this server; start it again, as the same agent and with "
    "the same command, folder and keys"
)


def _inbox(route: str) -> str:
    return f"stdio-inbox:{route}"


def _bell(route: str) -> str:
    return f"stdio-bell:{route}"


def _letter(ctx: Context, key: str, state: str, body: bytes = b"") -> Put:
    return ctx.vault.put(key, state, _KEPT, body)._replace(wake=True)


async def send(ctx: Context, route: str, line: bytes) -> Response:
    store, key = ctx.store, f"stdio-letter:{new_token()}"
    until = store.now() + _PICK_UP
    try:
        ring = Index(_inbox(route), key, until), Put(_bell(route), b"", _KEPT, wake=True)
        version: str | None = await store.commit([_letter(ctx, key, "posted", line), *ring])
        state, body = "posted", b""
        while state in ("posted", "taken"):
            left = until - store.now() if state == "posted" else _LOOK_AGAIN
            if left > 0:
                await store.wait(key, version, left)
            else:
                with contextlib.suppress(Conflict):
                    back = Expect(key, version), Delete(key), Index(_inbox(route), key, None)
                    await store.commit(back)
                    raise NotSent(_NOBODY)
            (entry,) = await store.read([key])
            version = version_of(entry)
            state, body = ctx.vault.open(key, entry.value) if entry else ("broken", b"it is lost")
    except StoreError:
        raise Broken("Checkvalve's store is down") from None
    ctx.background.spawn(store.commit([Delete(key)]))
    if state == "answered":
        return Whole(body)
    raise (NotSent if state == "unsent" else Broken)(body.decode())


async def collect(ctx: Context, route: str, ask: Callable[[Any], Awaitable[Response]]) -> None:
    """Waits for the next letters, and starts on them. Raises StoreError."""
    store = ctx.store
    (bell,) = await store.read([_bell(route)])
    for key, until in await store.members(_inbox(route)) if bell else ():
        (entry,) = await store.read([key])
        state, line = ctx.vault.open(key, entry.value) if entry else ("", b"")
        unlist = Index(_inbox(route), key, None)
        if state != "posted" or until < store.now():
            await store.commit([unlist])
            continue
        with contextlib.suppress(Conflict):
            await store.commit([Expect(key, version_of(entry)), _letter(ctx, key, "taken"), unlist])
            ctx.background.spawn(_answer(ctx, key, ask(parse(line))))
    await store.wait(_bell(route), version_of(bell), _LOOK_AGAIN)


async def _answer(ctx: Context, key: str, asking: Awaitable[Response]) -> None:
    state, body = "answered", b""
    try:
        with contextlib.closing(await asking) as response:
            while piece := await response.read():
                body += piece
    except (NotSent, Broken) as error:
        state, body = "unsent" if isinstance(error, NotSent) else "broken", str(error).encode()
    await ctx.background.persist(lambda: ctx.store.commit([_letter(ctx, key, state, body)]))
