"""Reads the log in order, a page at a time."""

import asyncio
import heapq
import json
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from checkvalve.core.call import Caller
from checkvalve.core.errors import CheckvalveError, NotFound, Unreadable
from checkvalve.engine.state.runs import family
from checkvalve.eventlog.events import Event, from_json
from checkvalve.store.base import FORMAT, Logged, Store, position_order

_PAGE = 200  # an event may have 256 KiB
_SMALLEST_PAGE = 10


def parse(entry: Logged) -> Event:
    return from_json(exported(entry))


def exported(entry: Logged) -> Any:
    """An event's JSON as it was written, with its position in place of its signature."""
    try:
        event = json.loads(entry.value)
        known = event["format"] <= FORMAT and event["at"] >= 0 and event["kind"]
    except (ValueError, KeyError, TypeError):
        raise CheckvalveError(
            f"the event at {entry.position} is damaged; run `checkvalve log verify`"
        ) from None
    if not known:
        raise CheckvalveError("the log was written by a newer version; upgrade Checkvalve")
    event.pop("sig", None)
    return {**event, "position": entry.position}


async def entries(
    store: Store, tag: str | None = None, beyond: str | None = None, page_size: int = _PAGE
) -> AsyncGenerator[Logged, None]:
    while page := await store.log(tag=tag, beyond=beyond, limit=page_size):
        for entry in page:
            yield entry
        beyond = page[-1].position
        await asyncio.sleep(0)  # SQLite answers without a pause, and calls must go on


async def merged(
    store: Store, tags: Sequence[str], beyond: str | None = None
) -> AsyncGenerator[Logged, None]:
    """The entries of several tags, in the log's order."""
    page_size = max(_SMALLEST_PAGE, _PAGE // len(tags))
    streams = [entries(store, tag, beyond, page_size) for tag in tags]
    heads: list[tuple[tuple[int, ...], int, Logged]] = []

    async def advance(number: int) -> None:
        if entry := await anext(streams[number], None):
            heapq.heappush(heads, (position_order(entry.position), number, entry))

    for number in range(len(streams)):
        await advance(number)
    while heads:
        _, number, entry = heapq.heappop(heads)
        yield entry
        await advance(number)


async def known_family(store: Store, run: str) -> list[str]:
    try:
        Caller(run=run).check()  # other tags are no runs
        runs = await family(store, run)
    except Unreadable:
        runs = []
    for name in runs:
        if await store.log(tag=name, limit=1):
            return runs
    raise NotFound(f"the log has no run {run}; `checkvalve runs list` shows the runs")


async def pages(
    store: Store, run: str | None = None, since: float | None = None, until: float | None = None
) -> AsyncGenerator[list[Any], None]:
    """Events as exported, oldest first, without those that come meanwhile. A page may be empty."""
    beyond = None if since is None else await store.log_before(since)
    stream = (
        entries(store, None, beyond)
        if run is None
        else merged(store, await known_family(store, run), beyond)
    )
    newest = await store.log(newest_first=True, limit=1)
    end = position_order(newest[0].position) if newest else ()
    page: list[Any] = []
    looked_at = 0
    async for entry in stream:
        if position_order(entry.position) > end:
            break
        event = exported(entry)
        if (since is None or event["at"] >= since) and (until is None or event["at"] < until):
            page.append(event)
        if not (looked_at := (looked_at + 1) % _PAGE):
            yield page
            page = []
    yield page
