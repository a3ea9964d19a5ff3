"""What each run last saw of each resource."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from checkvalve.core.errors import StoreError, Unreadable
from checkvalve.core.http import Reply
from checkvalve.core.ids import digest
from checkvalve.core.values import compact
from checkvalve.core.verdicts import Belief, Ref, Refusal
from checkvalve.engine.context import Context
from checkvalve.engine.guards.state import Refetch, interpret
from checkvalve.engine.state import keys
from checkvalve.engine.state.records import Record
from checkvalve.engine.turn import Sighting, Turn
from checkvalve.eventlog import events
from checkvalve.policy.expressions import EvaluationError
from checkvalve.policy.functions import as_ref
from checkvalve.store.base import Op, Put

log = logging.getLogger(__name__)

# By store key: `ref`, `watched`, `value`, `read_at` (by the agent), `seen_at` and `call`.
Sealable = dict[str, dict[str, Any]]

_LARGEST_VALUE = 64 * 1024  # of a larger resource, only the watched fields are kept
_MOST_UNSAVED = 10_000
_EVENTS_SEARCHED = 20_000


class Beliefs:
    def __init__(self, context: Context, refetch: Refetch) -> None:
        self._context = context
        self._refetch = refetch
        self._unsaved: Sealable = {}  # from reads that passed while the store was down

    def _keys(self, turn: Turn, ref: Ref) -> list[str]:
        """The key by which this call knows a belief; then the one by which other APIs' calls do.

        Their identity says nothing about the credential that the resource was read with.
        """
        call = turn.call
        accounts = [[call.identity, turn.base.site], None]
        if ref.api != call.api:
            del accounts[0]
        elif len(self._context.policy.apis) == 1:
            del accounts[1]
        return [
            keys.belief(digest(call.run, call.agent, account, ref.api, ref.resource, ref.params))
            for account in accounts
        ]

    async def _read(self, names: list[str]) -> Sealable:
        entries = await self._context.store.read(names)
        found = {
            name: self._context.vault.open(name, entry.value)[0]
            for name, entry in zip(names, entries, strict=True)
            if entry
        }
        for name in self._unsaved.keys() & names:
            if name not in found or found[name]["seen_at"] < self._unsaved[name]["seen_at"]:
                found[name] = self._unsaved[name]
        return found

    async def load(self, turn: Turn) -> None:
        by_key = {self._keys(turn, ref)[0]: ref for ref in turn.facts.fetched}
        found = await self._read(list(by_key)) if by_key else {}
        turn.facts.beliefs = {
            by_key[name]: Belief(kept["watched"], kept["read_at"], kept["call"])
            for name, kept in found.items()
        }

    def puts(self, beliefs: Sealable) -> list[Op]:
        ttl = self._context.keep
        return [Put(k, self._context.vault.seal(k, belief), ttl) for k, belief in beliefs.items()]

    def _belief(self, turn: Turn, ref: Ref, value: Any, seen_at: float) -> dict[str, Any]:
        watched = self._context.policy.resource(ref).watched(value)
        return {
            "ref": [ref.api, ref.resource, list(ref.params)],
            "watched": watched,
            "value": value if len(compact(value)) <= _LARGEST_VALUE else watched,
            "read_at": seen_at,
            "seen_at": seen_at,
            "call": turn.call.id,
        }

    async def from_read(self, turn: Turn, reply: Reply) -> Sealable:
        """The beliefs that the agent's own read gives it."""
        now = self._context.store.now()
        if reply.status == 304:
            return await self._renewed(turn, now)
        found: Sealable = {}
        partial: list[str] = []
        for sighting in turn.sightings:
            selects = sighting.operation and sighting.operation.protocol == "graphql"
            try:
                for ref, value in self._shown(turn, sighting, reply):
                    belief = self._belief(turn, ref, value, now)
                    found |= dict.fromkeys(self._keys(turn, ref), belief)
                    watch = self._context.policy.resource(ref).watch
                    if (
                        (selects or sighting.listing)
                        and value
                        and len(belief["watched"]) < len(watch)
                    ):
                        partial += self._keys(turn, ref)
            except (EvaluationError, Unreadable) as error:
                log.warning("call %s gave no belief: %s", turn.call.id, error)
        # What a narrower read leaves out, the agent still believes.
        with contextlib.suppress(StoreError):
            for name, old in (await self._read(partial) if partial else {}).items():
                new = found[name] = dict(found[name])
                if old["watched"] is not None:
                    new["read_at"] = new["read_at"] if new["watched"] else old["read_at"]
                    new["watched"] = old["watched"] | new["watched"]
        return found

    def _shown(self, turn: Turn, sighting: Sighting, reply: Reply) -> Iterator[tuple[Ref, Any]]:
        listing = sighting.listing
        answer = turn.message.answer(reply, self._context.bounds, sighting.operation)
        if listing is None:
            exists, value = interpret(sighting.resource, answer)
            if exists is not None:
                yield Ref(turn.api.name, sighting.resource.name, sighting.params), value
        elif answer.is_data:
            inputs = turn.payload.inputs({*listing.items.reads, *listing.ref.reads} - {"args"})
            args = sighting.operation and sighting.operation.args
            scope = {**turn.call.scope(), **inputs, **answer.scope(), "path": sighting.path}
            scope["args"] = args or turn.call.args
            items = listing.items.value(scope)
            if not isinstance(items, list):
                raise listing.items.failure("it is no list")
            for item in items:
                if ref := as_ref(listing.ref.value({**scope, "item": item})):
                    yield ref, item

    async def _renewed(self, turn: Turn, now: float) -> Sealable:
        refs = [
            Ref(turn.api.name, s.resource.name, s.params) for s in turn.sightings if not s.listing
        ]
        names = [name for ref in refs for name in self._keys(turn, ref)]
        try:
            found = await self._read(names)
        except StoreError:
            return {}
        return {k: {**belief, "read_at": now, "seen_at": now} for k, belief in found.items()}

    async def save(self, beliefs: Sealable, ops: list[Op]) -> None:
        try:
            await self._context.store.commit([*self.puts(beliefs), *ops])
        except StoreError:
            if len(self._unsaved) < _MOST_UNSAVED:
                self._unsaved.update(beliefs)

    async def save_unsaved(self) -> None:
        if names := list(self._unsaved)[:500]:
            newest = await self._read(names)
            await self._context.store.commit(self.puts(newest))
            for name in names:
                if self._unsaved[name]["seen_at"] <= newest[name]["seen_at"]:
                    del self._unsaved[name]

    async def after_write(
        self, turn: Turn, values: dict[Ref, Any] | None, reply: Reply | None
    ) -> Sealable:
        """The run's beliefs, moved by its own write. If the read fails they stay, and go stale."""
        if not turn.facts.beliefs:
            return {}
        now = self._context.store.now()
        try:
            if values is None or turn.facts.beliefs.keys() - values.keys():
                values = await self._refetch.fetch_all(turn, list(turn.facts.beliefs))
        except (Refusal, EvaluationError):
            return {}
        moved: Sealable = {}
        for ref, old in turn.facts.beliefs.items():
            value = self._refetch.as_left(turn, ref, values[ref], reply)
            belief = {**self._belief(turn, ref, value, now), "read_at": old.read_at}
            if old.watched is not None and belief["watched"] is not None:
                belief["watched"] = {k: v for k, v in belief["watched"].items() if k in old.watched}
            moved |= dict.fromkeys(self._keys(turn, ref), belief)
        return moved

    def defer(self, record: Record, moved: Sealable) -> Put:
        key = keys.moves(record.id)
        return Put(key, self._context.vault.seal(key, moved))

    async def deferred(self, record: Record) -> list[Op]:
        """The moves of a call that was unknown, except where the run has looked again since."""
        key = keys.moves(record.id)
        (entry,) = await self._context.store.read([key])
        moved: Sealable = self._context.vault.open(key, entry.value)[0] if entry else {}
        current = await self._read(list(moved))
        return self.puts(
            {
                k: moved[k]
                for k, belief in current.items()
                if belief["seen_at"] < moved[k]["seen_at"]
            }
        )

    async def of_run(self, run: str, agent: str) -> list[dict[str, Any]]:
        """The resources that an agent has read in a run, the most recently verified first."""
        names: dict[str, None] = {}
        searched = 0
        async for event in events.of_run(self._context.store, run):
            if event["agent"] == agent:
                names.update(dict.fromkeys(event.get("beliefs", ())))
            if (searched := searched + 1) >= _EVENTS_SEARCHED:
                break
        found: Sealable = {}
        ordered = list(names)
        for start in range(0, len(ordered), 500):
            found |= await self._read(ordered[start : start + 500])
        oldest_first = sorted(found.values(), key=lambda belief: belief["seen_at"])
        newest = {compact(belief["ref"]): belief for belief in oldest_first}
        now = self._context.store.now()
        return [
            {
                "api": api.name,
                "resource": belief["ref"][1],
                "params": belief["ref"][2],
                "state": api.masker.mask(belief["value"], clip=False),
                "age": round(now - belief["seen_at"], 3),
                "call": belief["call"],
            }
            for belief in sorted(newest.values(), key=lambda belief: -belief["seen_at"])
            if (api := self._context.policy.apis.get(belief["ref"][0]))
        ]
