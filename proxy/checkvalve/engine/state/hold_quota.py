"""Bounds what one agent's holds take up in the store, so that it cannot fill it for everyone."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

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
    """An agent's holds as last counted, with this process's since; and those on their way."""

    count: int = 0
    size: int = 0
    counted_at: float = 0.0
    coming: int = 0
    coming_size: int = 0

    def excess(self, bounds: Bounds) -> str:
        if self.count + self.coming > bounds.holds:
            return f"{bounds.holds} calls; --max-holds"
        if self.size + self.coming_size > bounds.held_size:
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
        for idle in [n for n, u in self.items() if not u.coming and now - u.counted_at > 60]:
            del self[idle]
        use = self.setdefault(record.agent, _Use())
        use.coming, use.coming_size = use.coming + 1, use.coming_size + size
        listed = Index(keys.holds(record.agent), record.id, size)
        try:
            if use.excess(bounds) or now - use.counted_at > _RECOUNT_EVERY:
                await _recount(store, bounds, claim, use)
            if excess := use.excess(bounds):
                reason = f"It needs a review, and this agent's holds are at their limit of {excess}"
                raise Refusal(Verdict.UNAVAILABLE, f"{reason} raises it.")
            claim.expects = [*claim.expects, listed]
            yield
            use.count, use.size = use.count + 1, use.size + size
        finally:
            claim.expects = [op for op in claim.expects if op is not listed]
            use.coming, use.coming_size = use.coming - 1, use.coming_size - size


async def _recount(store: Store, bounds: Bounds, claim: Claim, use: _Use) -> None:
    index = keys.holds(claim.record.agent)
    sizes = dict(await store.members(index, limit=2**31))
    use.count, use.size, use.counted_at = len(sizes), int(sum(sizes.values())), store.now()
    if use.excess(bounds):  # a released replica ends a hold without taking it off the index
        largest = list(sizes)[-_CHECKED_AT_ONCE:]
        records = zip(largest, await claim.ledger.get_many(largest), strict=True)
        if ended := [name for name, record in records if not record or record.state not in OPEN]:
            await store.commit([Index(index, name, None) for name in ended])
            use.count -= len(ended)
            use.size -= int(sum(sizes[name] for name in ended))
