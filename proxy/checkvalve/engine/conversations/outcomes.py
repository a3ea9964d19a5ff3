"""What came of a proposal's calls: stored before each reply leaves, and read at the next turn."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from msgspec.structs import replace as changed

from checkvalve.core.errors import StoreError, Unreadable
from checkvalve.core.http import CALL_HEADER, VERDICT_HEADER, Reply
from checkvalve.core.links import Link
from checkvalve.core.verdicts import Refusal
from checkvalve.engine.context import Context
from checkvalve.engine.conversations import fitting, stored
from checkvalve.engine.conversations.stored import Outcome, Sender, Turn
from checkvalve.engine.guards import beliefs
from checkvalve.engine.observing import Observed
from checkvalve.engine.ports import Client
from checkvalve.engine.stages import Matched
from checkvalve.engine.state.beliefs import Beliefs, Sight, StoredBelief
from checkvalve.masking.masker import scalars
from checkvalve.store.base import Op
from checkvalve.wire.transcripts.base import Transcript

_LARGEST_REPLY = 256 * 1024
_MOST_SIGHTS = 100
_MOST_CALLS = 500


class Reporter(Observed):
    """The client of a call that fits a proposal."""

    def __init__(
        self, ctx: Context, matched: Matched, sender: Sender, link: Link, client: Client
    ) -> None:
        super().__init__(client)
        self._ctx, self._matched, self._sender, self._link = ctx, matched, sender, link
        self._body = bytearray()
        self.refusal: Refusal | None = None  # if that is what is sent

    async def send(self, reply: Reply) -> bool:
        await self._store(reply)
        return await super().send(reply)

    async def begin(self, head: Reply) -> None:
        self._head = head
        await super().begin(head)

    async def write(self, piece: bytes) -> bool:
        self._body += piece if len(self._body) <= _LARGEST_REPLY else b""
        return await super().write(piece)

    async def end(self, piece: bytes) -> bool:
        await self._store(replace(self._head, body=bytes(self._body) + piece))
        return await super().end(piece)

    async def _store(self, reply: Reply) -> None:
        ctx, matched, link, call = self._ctx, self._matched, self._link, self._matched.call
        outcome = Outcome(
            reply.headers.get(CALL_HEADER, call.id),
            call.fingerprint,
            str(call.operation or f"{call.method} {matched.redactor.url(call.path)}")[:200],
            reply.headers.get(VERDICT_HEADER, ""),
            {fit.turn: fit.slots for fit in link.fits},
            link.is_ambiguous,
            matched.is_write,
            self.refusal.reason if self.refusal else "",
        )
        if not self.refusal and len(reply.body) <= _LARGEST_REPLY:
            with contextlib.suppress(Unreadable):
                outcome.learnt = fitting.ids_in(matched.answer(ctx, reply).body)
        if link.is_ambiguous or ctx.dividing.brief:
            outcome.sights = matched.sights[:_MOST_SIGHTS]
        if not (outcome.learnt or outcome.sights or ctx.dividing.brief):
            return
        key, now = stored.outcome_key(call.id), ctx.store.now()
        ops: list[Op] = [stored.put(ctx, key, outcome)]
        for fit in link.fits:
            ops += stored.listed(stored.calls_index(fit.turn), key, now, stored.KEEP)
        if outcome.learnt:
            # No one turn's end removes an ambiguous call's entry, so that must not stay for long.
            lasts = stored.SWEEP_EVERY if link.is_ambiguous else stored.OPEN_FOR
            ops += stored.listed(self._sender.open_index, key, now, lasts)
        with contextlib.suppress(StoreError):
            await ctx.store.commit(ops)


async def of_turn(ctx: Context, turn: Turn) -> dict[str, Outcome]:
    """By key, the oldest first."""
    if not turn.proposals:
        return {}
    listed = await ctx.store.members(stored.calls_index(turn.id), limit=_MOST_CALLS)
    return await stored.load(ctx, [name for name, _ in reversed(listed)], Outcome)


def result_text(turn: Turn, outcome: Outcome, transcript: Transcript) -> str:
    """What the model is told of the proposals that a call fitted."""
    ids = {turn.proposals[slot] for slot in outcome.slots[turn.id]}
    results = [entry for entry in transcript.news if entry.role == "result"]
    return "\n".join(entry.text for entry in results if entry.id in ids or "" in ids)


def _shows(text: str, belief: StoredBelief, other: StoredBelief | None) -> bool:
    """Whether the text has each watched value by which the belief differs from the other."""
    old: dict[str, Any] = (other and other.watched) or {}
    new = [value for name, value in (belief.watched or {}).items() if old.get(name) != value]
    words = list(scalars(new))
    is_same = other is not None and other.watched == belief.watched
    return is_same or (
        bool(words) and all(re.search(rf"(?<!\w){re.escape(w)}(?!\w)", text) for w in words)
    )


async def beliefs_shown(
    ctx: Context, turn: Turn, outcomes: Iterable[Outcome], transcript: Transcript
) -> list[Op]:
    """An ambiguous call gives a belief only now, and moves one only if the result shows why."""
    offers = defaultdict[str, list[tuple[Sight, str]]](list)
    for outcome in (each for each in outcomes if each.is_ambiguous):
        text = result_text(turn, outcome, transcript)
        for sight in outcome.sights:
            for key in sight.keys.get(turn.id, ()):
                offers[key].append((sight, text))
    held, taken = await beliefs.read(ctx, list(offers)), Beliefs()
    for key, offered in offers.items():
        offered.sort(key=lambda offer: offer[0].belief.seen_at)
        before = held[key].at(turn.place) if key in held else None
        first = before or (None if offered[0][0].must_read else offered[0][0].belief)
        shown = (s.belief for s, text in reversed(offered) if _shows(text, s.belief, first))
        belief = next(shown, first)
        if belief and (before is None or belief.seen_at > before.seen_at):
            taken[key] = changed(belief, point=turn.place.point).after(held.get(key))
    return beliefs.puts(ctx, taken)
