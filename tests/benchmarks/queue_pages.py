"""What a page of the queue costs with 10,000 open items, as a ratio to its cost with 100.

python -m tests.benchmarks.queue_pages
"""

import asyncio
import statistics
import tempfile
import time
from pathlib import Path

from checkvalve.core.http import Bounds
from checkvalve.core.lifecycle import State
from checkvalve.engine.admin.catalog import Catalog
from checkvalve.engine.admin.filters import wanted
from checkvalve.engine.context import Context
from checkvalve.engine.state.records import Record
from checkvalve.store.sqlite import SqliteStore
from checkvalve.store.vault import Vault
from tests.support.in_process import policy_of

PAGE = 20  # which each search can fill from 100 items
SEARCHES = ("", "agent:bot-1", "agent:bot-1 refund person")


async def hold(ctx, n):
    who = f"c_{n:016x}", State.HELD, "shop", f"bot-{n % 5}", f"run-{n % 50}"
    record = Record(*who, "POST", "http://127.0.0.1:9/refunds", time.time(), 86400, "refund")
    record.args, record.reason = {"charge": f"ch_{n}", "amount": n}, "It needs a person."
    tx = ctx.ledger.begin(record)
    tx.before = Record(who[0], State.CLAIMED, *who[2:], "POST", "", 0, 0)
    await ctx.ledger.commit(tx)


async def measure(path, count):
    store = SqliteStore(path, 86400)
    await store.open()
    ctx = Context(policy_of("http://127.0.0.1:9", ""), store, Vault("k" * 16), None, Bounds())
    await asyncio.gather(*(hold(ctx, n) for n in range(count)))
    catalog = Catalog(ctx)

    async def seconds(search):
        terms, started = wanted([("search", search)] if search else []), time.perf_counter()
        assert len((await catalog.page(terms, 0, PAGE)).items) == PAGE
        return time.perf_counter() - started

    first = await seconds("")
    medians = [statistics.median([await seconds(s) for _ in range(50)]) for s in SEARCHES]
    await store.close()
    return first, medians


async def main():
    with tempfile.TemporaryDirectory() as folder:
        (_, few), (first, many) = [await measure(Path(folder, str(n)), n) for n in (100, 10_000)]
    for search, small, large in zip(SEARCHES, few, many, strict=True):
        print(f"{search or 'no filter':28}{large / small:5.2f} times  ({large * 1000:.1f} ms)")
    print(f"the first page, which reads all 10,000: {first:.1f} s")


if __name__ == "__main__":
    asyncio.run(main())
