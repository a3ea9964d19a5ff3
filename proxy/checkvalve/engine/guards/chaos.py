"""Loses some replies to a run's writes on purpose, to show what its agent does then."""

from checkvalve.core.errors import StoreError
from checkvalve.core.http import CALL_HEADER, VERDICT_HEADER, Reply, media_type
from checkvalve.core.ids import digest
from checkvalve.core.lifecycle import State
from checkvalve.core.verdicts import Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.observing import Observed
from checkvalve.engine.ports import Client
from checkvalve.engine.stages import Guard, Matched
from checkvalve.engine.state import keys
from checkvalve.engine.state.runs import CHAOS_LABEL, labels_in, lineage
from checkvalve.store.base import Conflict, Expect, Put


def _keys(matched: Matched) -> list[str]:
    return list(map(keys.labels, lineage(matched.call.run)))


def wrap(ctx: Context, matched: Matched, client: Client) -> Client:
    label = labels_in(map(matched.stored.get, _keys(matched))).get(CHAOS_LABEL)
    return _Lossy(ctx, matched, client, label) if label and matched.call.fingerprint else client


class _Lossy(Observed):
    """Cuts the connection in place of a reply's end, by which time its outcome is on record.

    The run's label is the rate. Any words after it name the trial: under a new name, writes that
    have lost a reply before can lose one again.
    """

    def __init__(self, ctx: Context, matched: Matched, client: Client, label: str) -> None:
        super().__init__(client)
        self._ctx, self._call, self._label = ctx, matched.call, label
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
        store, call, label = self._ctx.store, self._call, self._label
        try:
            rate = float(label.partition(" ")[0])
        except ValueError:
            return False
        first = f"chaos:{digest(call.run, label)}"
        this = f"{first}:{call.fingerprint}"
        is_drawn = int(call.fingerprint[:4], 16) < rate * 16**4
        if not is_drawn and (await store.read([first]))[0]:
            return False
        record = await self._ctx.ledger.get(call_id)
        if record is None or record.state is not State.APPLIED:
            return False
        drawn = [Put(key, b"", self._ctx.keep) for key in (first, this)]
        event = record.log(record.event("reply_dropped", store.now()))
        await store.commit([Expect(this if is_drawn else first, None), *drawn, event])
        return True


GUARD = Guard(lambda policy, api, action, effect: effect == "write", keys=_keys)
