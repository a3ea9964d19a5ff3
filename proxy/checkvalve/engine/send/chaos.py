"""Loses some replies to a run's writes on purpose, to show what its agent does then."""

from checkvalve.core.errors import StoreError
from checkvalve.core.http import CALL_HEADER, VERDICT_HEADER, Reply, media_type
from checkvalve.core.ids import digest
from checkvalve.core.lifecycle import State
from checkvalve.core.verdicts import Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.observing import Observed
from checkvalve.engine.ports import Client
from checkvalve.engine.turn import Turn
from checkvalve.eventlog import events
from checkvalve.store.base import Conflict, Expect, Put


class Lossy(Observed):
    """Cuts the connection in place of a reply's end, by which time its outcome is on record.

    The run's label is the rate. Any words after it name the trial: under a new name, writes that
    have lost a reply before can lose one again.
    """

    def __init__(self, context: Context, turn: Turn, client: Client) -> None:
        super().__init__(client)
        self._context, self._turn = context, turn
        self._head: Reply | None = None

    async def send(self, reply: Reply) -> bool:
        return not await self._cuts(reply) and await super().send(reply)

    async def begin(self, head: Reply) -> None:
        self._head = head
        await super().begin(head)

    async def end(self, piece: bytes) -> bool:
        assert self._head is not None
        has_all = not piece and media_type(self._head.headers) == "text/event-stream"
        return (has_all or not await self._cuts(self._head)) and await super().end(piece)

    async def _cuts(self, head: Reply) -> bool:
        if head.headers.get(VERDICT_HEADER) != Verdict.ALLOWED or not self.connected:
            return False
        try:
            if not await self._draw(head.headers[CALL_HEADER]):
                return False
        except (Conflict, StoreError):  # an equal write has lost its reply, or we cannot tell
            return False
        self.abort()
        return True

    async def _draw(self, call_id: str) -> bool:
        store, call, label = self._context.store, self._turn.call, self._turn.run.chaos
        try:
            rate = float(label.partition(" ")[0])
        except ValueError:
            return False
        first = f"chaos:{digest(call.run, label)}"
        this = f"{first}:{call.fingerprint}"
        is_drawn = int(call.fingerprint[:4], 16) < rate * 16**4
        if not is_drawn and (await store.read([first]))[0]:
            return False
        record = await self._context.ledger.get(call_id)
        if record is None or record.state is not State.APPLIED:
            return False
        marks = [Put(key, b"", self._context.keep) for key in (first, this)]
        event = events.append("reply_dropped", record, store.now())
        await store.commit([Expect(this if is_drawn else first, None), *marks, event])
        return True
