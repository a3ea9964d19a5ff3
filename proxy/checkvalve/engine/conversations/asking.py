"""Reads a request to a model. Whatever goes wrong here, the request passes as it came."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator
from dataclasses import dataclass

from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Bounds, Request
from checkvalve.engine.context import Context
from checkvalve.engine.conversations import brief, origins, outcomes, stored, threads
from checkvalve.engine.conversations.stored import Sender, Turn
from checkvalve.store.base import Op
from checkvalve.wire.compression import decompress, too_large
from checkvalve.wire.jsontext import parse_json
from checkvalve.wire.transcripts.base import Format, Transcript, reading
from checkvalve.wire.transcripts.formats import own_names

_LARGE = 256 * 1024  # a smaller one is read in less time than a thread would cost


@dataclass
class Asked:
    """A request that has been read, and the turn that its reply will complete."""

    form: Format
    sender: Sender
    transcript: Transcript
    names: list[str]
    turn: Turn
    parent: Turn | None
    closing: asyncio.Task[object] | None  # of the parent's proposals, beside the model's work


class _Again:
    """A body that streams on as if it had not been read, so that no event quotes it."""

    def __init__(self, start: bytes, rest: AsyncIterator[bytes] | None = None) -> None:
        self._start, self._rest = start, rest

    async def __aiter__(self) -> AsyncIterator[bytes]:
        yield self._start
        while self._rest and (piece := await anext(self._rest, None)) is not None:
            yield piece


async def copy_body(request: Request, bounds: Bounds) -> bytes | None:
    """None if it is too large."""
    given: bytes | AsyncIterable[bytes] = request.body
    pieces, held = aiter(_Again(given) if isinstance(given, bytes) else given), bytearray()
    if isinstance(given, bytes):
        request.headers["Content-Length"] = str(len(given))
    while len(held) <= bounds.size and (piece := await anext(pieces, None)) is not None:
        held += piece
    body, is_whole = bytes(held), len(held) <= bounds.size
    request.body = _Again(body, None if is_whole else pieces)
    return body if is_whole else None


def _read(form: Format, request: Request, body: bytes, bounds: Bounds) -> tuple[bytes, Transcript]:
    body = decompress(body, request.headers, bounds.size)
    data = parse_json(body.decode(errors="replace"), bounds.depth, bounds.values)
    with reading(form, "request"):
        return body, form.transcript(data)


async def ask(
    ctx: Context, sender: Sender, call_id: str, form: Format, request: Request, body: bytes | None
) -> Asked:
    """Under `--brief`, puts the notes into the request. Raises Unreadable or StoreError."""
    if body is None:
        raise too_large(ctx.bounds.size)
    is_large = len(body) > _LARGE or "Content-Encoding" in request.headers
    body, transcript = await ctx.background.compute(
        is_large, _read, form, request, body, ctx.bounds
    )
    names = own_names(request.headers, transcript)
    with reading(form, "request"):
        turn, parent, is_answer, invented = await threads.find(
            ctx, sender, call_id, transcript, names
        )
    ops: list[Op] = []
    came = await outcomes.of_turn(ctx, parent) if parent and is_answer else {}
    if parent and is_answer:
        ops += [threads.marked(mark, parent, None) for mark in invented]
        slots = range(len(parent.proposals))
        done = [name for name, outcome in came.items() if not outcome.is_ambiguous]
        for name in (*(stored.open_key(parent.id, slot) for slot in slots), *done):
            ops += stored.unlisted(sender.open_index, name)
        ops += await outcomes.beliefs_shown(ctx, parent, came.values(), transcript)
    if origins.are_asked(ctx.policy):
        with reading(form, "request"):
            ops += await origins.keep(ctx, sender, turn, parent, transcript, is_large=is_large)
    if ctx.dividing.brief:
        turn.told, notes = await brief.notes(ctx, parent, came.values(), transcript)
        if notes:
            _rewrite(form, request, body, notes)
    closing = ctx.background.spawn(ctx.store.commit(ops)) if ops else None
    return Asked(form, sender, transcript, names, turn, parent, closing)


def _rewrite(form: Format, request: Request, body: bytes, notes: list[tuple[int, str]]) -> None:
    try:
        with reading(form, "request"):
            body = form.with_notes(body, notes)
    except Unreadable as error:
        raise Unreadable(f"The notes could not be added. {error}") from None
    request.body = body if isinstance(request.body, bytes) else _Again(body)
    request.headers.popall("Content-Encoding", None)
    request.headers["Content-Length"] = str(len(body))
