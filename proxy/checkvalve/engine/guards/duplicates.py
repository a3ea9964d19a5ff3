"""Decides whether a write repeats an earlier one.

Three things lead to an earlier call: the fingerprint of an equal request, the client's own
Idempotency-Key, and the *intent* that the policy's `dedupe.key` gives it.
"""

from checkvalve.core import codec
from checkvalve.core.ids import digest
from checkvalve.core.lifecycle import LOCKING, OPEN, State
from checkvalve.core.values import Redacted, rough_duration
from checkvalve.core.verdicts import Decision, Finding, Refusal, Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.guards import locks
from checkvalve.engine.stages import Guard, Judged, Matched, Repeat
from checkvalve.engine.state import keys
from checkvalve.engine.state.claims import Claim
from checkvalve.engine.state.ledger import micros
from checkvalve.engine.state.records import KEEP_MARGIN, Record
from checkvalve.engine.state.replies import Delivery
from checkvalve.engine.state.transaction import Transaction
from checkvalve.policy.model import DAY, Dedupe
from checkvalve.store.base import Entry, Op, Put, unchanged

QUICK_REPEAT = 60.0


def _client_key(matched: Matched) -> str:
    headers, header = matched.call.request.headers, matched.action.upstream_key
    key = (headers.get("Idempotency-Key") or headers.get(header or "", "")).strip().strip('"')
    is_used = key and matched.is_write
    return keys.client_key(digest(matched.call.identity, matched.api.name, key)) if is_used else ""


def _keys(matched: Matched) -> list[str]:
    fingerprint, key = matched.call.fingerprint, _client_key(matched)
    return [keys.open_call(fingerprint), keys.last_applied(fingerprint), *([key] if key else [])]


def bind_key(ctx: Context, matched: Matched, call_id: str) -> list[Op]:
    """The client's key stands for the call that answers it, which may be an earlier one."""
    key = _client_key(matched)
    return [Put(key, codec.encode([call_id, ctx.store.now()]), DAY + 60)] if key else []


async def find(ctx: Context, matched: Matched, claim: Claim) -> Record | None:
    """The call that this one must be answered by. If there is none, the claim is made ready."""
    names = _keys(matched)
    is_at_hand = not claim.has_looked and names[0] in matched.stored
    entries = [matched.stored[n] for n in names] if is_at_hand else await ctx.store.read(names)
    claim.has_looked, claim.repeat, claim.keyed_to, claim.expects = True, None, "", []
    earlier = await _among(ctx, matched, claim, entries) if any(entries) else None
    if earlier is None:
        claim.expects = [*unchanged(names, entries), *bind_key(ctx, matched, matched.call.id)]
    return earlier


async def _among(
    ctx: Context, matched: Matched, claim: Claim, entries: list[Entry | None]
) -> Record | None:
    now, call = ctx.store.now(), matched.call
    ids = [entry.value.decode() if entry else "" for entry in entries[:2]] + [""]
    if len(entries) > 2 and entries[2]:
        call_id, bound_at = codec.decode(entries[2].value, tuple[str, float])
        ids[2] = call_id if now - bound_at < DAY else ""
    # An approved call comes here again, and must not find itself.
    opened, applied, keyed = await ctx.ledger.get_many(["" if i == call.id else i for i in ids])
    if keyed and (keyed.state in OPEN or keyed.state is State.APPLIED):
        if call.fingerprint not in keyed.claims:
            reason = f"Its Idempotency-Key was used by call {keyed.id}, with another payload."
            raise Refusal(Verdict.MISMATCH, Redacted(reason), repeats=keyed.id)
        claim.keyed_to = keyed.id
        return keyed
    if opened and (
        opened.state in OPEN or (opened.state is State.DENIED and now < opened.expires_at)
    ):
        return opened
    if opened and opened.failed_unheard and await ctx.replies.awaits_agent(opened):
        return opened
    if (
        applied
        and applied.state is State.APPLIED
        and await _is_repeat(ctx, matched, claim, applied)
    ):
        return applied
    # If the open call has ended between the two reads, our first commit fails and we look again.
    return None


async def _is_repeat(ctx: Context, matched: Matched, claim: Claim, first: Record) -> bool:
    rule, now = matched.action.dedupe, ctx.store.now()
    to_anyone, to_this_run = await ctx.replies.deliveries(first, matched.call.run)
    overlapped = claim.record.created_at < first.settled_at
    undelivered = to_anyone is None and now - first.settled_at < DAY
    if matched.action.repeatable or not matched.is_write:
        # Meant to be repeated, unless this can only be the retry of a caller left waiting.
        was_delayed = first.expires_at or first.unknown_at or overlapped
        return bool(undelivered and not first.awaited and was_delayed)
    if overlapped or undelivered:
        return True
    if rule is None:
        heard = [delivery for delivery in (to_anyone, to_this_run) if delivery]
        is_recent = bool(heard) and now - heard[0].at < QUICK_REPEAT
        return is_recent and not await _written_since(ctx, first, heard)
    if now - first.settled_at >= rule.window:
        return False
    reason = f"It repeats call {first.id}, which ran {rough_duration(now - first.sent_at)} ago."
    if rule.then == "block":
        raise Refusal(Verdict.BLOCKED, Redacted(reason), repeats=first.id)
    if rule.then == "hold":
        claim.repeat = Repeat(f"repeats {first.id}", reason, repeats=first.id)
    return rule.then == "replay"


async def _written_since(ctx: Context, first: Record, heard: list[Delivery]) -> bool:
    """A run's other write counts only if it began after that run had this reply."""
    since = [(f"run:{run}", at) for run, at in heard]
    since += [(name, first.sent_at) for name in first.resources]
    entries = await ctx.store.read([keys.last_write(name) for name, _ in since])
    return any(e and int(e.value) > micros(at) for e, (_, at) in zip(entries, since, strict=True))


def _intents(matched: Matched, decision: Decision) -> dict[str, Dedupe]:
    found = {}
    for action, key in decision.intents if matched.is_write else ():
        rule = matched.api.actions[action].dedupe
        assert rule is not None
        whose = matched.call.identity if rule.scope == "identity" else None
        found[digest("intent", matched.api.name, action, whose, key)] = rule
    return found


def _check(judged: Judged) -> None:
    if len(_intents(judged, judged.decision)) < len(judged.decision.intents):
        raise Refusal(Verdict.MISMATCH, "The request holds the same intent more than once.")


async def same_intent(
    ctx: Context, matched: Matched, claim: Claim, decision: Decision
) -> list[Finding]:
    """Looks for calls with this intent and another payload. That needs state, so it comes late."""
    findings, claim.intents = list[Finding](), {}
    for name, rule in _intents(matched, decision).items():
        names = [keys.lock(name), keys.last_applied(name)]
        entries = await ctx.store.read(names)
        for other in await ctx.ledger.get_many([e.value.decode() for e in entries if e]):
            if other is None or matched.call.fingerprint in other.claims:
                continue
            is_open, age = other.state in LOCKING, ctx.store.now() - other.settled_at
            if not is_open and not (other.state is State.APPLIED and age < rule.window):
                continue
            did = "was sent" if is_open else "ran"
            reason = f"Call {other.id} {did} with the same intent and another payload."
            if rule.then != "hold":
                if is_open:
                    reason += (
                        " Its outcome is open; send that call again, unchanged, for its result."
                    )
                raise Refusal(Verdict.MISMATCH, Redacted(reason), repeats=other.id)
            findings.append(Repeat(f"intent {other.id}", reason, repeats=other.id))
            if is_open and findings[-1].id in claim.record.approved:
                await locks.take(ctx, claim, [name])
                raise locks.StartOver
        claim.intents[name] = unchanged(names, entries)
    return findings


async def _commit(ctx: Context, plan: Judged, tx: Transaction) -> None:
    if rule := plan.action.dedupe:
        tx.record.keep = max(tx.record.keep, rule.window + KEEP_MARGIN)
    if header := plan.action.upstream_key:
        tx.record.upstream_key = plan.call.request.headers.get(header) or plan.call.id


GUARD = Guard(
    lambda policy, api, action, effect: effect == "write", keys=_keys, check=_check, commit=_commit
)
