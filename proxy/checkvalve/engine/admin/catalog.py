"""Pages of the queue, at a cost that does not grow with it.

The catalog is an index in memory, from each term to its items in order of age. It is filled at its
first use, and from then on follows the feed. It only says which items a page has: those are read
from the store each time. Now and then it is compared with the queue, for the changes that have no
entry in the feed, such as those made by an older replica.
"""

import asyncio
import bisect
from collections.abc import Iterable

from checkvalve.engine.admin import workflows
from checkvalve.engine.admin.filters import Terms, terms_of
from checkvalve.engine.admin.items import items_of
from checkvalve.engine.admin.views import Item, Page
from checkvalve.engine.context import Context
from checkvalve.engine.state import items, keys

_Place = tuple[float, str]  # when the item was made, and its id
_EVERY_ITEM = ""  # a term
_COMPARE_EVERY = 10.0
_BATCH = 200  # calls wait while one is read


class Catalog:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._items: dict[str, tuple[_Place, Terms]] = {}
        self._by_term: dict[str, list[_Place]] = {}
        self._machines: dict[str, str] = {}  # the names of those that are overdue, by item
        self._policy = ""  # what is masked, and so what can be found, depends on it
        self._read_up_to: str | None = None
        self._compared_at = 0.0
        self._busy = asyncio.Lock()

    async def page(self, terms: Terms, offset: int, limit: int, around: str = "") -> Page:
        """With `around`, the page that has this item, if it matches."""
        async with self._busy:
            await self._catch_up()
            while True:
                places = self._matching(terms)
                if (known := self._items.get(around)) and terms <= known[1]:
                    offset = bisect.bisect_left(places, known[0]) // limit * limit
                ids = [item_id for _, item_id in places[offset : offset + limit]]
                found = await self._read(ids)
                if all(name in found and terms <= self._items[name][1] for name in ids):
                    listed = [found[name] for name in ids]
                    return Page(listed, offset, len(places), len(self._items))

    def _matching(self, terms: Terms) -> list[_Place]:
        rarest = min((self._by_term.get(term, []) for term in terms or [_EVERY_ITEM]), key=len)
        if len(terms) <= 1:
            return rarest
        return [place for place in rarest if terms <= self._items[place[1]][1]]

    async def _catch_up(self) -> None:
        ctx, store = self._ctx, self._ctx.store
        if self._policy != ctx.policy.hash:
            newest = await store.log(tag=items.FEED, newest_first=True, limit=1)
            self._read_up_to = newest[0].position if newest else None
            self._items, self._by_term = {}, {}
            await self._compare()
            self._policy = ctx.policy.hash
        async for changes in items.feed(store, self._read_up_to):
            ids = [change.call for change in changes if change.call]
            ids += self._deadlines(change.machine for change in changes if change.machine)
            for run in (change.run for change in changes if change.run):
                ids += [item_id for _, item_id in self._by_term.get(f"run:{run}", ())]
            await self._read(list(dict.fromkeys(ids)))
            self._read_up_to = changes[-1].position
        if store.now() - self._compared_at > _COMPARE_EVERY:
            await self._compare()

    def _deadlines(self, machines: Iterable[str]) -> list[str]:
        named = {workflows.item_id(name): name for name in machines}
        self._machines |= named
        return list(named)

    async def _compare(self) -> None:
        store = self._ctx.store
        calls, overdue = [await store.members(n, limit=2**31) for n in (keys.QUEUE, keys.OVERDUE)]
        ids = dict.fromkeys([*(c for c, _ in calls), *self._deadlines(m for m, _ in overdue)])
        gone = [name for name in self._items if name not in ids]
        await self._read([*gone, *(name for name in ids if name not in self._items)])
        self._compared_at = store.now()

    async def _read(self, ids: list[str]) -> dict[str, Item]:
        """Those that are open. It files each as it is now, and drops the others."""
        ctx, found = self._ctx, dict[str, Item]()
        for start in range(0, len(ids), _BATCH):
            batch = ids[start : start + _BATCH]
            machines = [self._machines[name] for name in batch if name in self._machines]
            records = [r for r in await ctx.ledger.get_many(batch) if r and r.is_queued]
            read = [*await items_of(ctx, records), *await workflows.overdue_among(ctx, machines)]
            found |= {item.id: item for item in read}
            for name in batch:
                self._file(name, found.get(name))
            await asyncio.sleep(0)
        return found

    def _file(self, item_id: str, item: Item | None) -> None:
        new = ((item.created_at, item_id), terms_of(item) | {_EVERY_ITEM}) if item else None
        if new is None:
            self._machines.pop(item_id, None)
        if (old := self._items.get(item_id)) == new:
            return
        if old:
            del self._items[item_id]
            for term in old[1]:
                places = self._by_term[term]
                del places[bisect.bisect_left(places, old[0])]
                if not places:
                    del self._by_term[term]
        if new:
            self._items[item_id] = new
            for term in new[1]:
                bisect.insort(self._by_term.setdefault(term, []), new[0])
