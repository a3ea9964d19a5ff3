"""Decides whether a write repeats an earlier one.

Three things lead to an earlier call: the fingerprint of an equal request, the client's own
Idempotency-Key, and the *intent* that the policy's `dedupe.key` gives it. Under another
credential, `accounts.lookalikes` does.
"""

import contextlib
from collections.abc import Mapping

from checkvalve.core import codec
from checkvalve.core.ids import digest
from checkvalve.core.lifecycle import LOCKING, OPEN, State
from checkvalve.core.values import Redacted, rough_duration
from checkvalve.core.verdicts import Decision, Facts, Finding, Refusal, Verdict
from checkvalve.engine.accounts import lookalikes
from checkvalve.engine.context import Context
from checkvalve.engine.guards import locks, state
from checkvalve.engine.stages import Guard, Judged, Matched, Repeat
from checkvalve.engine.state import keys
from checkvalve.engine.state.claims import Claim
from checkvalve.engine.state.ledger import micros
from checkvalve.engine.state.records import KEEP_MARGIN, Record
from checkvalve.engine.state.replies import Delivery
from checkvalve.engine.state.runs import lineage
from checkvalve.engine.state.transaction import Transaction
from checkvalve.policy.expressions import FAILURES
from checkvalve.policy.model import DAY, Dedupe
from checkvalve.store.base import Conflict, Entry, Op, Put, unchanged

_QUICK_REPEAT = 60.0


def claims_of(matched: Matched) -> list[str]:
    """Its own fingerprint, then the one by which a released replica may find it.

    Where there is none of that kind, its own stands again: a record with a single claim is known
    to be a released version's, which did not tell all accounts apart.
    """
    own, names = matched.call.fingerprint, matched.names
    return [own, own if names.is_shared else names.released or own]


def _given_key(matched: Matched) -> str:
    headers, header = matched.call.request.headers, matched.action.upstream_key
    key = (headers.get("Idempotency-Key") or headers.get(header or "", "")).strip().strip('"')
    return key if matched.is_write else ""


def _client_keys(matched: Matched) -> list[str]:
    key = _given_key(matched)
    identities = dict.fromkeys([matched.call.identity, matched.account.released] if key else ())
    return [keys.client_key(digest(whose, matched.api.name, key)) for whose in identities]


def _fingerprints(matched: Matched) -> list[str]:
    names = matched.call.fingerprint, matched.names.released, matched.names.first_round
    return list(dict.fromkeys(filter(None, names)))


def _pointers(matched: Matched) -> list[str]:
    kinds = keys.open_call, keys.last_applied
    return [kind(name) for name in _fingerprints(matched) for kind in kinds]


def _keys(matched: Matched) -> list[str]:
    return [*_pointers(matched), *_client_keys(matched), *lookalikes.keys_of(matched)]


def bind_key(ctx: Context, matched: Matched, call_id: str) -> list[Op]:
    """The client's key stands for the call that answers it, which may be an earlier one."""
    bound = codec.encode([call_id, ctx.store.now()])
    return [Put(key, bound, DAY + 60) for key in _client_keys(matched)[:1]]


def _is_equal(matched: Matched, other: Record) -> bool:
    names = matched.names
    if matched.call.fingerprint in other.claims:
        return True
    return names.released in other.claims and (not names.is_shared or len(other.claims) == 1)


async def find(ctx: Context, matched: Matched, claim: Claim) -> Record | None:
    """The call that this one must be answered by. If there is none, the claim is made ready."""
    names, since = _keys(matched), ctx.store.now()
    while True:
        is_at_hand = not claim.has_looked and names[-1] in matched.stored
        entries = [matched.stored[n] for n in names] if is_at_hand else await ctx.store.read(names)
        stored, claim.has_looked = dict(zip(names, entries, strict=True)), True
        alike = await lookalikes.find(ctx, matched, stored, _given_key(matched))
        if matched.call.shadow or not await lookalikes.await_flight(ctx, alike, since):
            break
    claim.repeat, claim.keyed_to, claim.expects, claim.doubts = None, "", [], []
    claim.equals, claim.may_see_reply = {other.record.id for other in alike.others}, True
    earlier = await _among(ctx, matched, claim, stored) if any(entries) else None
    if earlier is None or earlier.state in (State.HELD, State.APPROVED):
        earlier = await _among_lookalikes(ctx, matched, claim, alike.others, earlier)
    if earlier is None:
        own = [*_pointers(matched), *_client_keys(matched)]
        claim.expects = [
            *unchanged(own, [stored[name] for name in own]),
            *bind_key(ctx, matched, matched.call.id),
            *alike.ops,
            *await _for_released_replicas(ctx, matched, stored),
        ]
    return earlier


async def _for_released_replicas(
    ctx: Context, matched: Matched, stored: Mapping[str, Entry | None]
) -> list[Op]:
    """Pointers under the fingerprint that a released version gives several accounts' calls.

    It follows a pointer and looks at the record's state, so both can be left now. This version
    passes them over, as the record does not claim that name. One that is claimed stays as it is.
    """
    name = matched.names.released
    if not (name and matched.account.is_narrower):
        return []
    pointers = keys.open_call(name), keys.last_applied(name)
    ids = {key: entry.value.decode() for key in pointers if (entry := stored[key])}
    records = await ctx.ledger.get_many(list(ids.values())) if ids else []
    taken = {key for key, it in zip(ids, records, strict=True) if it and name in it.claims}
    return [Put(key, matched.call.id.encode(), ctx.keep) for key in pointers if key not in taken]


async def _among(
    ctx: Context, matched: Matched, claim: Claim, stored: Mapping[str, Entry | None]
) -> Record | None:
    now, call = ctx.store.now(), matched.call
    ids = [entry.value.decode() for entry in map(stored.get, _pointers(matched)) if entry]
    bound = [entry.value for entry in map(stored.get, _client_keys(matched)) if entry]
    keyed = [codec.decode(value, tuple[str, float]) for value in bound]
    keyed_ids = [call_id for call_id, bound_at in keyed if now - bound_at < DAY]
    # An approved call comes here again, and must not find itself.
    wanted = [name for name in dict.fromkeys([*keyed_ids, *ids]) if name != call.id]
    records = list(filter(None, await ctx.ledger.get_many(wanted))) if wanted else []
    for record in records:
        if record.id not in keyed_ids or record.state not in (*OPEN, State.APPLIED):
            continue
        if _is_equal(matched, record) or record.id in claim.equals:
            claim.keyed_to = record.id
            return record
        is_own_key = stored[_client_keys(matched)[0]] or not matched.account.is_narrower
        if is_own_key and matched.names.first_round not in record.claims:
            reason = f"Its Idempotency-Key was used by call {record.id}, with another payload."
            raise Refusal(Verdict.MISMATCH, Redacted(reason), repeats=record.id)
    for record in sorted(records, key=lambda record: record.state is State.APPLIED):
        # An approval is for all of a call's rounds.
        goes_on = record.state is State.APPROVED and record.on_retry
        if goes_on and matched.names.first_round in record.claims:
            return record
        if _is_equal(matched, record) and await _answers(ctx, matched, claim, record):
            return record
    # If the open call has ended between the two reads, our first commit fails and we look again.
    return None


async def _answers(ctx: Context, matched: Matched, claim: Claim, equal: Record) -> bool:
    if equal.state is State.APPLIED:
        return await _is_repeat(ctx, matched, claim, equal)
    if equal.state is State.DENIED:
        return ctx.store.now() < equal.expires_at
    return equal.state in OPEN or (equal.failed_unheard and await ctx.replies.awaits_agent(equal))


async def _among_lookalikes(
    ctx: Context,
    matched: Matched,
    claim: Claim,
    others: list[lookalikes.Lookalike],
    own_hold: Record | None,
) -> Record | None:
    """The one that answers this call, else its own hold. Any that it may repeat is a doubt."""
    is_new = claim.record.version is None
    for record, same_claim, same_key, other_claim in others:
        if record.state is State.APPROVED and record.on_retry and is_new:
            # The upstream is yet to see this credential, and refuses it if it is forged.
            is_same = same_claim or same_key or (record.status == 401 and not other_claim)
            may_use = is_same and not await lookalikes.has_overtaken(ctx, matched, record)
            if may_use and await _gives_way(ctx, own_hold, record):
                claim.may_see_reply = await lookalikes.is_accepted(ctx, matched)
                return record
        elif record.state in (State.HELD, State.APPROVED, State.DENIED):
            joins = same_claim and not own_hold and not lookalikes.is_in_doubt(record)
            joins = joins and await _answers(ctx, matched, claim, record)
            if joins and await _is_accepted(ctx, matched):
                return record
        elif not own_hold and same_key and await lookalikes.is_unanswered(ctx, record):
            claim.keyed_to, claim.may_see_reply = record.id, await _is_accepted(ctx, matched)
            return record
        elif same_claim and (same_key or await _answers(ctx, matched, claim, record)):
            if await _is_accepted(ctx, matched) and await _gives_way(ctx, own_hold, record):
                claim.keyed_to = record.id if same_key else ""
                return record
            claim.doubts.append(lookalikes.doubt(record))
        elif await lookalikes.is_unanswered(ctx, record):
            claim.doubts.append(lookalikes.doubt(record))
    return own_hold


async def _gives_way(ctx: Context, own_hold: Record | None, equal: Record) -> bool:
    """An agent that asked again under its new token may have a second hold, needless now."""
    if own_hold is None or own_hold.state is not State.HELD:
        return own_hold is None
    tx = ctx.ledger.begin(own_hold)
    tx.move(State.EXPIRED, Redacted(f"It has turned out to be a retry of call {equal.id}."))
    with contextlib.suppress(Conflict):
        await ctx.ledger.commit(tx)
        return True
    return False


async def _is_accepted(ctx: Context, matched: Matched) -> bool:
    """By the upstream. If that is not known yet, reading the call's resources can show it."""
    if await lookalikes.is_accepted(ctx, matched):
        return True
    with contextlib.suppress(Refusal, *FAILURES):
        fetched = (await state.load(ctx, matched, Facts(0))).fetched.items()
        is_own = matched.api.credentials is None  # or the read may have been made with those
        return is_own and any(ref.api == matched.api.name and v is not None for ref, v in fetched)
    return False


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
        is_recent = bool(heard) and now - heard[0].at < _QUICK_REPEAT
        return is_recent and not await _written_since(ctx, matched, first, heard)
    since_reply = now - (to_anyone.at if to_anyone else first.settled_at)
    if rule.retry and since_reply < rule.retry:  # also where a late reply puts it past the window
        return True
    if now - first.settled_at >= rule.window:
        return False
    reason = f"It repeats call {first.id}, which ran {rough_duration(now - first.sent_at)} ago."
    if rule.then == "block":
        raise Refusal(Verdict.BLOCKED, Redacted(reason), repeats=first.id)
    if rule.then == "hold":
        claim.repeat = Repeat(f"repeats {first.id}", reason, repeats=first.id)
    return rule.then == "replay"


async def _written_since(
    ctx: Context, matched: Matched, first: Record, heard: list[Delivery]
) -> bool:
    """A run's other write counts only if it began after that run had this reply."""
    call = matched.call
    if call.link and call.link.fits:  # what was heard in the caller's run may have been its own
        above = call.link.callers_run, *lineage(call.link.fits[0].run)[:-1]
        heard = [Delivery(call.run if run in above else run, at) for run, at in heard]
    is_own = bool(matched.alternatives or (call.memory_from and call.run in dict(heard)))
    since = [] if matched.alternatives else [(f"run:{run}", at) for run, at in heard]
    # Another customer's write to the record is no reason to pay this one again.
    if not (is_own and call.method == "POST"):
        since += [(name, first.sent_at) for name in first.resources]
    entries = await ctx.store.read([keys.last_write(name) for name, _ in since]) if since else []
    return any(e and int(e.value) > micros(at) for e, (_, at) in zip(entries, since, strict=True))


def _intents(matched: Matched, decision: Decision, whose: str) -> dict[str, Dedupe]:
    found = {}
    for action, key in decision.intents if matched.is_write else ():
        rule = matched.api.actions[action].dedupe
        assert rule is not None
        scope = whose if rule.scope == "identity" else None
        found[digest("intent", matched.api.name, action, scope, key)] = rule
    return found


def _check(judged: Judged) -> None:
    if len(_intents(judged, judged.decision, "")) < len(judged.decision.intents):
        raise Refusal(Verdict.MISMATCH, "The request holds the same intent more than once.")


async def same_intent(
    ctx: Context, matched: Matched, claim: Claim, decision: Decision
) -> list[Finding]:
    """Looks for calls with this intent and another payload. That needs state, so it comes late."""
    findings, claim.intents = list[Finding](), {}
    account = matched.account
    own = _intents(matched, decision, matched.call.identity)
    own |= _intents(matched, decision, account.claimed) if account.claimed else {}
    for_released: list[Op] = []
    for name, rule in (_intents(matched, decision, account.released) | own).items():
        names = [keys.lock(name), keys.last_applied(name)]
        entries = await ctx.store.read(names)
        found = await ctx.ledger.get_many([e.value.decode() for e in entries if e])
        others = [other for other in found if other and name in (*other.intents, *other.locks)]
        for other in (other for other in others if not _is_equal(matched, other)):
            is_anothers = name not in own and account.is_narrower and len(other.claims) > 1
            if is_anothers or (other.id in claim.equals and rule.scope == "identity"):
                continue
            is_open, age = other.state in LOCKING, ctx.store.now() - other.settled_at
            if not is_open and not (other.state is State.APPLIED and age < rule.window):
                continue
            did = "was sent" if is_open else "ran"
            reason = f"Call {other.id} {did} with the same intent and another payload."
            if rule.after(0 if is_open else age) != "hold":
                if is_open:
                    reason += (
                        " Its outcome is open; send that call again, unchanged, for its result."
                    )
                raise Refusal(Verdict.MISMATCH, Redacted(reason), repeats=other.id)
            findings.append(Repeat(f"intent {other.id}", reason, repeats=other.id))
            if is_open and findings[-1].id in claim.record.approved:
                await locks.take(ctx, claim, [name])
                raise locks.StartOver
        if name in own:
            claim.intents[name] = [*unchanged(names, entries), *for_released]
            for_released = []
        elif not any(other.state in (*LOCKING, State.APPLIED) for other in others):
            # A released replica knows the intent only by this name. It follows the pointer and
            # looks at the record's state; this version sees that the record lacks the name.
            pointer = Put(names[1], matched.call.id.encode(), rule.window + KEEP_MARGIN)
            for_released += [*unchanged(names, entries), pointer]
    return findings


async def _commit(ctx: Context, plan: Judged, tx: Transaction) -> None:
    if rule := plan.action.dedupe:
        tx.record.keep = max(tx.record.keep, rule.window + rule.retry + KEEP_MARGIN)
    if header := plan.action.upstream_key:
        tx.record.upstream_key = plan.call.request.headers.get(header) or plan.call.id


GUARD = Guard(
    lambda policy, api, action, effect: effect == "write", keys=_keys, check=_check, commit=_commit
)
