"""Decides whether a write repeats an earlier one."""

import json
from dataclasses import dataclass, field

from checkvalve.core.ids import digest
from checkvalve.core.lifecycle import LOCKING, OPEN, State
from checkvalve.core.values import compact, rough_duration
from checkvalve.core.verdicts import Finding, Refusal, Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.guards.locks import Busy
from checkvalve.engine.state import keys
from checkvalve.engine.state.ledger import micros
from checkvalve.engine.state.records import Record
from checkvalve.engine.state.replies import Replies, Told
from checkvalve.engine.turn import Turn
from checkvalve.policy.model import DAY
from checkvalve.policy.model import Dedupe as Rule
from checkvalve.store.base import Entry, Op, Put, unchanged

QUICK_REPEAT = 60.0


@dataclass(frozen=True)
class Intent:
    """The names that `dedupe.key` gives a call, and what its commit must expect."""

    names: list[str] = field(default_factory=list)
    expects: list[Op] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


def client_key(turn: Turn) -> str:
    headers = turn.call.request.headers
    named = headers.get(turn.action.upstream_key, "") if turn.action.upstream_key else ""
    return (headers.get("Idempotency-Key") or named).strip().strip('"')


def _key_name(turn: Turn) -> str:
    key = client_key(turn) if turn.call.effect == "write" else ""
    return key and keys.client_key(digest(turn.call.identity, turn.api.name, key))


def claim_keys(turn: Turn) -> list[str]:
    """Those that lead to an equal call."""
    names = [keys.open_call(turn.call.fingerprint), keys.last_applied(turn.call.fingerprint)]
    return [*names, name] if (name := _key_name(turn)) else names


class Dedupe:
    def __init__(self, context: Context, replies: Replies) -> None:
        self._replies = replies
        self._store = context.store
        self._ledger = context.ledger

    async def find_earlier(self, turn: Turn) -> Record | None:
        """The call that this one must be answered by; or None, and the turn has its claim."""
        names, at_hand, turn.run.also = claim_keys(turn), turn.run.also, {}
        entries = list(at_hand.values()) if at_hand else await self._store.read(names)
        turn.findings, turn.keyed_to = [], ""
        earlier = await self._among(turn, entries) if any(entries) else None
        if earlier is None:
            turn.claim = unchanged(names, entries)
            turn.claim += self.bind_key(turn, turn.call.id)
        return earlier

    def bind_key(self, turn: Turn, call_id: str) -> list[Op]:
        """The client's key stands for the call that answers it, which may be an earlier one."""
        if not (name := _key_name(turn)):
            return []
        return [Put(name, compact([call_id, self._store.now()]).encode(), DAY + 60)]

    async def _among(self, turn: Turn, entries: list[Entry | None]) -> Record | None:
        now = self._store.now()
        ids = [entry.value.decode() if entry else "" for entry in entries[:2]] + [""]
        if len(entries) > 2 and entries[2]:
            call_id, bound_at = json.loads(entries[2].value)
            ids[2] = call_id if now - bound_at < DAY else ""
        # An approved call comes here again, and must not find itself.
        ids = ["" if call_id == turn.call.id else call_id for call_id in ids]
        opened, applied, keyed = await self._ledger.get_many(ids)

        if keyed and (keyed.state in OPEN or keyed.state is State.APPLIED):
            if turn.call.fingerprint not in keyed.claims:
                reason = f"Its Idempotency-Key was used by call {keyed.id}, with another payload."
                raise Refusal(Verdict.MISMATCH, reason)
            turn.keyed_to = keyed.id
            return keyed
        if opened and (opened.state in OPEN or _still_denied(opened, now)):
            return opened
        if opened and opened.failed_unheard and await self._replies.awaits_agent(opened):
            return opened
        if applied and applied.state is State.APPLIED:
            return await self._if_repeated(turn, applied, now)
        # The claim may have ended between the two reads; then its Expect fails, and we come again.
        return None

    async def _if_repeated(self, turn: Turn, first: Record, now: float) -> Record | None:
        call, rule = turn.call, turn.action.dedupe
        anyone, this_run = await self._replies.told(first, call.run)
        overlapped = turn.record.created_at < first.settled_at
        unheard = anyone is None and now - first.settled_at < DAY
        if turn.action.repeatable or call.effect == "read":
            # Meant to be repeated, unless this can only be the retry of a caller left waiting.
            delayed = first.expires_at or first.unknown_at
            return first if unheard and not first.awaited and (delayed or overlapped) else None
        if overlapped or unheard:
            return first
        if rule is None:
            heard = [told for told in (anyone, this_run) if told]
            recent = heard and now - heard[0].at < QUICK_REPEAT
            return first if recent and not await self._written_since(first, heard) else None
        if now - first.settled_at >= rule.window:
            return None
        reason = f"It repeats call {first.id}, which ran {rough_duration(now - first.sent_at)} ago."
        if rule.then == "block":
            raise Refusal(Verdict.BLOCKED, reason)
        if rule.then == "hold":
            turn.findings.append(Finding(f"repeats {first.id}", reason))
            return None
        return first

    async def _written_since(self, first: Record, heard: list[Told]) -> bool:
        """A run's other write counts only if it began after that run had this reply."""
        since = [(f"run:{run}", at) for run, at in heard]
        since += [(name, first.sent_at) for name in first.marks]
        entries = await self._store.read([keys.last_write(name) for name, _ in since])
        return any(
            entry and int(entry.value) > micros(at)
            for entry, (_, at) in zip(entries, since, strict=True)
        )

    async def check_intents(self, turn: Turn, intents: list[tuple[str, list[str]]]) -> Intent:
        """After the decision, as a key may need state."""
        found = Intent()
        for action, key in intents if turn.call.effect == "write" else ():
            rule = turn.api.actions[action].dedupe
            assert rule is not None
            whose = turn.call.identity if rule.scope == "identity" else None
            name = digest("intent", turn.api.name, action, whose, key)
            if name in found.names:
                raise Refusal(Verdict.MISMATCH, "The request holds the same intent more than once.")
            await self._check_intent(turn, name, rule, found)
        return found

    async def _check_intent(self, turn: Turn, name: str, rule: Rule, found: Intent) -> None:
        call, findings = turn.call, found.findings
        names = [keys.lock(name), keys.last_applied(name)]
        entries = await self._store.read(names)
        others = await self._ledger.get_many([e.value.decode() for e in entries if e])
        for other in others:
            if other is None or call.fingerprint in other.claims:
                continue
            in_window = self._store.now() - other.settled_at < rule.window
            if other.state not in LOCKING and not (other.state is State.APPLIED and in_window):
                continue
            did = "ran" if other.state is State.APPLIED else "was sent"
            reason = f"Call {other.id} {did} with the same intent and another payload."
            if rule.then != "hold" and other.state in LOCKING:
                reason += " Its outcome is open; send that call again, unchanged, for its result."
            if rule.then != "hold":
                raise Refusal(Verdict.MISMATCH, reason)
            findings.append(Finding(f"intent {other.id}", reason))
            if other.state in LOCKING and findings[-1].id in turn.record.approved:
                raise Busy(other)
        found.names.append(name)
        found.expects.extend(unchanged(names, entries))


def _still_denied(record: Record, now: float) -> bool:
    return record.state is State.DENIED and now < record.expires_at
