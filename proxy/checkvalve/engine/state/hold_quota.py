"""Bounds what one agent's holds take up in the store, so that it cannot fill it for everyone."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from checkvalve.core.http import Bounds, Request
from checkvalve.core.lifecycle import OPEN
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine.state import keys
from checkvalve.engine.state.claims import Claim
from checkvalve.store.base import Index, Store

_RECOUNT_EVERY = 1.0
_CHECKED_AT_ONCE = 100


@dataclass
class _Use:
    """The sizes of an agent's holds, by call. One that is just being stored can be in both."""

    held: dict[str, int] = field(default_factory=dict)  # as last counted, and this process's since
    coming: dict[str, int] = field(default_factory=dict)
    counted_at: float = 0.0
    asked_at: float = 0.0

    def excess(self, bounds: Bounds, size: int) -> str:
        """The limit that one more hold of this size would pass."""
        unlisted = [each for name, each in self.coming.items() if name not in self.held]
        if len(self.held) + len(unlisted) >= bounds.holds:
            return f"{bounds.holds} calls; --max-holds"
        if sum(self.held.values()) + sum(unlisted) + size > bounds.held_size:
            return f"{bounds.held_size} bytes; --max-held"
        return ""


class HoldQuota(dict[str, _Use]):
    """By agent. Replicas that hold at the same moment can each pass it by a second's worth."""

    @contextlib.asynccontextmanager
    async def place(
        self, store: Store, bounds: Bounds, claim: Claim, request: Request
    ) -> AsyncIterator[None]:
        """Around the commit of a hold. Raises a Refusal if there is no room."""
        record, now = claim.record, store.now()
        if record.expires_at:  # it is held again, and has its place
            yield
            return
        size = len(request.target) + sum(map(len, request.headers.values()))
        size += len(request.body) if isinstance(request.body, bytes) else 0
        for idle in [n for n, u in self.items() if not u.coming and now - u.asked_at > 60]:
            del self[idle]
        use = self.setdefault(record.agent, _Use())
        use.asked_at = now
        if use.excess(bounds, size) or now - use.counted_at > _RECOUNT_EVERY:
            await _recount(store, bounds, claim, use, size)
        if excess := use.excess(bounds, size):
            reason = f"It needs a review, and this agent's holds are at their limit of {excess}"
            raise Refusal(Verdict.UNAVAILABLE, f"{reason} raises it.")
        listed = Index(keys.holds(record.agent), record.id, size)
        use.coming[record.id], claim.expects = size, [*claim.expects, listed]
        try:
            yield
            use.held[record.id] = size
        finally:
            claim.expects = [op for op in claim.expects if op is not listed]
            use.coming.pop(record.id, None)


async def _recount(store: Store, bounds: Bounds, claim: Claim, use: _Use, size: int) -> None:
    index, known = keys.holds(claim.record.agent), set(use.held)
    sizes = {name: int(score) for name, score in await store.members(index, limit=2**31)}
    meanwhile = {name: each for name, each in use.held.items() if name not in known}
    use.held, use.counted_at = sizes | meanwhile, store.now()
    if use.excess(bounds, size):  # a released replica ends a hold without taking it off the index
        largest = list(sizes)[-_CHECKED_AT_ONCE:]
        records = zip(largest, await claim.ledger.get_many(largest), strict=True)
        if ended := [name for name, record in records if not record or record.state not in OPEN]:
            await store.commit([Index(index, name, None) for name in ended])
            for name in ended:
                use.held.pop(name, None)
