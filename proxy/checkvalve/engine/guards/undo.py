"""Notes how to take a call back, at the moment that it is applied.

The note has the finished requests, so a later change of the policy does not change them.
"""

import asyncio
import contextlib
import dataclasses
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import quote, quote_plus

from checkvalve.core.call import Call, Scope
from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Reply
from checkvalve.core.masking import Masker
from checkvalve.core.verdicts import Facts, Ref, Refusal
from checkvalve.engine.context import Context
from checkvalve.engine.guards.reply_checks import Checked
from checkvalve.engine.guards.state import Refetch
from checkvalve.engine.state import keys
from checkvalve.engine.turn import Turn
from checkvalve.engine.upstream.own_requests import credentials_of
from checkvalve.policy import undoing
from checkvalve.policy.expressions import EvaluationError, names_read
from checkvalve.policy.model import UNDO_WITHIN, Undo
from checkvalve.policy.requests import Read
from checkvalve.policy.undoing import Snapshot
from checkvalve.store.base import Put

KEEP_MARGIN = 600.0
_PAUSES = (0.1, 0.4)  # before reading again what failed, or is not shown yet
_ANY_MASKER = Masker()


@dataclass
class Note:
    """Sealed, as it holds the call's credential."""

    obstacle: list[str] = field(default_factory=list)  # a status and a reason, if there is no undo
    requests: list[Read] = field(default_factory=list)
    snapshots: dict[Ref, Snapshot] = field(default_factory=dict)
    aims: list[list[int]] = field(default_factory=list)  # for each request, among the snapshots
    secrets: list[str] = field(default_factory=list)  # that the requests may hold under other names
    machines: list[dict[str, Any]] = field(default_factory=list)  # as they were before the call
    access: dict[str, Any] = field(default_factory=dict)

    def scrub(self, value: Any) -> Any:
        return _ANY_MASKER.scrub(value, {"secret": self.secrets})

    def at_stake(self, number: int) -> list[Ref]:
        """From this request on: not those that only earlier requests were about."""
        before, after = (
            {at for aims in part for at in aims}
            for part in (self.aims[:number], self.aims[number:])
        )
        return [ref for at, ref in enumerate(self.snapshots) if at in after or at not in before]

    def moved_by(self, number: int) -> list[Ref]:
        """What this request may have changed, of what the next ones must check."""
        others = {at for aims in self.aims for at in aims} - set(self.aims[number])
        left = self.at_stake(number + 1)
        return [ref for at, ref in enumerate(self.snapshots) if at not in others and ref in left]

    def encode(self) -> dict[str, Any]:
        return {
            **vars(self),
            "requests": list(map(dataclasses.asdict, self.requests)),
            "snapshots": [
                [dataclasses.astuple(ref), vars(snapshot)]
                for ref, snapshot in self.snapshots.items()
            ],
        }

    @staticmethod
    def decode(data: dict[str, Any]) -> "Note":
        snapshots = {
            Ref(api, name, tuple(params), tuple(values)): Snapshot(**snapshot)
            for (api, name, params, values), snapshot in data["snapshots"]
        }
        requests = [Read(**fields) for fields in data["requests"]]
        return Note(**{**data, "requests": requests, "snapshots": snapshots})


class _Irreversible(Exception):
    pass


def _writes(turn: Turn) -> list[tuple[int, Call]]:
    """Each operation that writes; of several ways to read one request, the main one."""
    parts = [(at, c) for at, c in enumerate(turn.calls) if c.operation and c.effect == "write"]
    return parts or ([(0, turn.call)] if turn.call.effect == "write" else [])


class UndoNotes:
    def __init__(self, context: Context, refetch: Refetch) -> None:
        self._context = context
        self._refetch = refetch

    def window(self, turn: Turn) -> float:
        """For how long the call can be undone; 0 if it cannot. A read has only its step."""
        undos = [self._context.policy.action(call).undo for _, call in _writes(turn)]
        if not undos:
            return UNDO_WITHIN if turn.makes_step else 0.0
        return min(undo.within if undo else 0.0 for undo in undos)

    async def take(self, turn: Turn, reply: Reply | None, checked: Checked) -> None:
        """Adds the note to what the call's last commit stores."""
        if not turn.record.undo_within or not self.window(turn):
            return
        assert turn.decision is not None
        try:
            note = await self._work_out(turn, reply, checked)
            steps = [] if checked.problem else turn.decision.steps
            note.machines = [dataclasses.asdict(turn.facts.machines[s.machine]) for s in steps]
        except _Irreversible as why:
            note = Note(["irreversible", str(why)])
        except (EvaluationError, Unreadable, Refusal) as error:
            cause = turn.api.masker.scrub(str(error), turn.decision.scopes)
            note = Note(["unknown", f"Its undo could not be worked out. {cause}"])
        checked.ops.append(self.put(turn.call.id, note, turn.record.undo_within))

    async def _work_out(self, turn: Turn, reply: Reply | None, checked: Checked) -> Note:
        assert turn.decision is not None
        if not (writes := _writes(turn)):
            return Note()
        again = replace(turn, facts=Facts(turn.facts.now))
        actions = [self._context.policy.action(call) for _, call in writes]
        undos = [action.undo for action in actions if action.undo]
        # After a read-back, nothing says any more which resources the call named.
        if not turn.facts.fetched or any("after" in names_read(u.expressions) for u in undos):
            await self._refetch.load_state(again)
        afters = [again.facts.state, *again.facts.other_states] if again.facts.fetched else None
        note = Note(access=_access(turn))
        existed = turn.facts.fetched or again.facts.fetched
        refs = dict.fromkeys(existed)
        for (at, call), action, undo in reversed(list(zip(writes, actions, undos, strict=True))):
            scope = {
                **turn.decision.scopes[at],
                **call.scope(),
                "after": afters[at] if afters else {},
            }
            scope |= self._response(turn, reply, call, undo)
            if undo.when and not undo.when.holds(scope):
                raise _Irreversible(
                    action.irreversible or f"It is not so that `{undo.when.source}`."
                )
            requests = undoing.requests_of(undo, scope)
            refs |= dict.fromkeys(undoing.named_unchanged(undo, scope))
            note.requests += requests
            for secret in turn.api.masker.secrets_in(scope):
                spelt = secret.encode(errors="surrogatepass")
                note.secrets += sorted({secret, quote(spelt, safe=""), quote_plus(spelt)})

        aims = [list(undoing.aimed_at(turn.api, request)) for request in note.requests]
        refs |= dict.fromkeys(ref for aimed in aims for ref in aimed)
        note.aims = [[list(refs).index(ref) for ref in aimed] for aimed in aims]
        pairs = zip(note.requests, aims, strict=True)
        made = [ref for request, aimed in pairs if request.method == "DELETE" for ref in aimed]
        values = (checked.after or {}) | again.facts.fetched
        values |= await self._read(again, [ref for ref in refs if ref not in values], made)
        checked.after = values
        for ref in refs:
            resource = self._context.policy.resource(ref)
            # Of what the call made, or the policy does not watch, every field counts.
            is_whole = not resource.watch or existed.get(ref) is None
            fields = undoing.fields_at_stake(resource, undos, note.requests)
            value = self._refetch.as_left(again, ref, values[ref], reply)
            note.snapshots[ref] = Snapshot.of(value, fields, is_whole)
        return note

    async def _read(self, turn: Turn, refs: list[Ref], made: list[Ref]) -> dict[Ref, Any]:
        """One bad moment of the upstream must not cost the call its undo."""
        for pause in _PAUSES:
            with contextlib.suppress(Refusal):
                values = await self._refetch.fetch_all(turn, refs)
                if all(value is not None for ref, value in values.items() if ref in made):
                    return values
            await asyncio.sleep(pause)
        return await self._refetch.fetch_all(turn, refs)

    def _response(self, turn: Turn, reply: Reply | None, call: Call, undo: Undo) -> Scope:
        try:
            if reply is None:
                raise Unreadable("The reply broke off, or is too large.")
            return turn.message.answer(reply, self._context.bounds, call.operation).scope()
        except Unreadable:
            if "response" in names_read(undo.expressions):
                raise
            return {}

    def put(self, call_id: str, note: Note, within: float) -> Put:
        key = keys.undo(call_id)
        return Put(key, self._context.vault.seal(key, note.encode()), within + KEEP_MARGIN)

    async def load(self, call_id: str) -> Note | None:
        key = keys.undo(call_id)
        (entry,) = await self._context.store.read([key])
        return entry and Note.decode(self._context.vault.open(key, entry.value)[0])


def _access(turn: Turn) -> dict[str, Any]:
    headers, tokens = credentials_of(turn)
    operation = turn.call.operation
    return {
        "base": turn.call.base,
        "origin": turn.call.request.origin,
        "target": turn.call.request.target,
        "headers": list(headers.items()),
        "tokens": tokens,
        "identity": turn.call.identity,
        "protocol": operation.protocol if operation else "",
    }
