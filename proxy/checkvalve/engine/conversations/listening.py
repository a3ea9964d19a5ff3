"""Reads a model's reply on its way to the agent.

Some clients start a tool as soon as its part of a stream ends. So the piece that completes a
proposal waits until that is stored. Other pieces pass at once.
"""

import asyncio
import contextlib
from dataclasses import replace

from checkvalve.core.errors import StoreError, Unreadable
from checkvalve.core.http import Reply
from checkvalve.core.links import Cause, Proposed
from checkvalve.core.values import with_exact_numbers
from checkvalve.engine.context import Context
from checkvalve.engine.conversations import fitting, stored, threads
from checkvalve.engine.conversations.asking import Asked
from checkvalve.engine.observing import Observed
from checkvalve.engine.ports import Client
from checkvalve.engine.stages import Matched
from checkvalve.engine.state.records import Record
from checkvalve.policy.redactor import Redactor
from checkvalve.store.base import Conflict, Op, Put, unchanged
from checkvalve.wire.transcripts.base import Proposal, Reader, reading
from checkvalve.wire.transcripts.replies import Incoming

UNREADABLE = "unreadable"  # an event's kind


def say_unreadable(ctx: Context, matched: Matched, record: Record, error: Exception) -> None:
    reason = matched.redactor.text(f"The conversation was not followed. {error}")
    event = record.event(UNREADABLE, ctx.store.now(), reason)
    ctx.background.spawn(ctx.store.commit([record.log(event)]))


def cause_of(ctx: Context, turn: stored.Turn, text: str, proposal: Proposal) -> Cause:
    redactor = Redactor(ctx.policy, more={"args": proposal.args})
    texts = (redactor.fields(t, clip=False) for t in (turn.user, stored.clipped(text)))
    user, said = map(redactor.text, texts)
    shown = redactor.fields(with_exact_numbers(proposal.args), parent="args")
    return Cause(user, said, Proposed(proposal.id, proposal.name, shown))


class Listener(Observed):
    """Every byte of the reply goes through `_heard`, which gives what the agent is to get now."""

    def __init__(
        self, ctx: Context, matched: Matched, record: Record, asked: Asked, client: Client
    ) -> None:
        super().__init__(client)
        self._ctx, self._matched, self._record, self._asked = ctx, matched, record, asked
        self._head: Reply | None = None  # None once there is nothing more to read
        self._incoming: Incoming | None = None
        self._is_placed = False

    async def send(self, reply: Reply) -> bool:
        self._head = reply
        return await super().send(replace(reply, body=await self._heard(reply.body, is_last=True)))

    async def begin(self, head: Reply) -> None:
        self._head = head
        await super().begin(head)

    async def write(self, piece: bytes) -> bool:
        return await super().write(await self._heard(piece, is_last=False))

    async def end(self, piece: bytes) -> bool:
        return await super().end(await self._heard(piece, is_last=True))

    async def _heard(self, piece: bytes, *, is_last: bool) -> bytes:
        ctx, asked, head = self._ctx, self._asked, self._head
        if head is None or not 200 <= head.status < 300 or not self.connected:
            return piece
        try:
            incoming = self._incoming or Incoming(asked.form, head.headers, ctx.bounds)
            self._incoming, reader = incoming, incoming.reader
            incoming.feed(piece)
            if is_last:
                incoming.end()
            is_over = is_last or reader.is_finished
            if is_over or len(reader.proposals) > len(asked.turn.proposals):
                self._head = None if is_over else head
                with reading(asked.form, "reply"):
                    await self._store(reader, is_over=is_over)
        except Unreadable as error:
            self._head = None
            say_unreadable(ctx, self._matched, self._record, error)
        except StoreError:
            self._head = None
        return piece

    async def _store(self, reader: Reader, *, is_over: bool) -> None:
        ctx, asked = self._ctx, self._asked
        turn, sender, parent = asked.turn, asked.sender, asked.parent
        if asked.closing:
            await asyncio.wait([asked.closing])
        slots = range(len(turn.proposals), len(reader.proposals))
        turn.proposals = [proposal.id for proposal in reader.proposals]
        ids = threads.ids_of(reader.proposals[slots.start :])
        marks = threads.id_marks(ctx, sender, ids + [reader.id, *reader.item_ids] * is_over)
        if is_over:
            entries = asked.transcript.entries
            marks += threads.text_marks(ctx, sender, entries, reader.text, reader.proposals)
        names = [*marks, *([stored.next_key(parent.id)] if parent and not self._is_placed else ())]
        while True:
            found = await ctx.store.read(names)
            ops = unchanged(names, found)
            if parent and not self._is_placed:
                turn.place = parent.place.next(turn.id if found[-1] else "")
                ops.append(Put(names[-1], b"", stored.KEEP))
            ops += [threads.marked(m, turn, was) for m, was in zip(marks, found, strict=False)]
            if asked.names:
                ops.append(threads.marked(threads.name_mark(ctx, sender, asked.names), turn, None))
            ops.append(stored.put(ctx, stored.turn_key(turn.id), turn))
            ops += [op for slot in slots for op in self._opened(reader, slot)]
            with contextlib.suppress(Conflict):
                await ctx.store.commit(ops)
                self._is_placed = True
                return

    def _opened(self, reader: Reader, slot: int) -> list[Op]:
        ctx, turn, sender = self._ctx, self._asked.turn, self._asked.sender
        proposal, key = reader.proposals[slot], stored.open_key(turn.id, slot)
        entry = stored.Open(
            *(turn.id, slot, turn.run, turn.callers_run, turn.believer, turn.place),
            proposal.name,
            list(filter(None, threads.ids_of([proposal]))),
            *fitting.proposed_values(proposal.args),
            fitting.text_value(turn.user),
            sender.request,
            sender.trace,
        )
        proposed = Proposed(proposal.id, proposal.name, proposal.args)
        cause = cause_of(ctx, turn, reader.text, proposal)
        return [
            stored.put(ctx, key, entry),
            stored.put(ctx, stored.cause_key(turn.id, slot), cause),
            stored.put(ctx, stored.args_key(turn.id, slot), proposed),
            *stored.listed(sender.open_index, key, ctx.store.now(), stored.OPEN_FOR),
        ]
