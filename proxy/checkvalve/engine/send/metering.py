"""Reads a model's name and what a call has used from an event stream, as it passes."""

import contextlib
import zlib

from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Reply, media_type
from checkvalve.engine.context import Context
from checkvalve.engine.guards.reply_checks import Results
from checkvalve.engine.turn import Turn
from checkvalve.eventlog import events
from checkvalve.store.base import Conflict, Expect, Op, Put
from checkvalve.wire.compression import encodings
from checkvalve.wire.jsontext import parse_json
from checkvalve.wire.protocols.base import Answer
from checkvalve.wire.protocols.sse import EventReader


class Meter:
    """What an event says is stored before the agent has that event."""

    def __init__(self, context: Context, results: Results, turn: Turn, head: Reply) -> None:
        self._context, self._results, self._turn, self._head = context, results, turn, head
        self._reader = EventReader()
        self._noted: dict[str, float] = {}
        self._commits = 0
        zipped = encodings(head.headers) in (["gzip"], ["deflate"])
        self._inflate = zlib.decompressobj(32 + zlib.MAX_WBITS) if zipped else None

    @staticmethod
    def wanted(turn: Turn, head: Reply) -> bool:
        is_stream = media_type(head.headers) == "text/event-stream"
        return turn.action.observes_reply and is_stream and 200 <= head.status < 300

    async def feed(self, piece: bytes) -> None:
        assert self._turn.decision is not None
        ops: list[Op] = []
        with contextlib.suppress(zlib.error):
            bounds = self._context.bounds
            text = self._inflate.decompress(piece, bounds.size) if self._inflate else piece
            for data in self._reader.feed(text):
                with contextlib.suppress(Unreadable):
                    body = parse_json(data.decode(errors="replace"), bounds.depth)
                    response = Answer(self._head, body).scope()
                    scopes = [{**scope, **response} for scope in self._turn.decision.scopes]
                    ops += self._results.observe(self._turn, scopes, self._noted, lenient=True)
        if ops:
            self._commits += 1
            await commit_once(self._context, f"{self._turn.call.id}:{self._commits}", ops)

    async def close(self) -> None:
        """The agent has the stream by now, so what it did not say can only be put on record."""
        turn = self._turn
        assert turn.decision is not None
        ops: list[Op] = []
        if turn.action.model and "model" not in self._noted:
            ops += self._results.served_by(turn, None)
        after = [share for share in turn.decision.shares if share.amount is None]
        if missed := [share.limit for share in after if not self._noted.get(share.counter)]:
            now = self._context.store.now()
            ops.append(events.append("unmetered", turn.record, now, {"limits": missed}))
        if ops:
            await commit_once(self._context, f"{turn.call.id}:end", ops)


async def commit_once(context: Context, name: str, ops: list[Op]) -> None:
    """Goes on in the background through an outage, and counts once even if an answer is lost."""
    key = f"once:{name}"

    async def commit() -> None:
        with contextlib.suppress(Conflict):
            await context.store.commit([Expect(key, None), Put(key, b"", 3600), *ops])

    await context.background.persist(commit)
