"""Stops the wait for a write that its agent has cancelled, as a server need not answer one."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator

from checkvalve.engine.context import Context
from checkvalve.engine.ports import Client
from checkvalve.engine.stages import Committed, Matched

GiveUp = Callable[[], bool] | None

_RETRY_GRACE = 2.0  # for the retry that shows a hang-up to have been a broken connection


class Followed(Counter[str]):
    """The calls in flight that a retry is waiting for."""


class _CancelledAt(dict[str, float]):
    """For each call in flight that a message can cancel."""


def note(ctx: Context, matched: Matched) -> None:
    cancelled_at = ctx.local(_CancelledAt)
    for name in () if matched.problem else matched.message.cancels:
        if (key := f"{matched.call.identity} {name}") in cancelled_at:
            cancelled_at[key] = ctx.store.now()


def _is_cut_off(ctx: Context, read: Committed) -> bool:
    """At a stop, a stream that only waits for news goes first: it may never end."""
    if not ctx.background.ends_streams:
        return False
    request = read.call.request
    waits_for_news = read.is_protocol_only or (
        request.method == "GET" and "text/event-stream" in request.headers.get("Accept", "")
    )
    return ctx.background.ends_reads or (waits_for_news and not read.action.observes_reply)


@contextlib.contextmanager
def watching(ctx: Context, sent: Committed, client: Client) -> Iterator[GiveUp]:
    """A write goes on when its agent hangs up, unless that is how its protocol cancels."""
    if not sent.is_tracked:
        yield None if sent.is_write else lambda: not client.connected or _is_cut_off(ctx, sent)
        return
    cancelled_at = ctx.local(_CancelledAt)
    names = [f"{sent.call.identity} {name}" for name in sent.message.names]
    by_hanging_up = sent.message.hanging_up_cancels and client.connected
    last_wanted = ctx.store.now()

    def is_cancelled() -> bool:
        nonlocal last_wanted
        if not by_hanging_up or client.connected or sent.call.id in ctx.local(Followed):
            last_wanted = ctx.store.now()
        by_message = max(cancelled_at.get(name, math.inf) for name in names)
        return ctx.store.now() - min(last_wanted, by_message) > _RETRY_GRACE

    cancelled_at.update(dict.fromkeys(names, math.inf))
    try:
        yield is_cancelled if names else None
    finally:
        for name in names:
            cancelled_at.pop(name, None)
