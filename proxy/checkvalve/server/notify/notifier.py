"""Tells a webhook of the queue's items. It reads the store, so that no call has a part in it.

Each notice has a mark in the store. Whoever takes the mark sends the notice, and if that process
dies first, another does once the mark's time is up.
"""

import asyncio
import contextlib
import json
import logging
import time
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

import msgspec

from checkvalve.core.errors import StoreError
from checkvalve.core.lifecycle import State
from checkvalve.core.values import compact
from checkvalve.engine.admin import workflows
from checkvalve.engine.admin.history import past_items
from checkvalve.engine.admin.items import items_of, labels_of
from checkvalve.engine.admin.views import Item
from checkvalve.engine.build import Engine
from checkvalve.engine.ports import Broken, NotSent, Upstream
from checkvalve.engine.state import keys
from checkvalve.engine.state.records import Record
from checkvalve.policy.model import DAY
from checkvalve.server.notify import endings
from checkvalve.server.notify.webhook import Notice, NoticeItem, Outcome, Webhook
from checkvalve.settings import END_NOTICES, OPEN_NOTICES
from checkvalve.store.base import FORMAT, Conflict, Expect, Put, version_of

log = logging.getLogger(__name__)

_LOOK_EVERY = 0.5
_REREAD_PER_SECOND = 200  # of the items that are known already, for a change of state
_BATCH = 20
_TIMEOUT = 10.0
_TAKEN_FOR = 30.0
_LONGEST_PAUSE = 300.0
_LONGEST_WARNING = 3600.0  # of a hold's expiry
_KEEP_MARK = 365 * DAY  # for items that never expire


class _Undelivered(Exception):
    def __init__(self, cause: str, pause: float = 0.0) -> None:
        super().__init__(cause)
        self.pause = pause  # that the receiver asked for


class Notifier:
    def __init__(
        self,
        engine: Engine,
        upstream: Upstream,
        url: str,
        key: bytes,
        types: Collection[str] = OPEN_NOTICES,
        site: str = "",
    ) -> None:
        """`site` is the admin port's URL, as a reviewer's browser reaches it."""
        self._types = {*OPEN_NOTICES, *END_NOTICES} if "all" in types else set(types)
        self._site = site.rstrip("/").removesuffix("/console")
        self._endings = endings.Endings(engine.context, engine.context.vault.name("notices", url))
        self.counts: Counter[str] = Counter(sent=0, failed=0)
        self._context = engine.context
        self._store = engine.context.store
        self._upstream = upstream
        self._webhook = Webhook(url, key)
        self._url = url
        self._read_at: dict[str, float] = {}  # by item
        self._sent: dict[str, set[str]] = {}
        self._problem = ""

    async def run(self) -> None:
        while not self._context.background.draining:
            pause = _LOOK_EVERY
            try:
                pause = max(pause, await self.look())
            except _Undelivered as failure:  # the next item would most likely fail too
                pause = max(1.0, failure.pause)
            except StoreError:
                pass  # the sweep reports it
            except Exception:
                log.exception("notifications failed")
            await asyncio.sleep(pause)

    async def look(self) -> float:
        """Sends what is due. Returns a pause that keeps a long queue from costing much."""
        started = time.monotonic()
        queued = [call for call, _ in await self._store.members(keys.QUEUE, limit=2**31)]
        overdue = await workflows.overdue(self._context)
        self._read_at = {call: self._read_at.get(call, 0.0) for call in queued}
        still_open = {*queued, *(item.id for item in overdue)}
        self._sent = {item: sent for item, sent in self._sent.items() if item in still_open}
        fresh_since = self._store.now() - len(queued) / _REREAD_PER_SECOND
        due = [call for call in queued if self._read_at[call] <= fresh_since]
        pause = min(5.0, 50 * (time.monotonic() - started)) if len(still_open) > 200 else 0.0

        for item in overdue:
            await self._offer(self._notice("item.overdue", item, item.created_at))
        for start in range(0, len(due), _BATCH):
            read = await self._context.ledger.get_many(due[start : start + _BATCH])
            records = [record for record in read if record]
            for record, call in zip(records, await items_of(self._context, records), strict=True):
                self._read_at[record.id] = self._store.now()
                for notice in self._notices(record, call):
                    await self._offer(notice)
        if not self._types.isdisjoint(END_NOTICES):
            await self._tell_endings()
        return pause

    async def _tell_endings(self) -> None:
        untold = await self._endings.untold()
        for start in range(0, len(untold), _BATCH):
            ids = untold[start : start + _BATCH]
            ended = await past_items(self._context, ids)
            labels = await labels_of(self._context, (item.run for item in ended if item))
            for call_id, item in zip(ids, ended, strict=True):
                if item:
                    item.labels |= labels[item.run]
                    notice = self._notice(endings.type_of(item), item)
                    notice.item.outcome = msgspec.convert(item, Outcome, from_attributes=True)
                    notice.item.reason = item.reason or item.why
                    await self._offer(notice)
                    if notice.type in self._types and notice.id not in self._sent[call_id]:
                        continue
                self._endings.told(call_id)

    def _notices(self, record: Record, item: Item) -> Iterator[Notice]:
        if record.state is State.UNKNOWN and record.is_queued:
            yield self._notice("item.unknown", item)
        elif record.state is State.HELD:
            # Held again for another reason, it needs a person again.
            yield self._notice("item.new", item, sorted(record.findings))
            warning = min(_LONGEST_WARNING, (record.expires_at - record.created_at) / 4)
            if 0 < record.expires_at - self._store.now() <= warning:
                yield self._notice("item.expiring", item)

    def _notice(self, kind: str, item: Item, occasion: Any = None) -> Notice:
        name = self._context.vault.name("notice", self._url, kind, item.id, occasion)
        data = msgspec.convert(item, NoticeItem, from_attributes=True)
        page = "history" if kind in END_NOTICES else "queue"
        data.link = f"{self._site}/console/#/{page}/{item.id}" if self._site else None
        return Notice(f"msg_{name}", kind, data)

    async def _offer(self, notice: Notice) -> None:
        sent = self._sent.setdefault(notice.item.id, set())
        if notice.type not in self._types or notice.id in sent or self._context.background.draining:
            return
        (entry,) = await self._store.read([_key(notice)])
        mark = json.loads(entry.value) if entry else {}
        if mark.get("sent"):
            sent.add(notice.id)
        elif mark.get("due_at", 0) <= self._store.now():
            attempt = self._attempt(notice, version_of(entry), mark.get("attempts", 0) + 1)
            # A clean stop waits for it, or the next start would send it again.
            if failure := await asyncio.shield(self._context.background.spawn(attempt)):
                raise failure

    async def _attempt(
        self, notice: Notice, version: str | None, attempts: int
    ) -> _Undelivered | None:
        store = self._store
        taken = self._mark(notice, attempts=attempts, due_at=store.now() + _TAKEN_FOR)
        try:
            version = await store.commit([Expect(_key(notice), version), taken])
        except Conflict:
            return None
        try:
            await self._deliver(notice)
        except _Undelivered as failure:
            self._report(str(failure))
            pause = max(failure.pause, min(_LONGEST_PAUSE, 2 ** min(attempts - 1, 10)))
            again = self._mark(notice, attempts=attempts, due_at=store.now() + pause)
            with contextlib.suppress(Conflict):
                await store.commit([Expect(_key(notice), version), again])
            return failure
        self._report("")
        self._sent[notice.item.id].add(notice.id)
        done = self._mark(notice, sent=True)
        await self._context.background.persist(lambda: store.commit([done]))
        return None

    def _mark(self, notice: Notice, **fields: Any) -> Put:
        expires_at = notice.item.expires_at
        keep = max(0, expires_at - self._store.now()) + DAY if expires_at else _KEEP_MARK
        if notice.item.outcome:
            keep = endings.TRIED_FOR + DAY
        return Put(_key(notice), compact({"format": FORMAT, **fields}).encode(), keep)

    async def _deliver(self, notice: Notice) -> None:
        try:
            async with asyncio.timeout(_TIMEOUT):
                request = self._webhook.request(notice)
                response = await self._upstream.open(request, _TIMEOUT)
        except TimeoutError:
            raise _Undelivered(f"no reply within {_TIMEOUT:g}s") from None
        except (NotSent, Broken) as error:
            raise _Undelivered(str(error)) from None
        response.close()
        if not 200 <= (status := response.head.status) < 300:
            asked = response.head.headers.get("Retry-After", "")
            pause = min(_LONGEST_PAUSE, float(asked)) if asked.isdecimal() else 0.0
            raise _Undelivered(f"it answered {status}", pause)

    def _report(self, problem: str) -> None:
        self.counts["failed" if problem else "sent"] += 1
        if problem and problem != self._problem:
            log.warning("the --notify URL took no notification, and is tried again: %s", problem)
        elif self._problem and not problem:
            log.info("the --notify URL takes notifications again")
        self._problem = problem


def _key(notice: Notice) -> str:
    return f"notice:{notice.id}"
