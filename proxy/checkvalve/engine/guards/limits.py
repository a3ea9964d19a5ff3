"""The counters behind limits, and the one behind `reground`."""

from checkvalve.core.spine import Share
from checkvalve.engine.context import Context
from checkvalve.engine.state import keys
from checkvalve.engine.turn import Turn
from checkvalve.policy.decide import REGROUND
from checkvalve.store.base import Charge, Store, share_amount

_EVERY_SHARE = 2**31


async def used(store: Store, counter: str, window: float | None) -> float:
    name = keys.counter(counter)
    old = (
        await store.members(name, up_to=store.now() - window, limit=_EVERY_SHARE) if window else []
    )
    (total,) = await store.read([name])
    gone = sum(share_amount(member) for member, _ in old)
    return max(0.0, float(total.value) - gone) if total else 0.0


class Limits:
    def __init__(self, context: Context) -> None:
        self._context = context

    async def load(self, turn: Turn, shares: list[Share]) -> None:
        """The commit checks again, so this only has to be right when nothing races with it."""
        for share in shares:
            window = self._context.policy.limits[share.limit].window
            turn.facts.used[share.counter] = await used(self._context.store, share.counter, window)

    def charges(self, turn: Turn) -> list[Charge]:
        """For the commit. An approval lifts the ceiling that held the call, and it still counts."""
        assert turn.decision is not None
        approved, charges = turn.record.approved, []
        for share in turn.decision.shares:
            if share.amount:
                limit = self._context.policy.limits[share.limit]
                ceiling = None if share.finding in approved else limit.max
                charges.append(self.charge(share, turn.call.id, share.amount, ceiling))
        if turn.api.reground and turn.call.effect == "write" and not turn.decision.overruled:
            ceiling = None if REGROUND in approved else turn.api.reground.after
            name, store = keys.blind_writes(turn.call.run), self._context.store
            charges.append(
                Charge(name, turn.call.id, 1, store.now(), None, ceiling, store.retention)
            )
        return charges

    def charge(
        self, share: Share, payer: str, amount: float, ceiling: float | None = None
    ) -> Charge:
        window = self._context.policy.limits[share.limit].window
        now, ttl = self._context.store.now(), window and window + 60
        return Charge(keys.counter(share.counter), payer, amount, now, window, ceiling, ttl)
