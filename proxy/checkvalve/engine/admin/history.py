"""The queue's history: each call that was decided, with what came of it."""

import asyncio
import re
from collections.abc import Sequence

from msgspec.structs import asdict, replace

from checkvalve.core import codec
from checkvalve.core.errors import UsageError
from checkvalve.engine.admin.filters import Terms, terms_of
from checkvalve.engine.admin.items import item_of, items_of
from checkvalve.engine.admin.views import HistoryPage, PastItem
from checkvalve.engine.context import Context
from checkvalve.engine.holds import decisions
from checkvalve.engine.holds.decisions import Decided
from checkvalve.engine.state import items, keys
from checkvalve.engine.state.records import Record
from checkvalve.eventlog.events import OperatorEvent
from checkvalve.policy.redactor import Redactor

_BATCH = 100  # calls wait while one is read
_MOST_SEARCHED = 5000  # for one page, which may then be short and still have a `next`


async def past_items(ctx: Context, ids: Sequence[str]) -> list[PastItem | None]:
    """None for a call that was never in the queue or waived, or that is forgotten."""
    makers = (keys.call, items.past_key, decisions.key, items.error_key, items.exact_key)
    entries = await ctx.store.read([make(call_id) for call_id in ids for make in makers])
    found: list[PastItem | None] = []
    for start in range(0, len(entries), len(makers)):
        live, past, kept, error, exact = entries[start : start + len(makers)]
        record = Record.decode(entry) if (entry := past or live) else None
        if not record or not (kept or items.was_item(record)):
            found.append(None)
            continue
        why = " ".join(record.findings.values())
        decided = codec.decode(kept.value, Decided) if kept else Decided({}, why, {}, [])
        record = replace(record, args=decided.args or record.args)
        redactor = Redactor(ctx.policy, record.api, more=record.args)
        item = item_of(ctx, record, Redactor(ctx.policy).fields(decided.labels), exact)
        found.append(
            PastItem(
                **asdict(item),
                why=redactor.text(decided.why),
                decisions=[replace(d, note=redactor.text(d.note)) for d in decided.decisions],
                upstream_error=redactor.text(codec.decode(error.value, str)) if error else None,
            )
        )
    return found


async def described(ctx: Context, record: Record) -> PastItem:
    """The call as this record has it, with its decisions so far."""
    (past,) = await past_items(ctx, [record.id])
    (item,) = await items_of(ctx, [record])
    if not past:
        return PastItem(**asdict(item), why="", decisions=[], upstream_error=None)
    if not item.args:  # it has ended
        item = replace(item, args=past.args, subject=past.subject, amount=past.amount)
    return replace(past, **asdict(item))


async def page(ctx: Context, terms: Terms, since: float, beyond: str, limit: int) -> HistoryPage:
    """The latest decision first. `beyond` is the `next` of the page before."""
    found: list[PastItem] = []
    store = ctx.store
    if beyond and not await _is_position(ctx, beyond):
        raise UsageError("after must be the `next` of an earlier page")
    for _ in range(_MOST_SEARCHED // _BATCH):
        batch = await store.log(
            tag=decisions.TAG, beyond=beyond or None, newest_first=True, limit=_BATCH
        )
        if not batch:
            return HistoryPage(found, None)
        made = [codec.decode(entry.value, OperatorEvent) for entry in batch]
        read = await past_items(ctx, [event.call or "" for event in made])
        for entry, event, item in zip(batch, made, read, strict=True):
            if event.at < since:
                return HistoryPage(found, None)
            if item and len(item.decisions) == event.count and terms <= terms_of(item):
                if len(found) == limit:
                    return HistoryPage(found, beyond)
                found.append(item)
            beyond = entry.position
        await asyncio.sleep(0)
    return HistoryPage(found, beyond)


async def _is_position(ctx: Context, text: str) -> bool:
    """Each store has its own form."""
    known = await ctx.store.log_before(0) or ""
    return bool(re.fullmatch("-".join(["[0-9]{1,18}"] * len(known.split("-"))), text))
