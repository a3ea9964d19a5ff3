"""Stops a run that goes round in circles: up to 8 calls, again and again, with unchanged answers.

For each cycle length, the history counts how many calls in a row have equalled the one that far
back. So a call costs the same however long the run is.

Polling and backing off are no loops: a cycle does not count if each of its calls came after a pause
and is a read, a write that is meant to be repeated, or was answered with a rate limit.
"""

import contextlib
import math
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from checkvalve.core import codec
from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Reply
from checkvalve.core.ids import digest
from checkvalve.core.lifecycle import State
from checkvalve.core.values import Redacted
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.guards.freezes import MustFreeze
from checkvalve.engine.stages import Committed, Guard, Matched, Result
from checkvalve.engine.state import keys
from checkvalve.policy.model import Loops
from checkvalve.store.base import Op, Put
from checkvalve.wire.hints import retry_after

LONGEST_CYCLE = 8
_PAUSE = 0.9  # a second, less what timers are off by
_PATIENT = "~"  # before the answer of a call that waited; the stored fields are fixed
_MOST_CACHED = 5000
_AT = b'{"at":'  # how a stored history starts, so that an outdated one need not be parsed


class Answered(NamedTuple):
    call: str
    answer: str
    is_write: bool
    label: str
    at: float


class History(Struct):
    """A run's latest calls, in which repeats and cycles are looked for."""

    at: float = 0.0
    seen: list[Answered] = []  # the oldest first
    # By cycle length less one: the length of the streak, and when it began.
    streaks: list[tuple[int, float]] = []

    def after(self, new: Answered, window: float) -> "History":
        streaks: list[tuple[int, float]] = []
        is_patient, answer = new.answer.startswith(_PATIENT), new.answer.lstrip(_PATIENT)
        for back, earlier in enumerate(reversed(self.seen)):
            count, since = self.streaks[back] if back < len(self.streaks) else (0, 0)
            if is_patient or earlier.call != new.call or earlier.answer.lstrip(_PATIENT) != answer:
                streaks.append((0, 0))
            elif count and new.at - since <= window:
                streaks.append((count + 1, since))
            else:
                streaks.append((1, earlier.at))
            is_patient = is_patient and earlier.answer.startswith(_PATIENT)
        return History(new.at, [*self.seen, new][-LONGEST_CYCLE:], streaks)

    def cycle_with(self, call: str, rule: Loops, now: float) -> tuple[list[Answered], int] | None:
        """The cycle that this call belongs to, if it has been made as often as is allowed."""
        for length, (count, since) in enumerate(self.streaks, 1):
            if count and now - since <= rule.window:
                cycle = self.seen[-length:]
                most = rule.writes if any(seen.is_write for seen in cycle) else rule.reads
                if count >= length * (most - 1) and any(seen.call == call for seen in cycle):
                    return cycle, most
        return None


class _Newest(dict[str, History]):
    """By run: what this process has just added, which a call already on its way has not read."""


class _Shared(dict[tuple[str, str], None]):
    """The ambiguous calls that have been counted, by turn and fingerprint."""


def _rule(matched: Matched) -> Loops | None:
    is_exempt = matched.is_again or matched.is_streamed or matched.is_protocol_only
    return None if is_exempt or not matched.call.fingerprint else matched.action.loops


def _history(ctx: Context, matched: Matched) -> History:
    local = ctx.local(_Newest).get(matched.call.run) or History()
    entry = matched.stored.get(keys.loop(matched.call.run))
    if entry and float(entry.value[len(_AT) : entry.value.index(b",")]) > local.at:
        return codec.decode(entry.value, History)
    return local


def _cycle(ctx: Context, matched: Matched, rule: Loops) -> tuple[list[Answered], int] | None:
    return _history(ctx, matched).cycle_with(matched.call.fingerprint[:16], rule, ctx.store.now())


def _screen(ctx: Context, matched: Matched) -> None:
    if (
        not matched.alternatives
        and (rule := _rule(matched))
        and (found := _cycle(ctx, matched, rule))
    ):
        cycle = " -> ".join(seen.label for seen in found[0])
        made = f"it has made [{cycle}] {found[1]} times, with the same answers"
        reason = Redacted(f"This run is in a loop: {made}.")
        if rule.then == "block":
            raise Refusal(Verdict.BLOCKED, reason, is_final=False)
        raise MustFreeze(reason, rolls_back=rule.then == "rollback")


def note(
    ctx: Context, matched: Matched, arrived_at: float, answer: str, pause: float = math.inf
) -> list[Op]:
    """For a call that has its final answer. After such a pause, it is no step of a loop."""
    if not (rule := _rule(matched)):
        return []
    if matched.alternatives:
        each = _uncounted(ctx, matched)
        return [op for one in each for op in note(ctx, one, arrived_at, answer, pause)]
    call, history, newest = matched.call, _history(ctx, matched), ctx.local(_Newest)
    name = call.fingerprint[:16]
    # Parallel calls are no loop: this one started before the previous equal call was answered.
    last = max([seen.at for seen in history.seen if seen.call == name], default=arrived_at)
    if last > arrived_at:
        return []
    answer = _PATIENT + answer if arrived_at - last >= pause else answer
    label = call.action or call.operation or f"{call.method} {matched.redactor.url(call.path)}"
    new = Answered(name, answer, matched.is_write, str(label)[:60], ctx.store.now())
    newest.pop(call.run, None)
    if len(newest) >= _MOST_CACHED:
        del newest[next(iter(newest))]
    history = newest[call.run] = history.after(new, rule.window)
    return [Put(keys.loop(call.run), codec.encode(history), rule.window + 60)]


def _uncounted(ctx: Context, matched: Matched) -> Iterator[Matched]:
    """Twenty conversations that read one record at once have each read it only once."""
    counted = ctx.local(_Shared)
    for one in matched.alternatives:
        assert one.call.link
        if (name := (one.call.link.fits[0].turn, one.call.fingerprint)) not in counted:
            if len(counted) >= _MOST_CACHED:
                del counted[next(iter(counted))]
            counted[name] = None
            yield one


def forget(ctx: Context, run: str) -> Op:
    return Put(keys.loop(run), codec.encode(History(ctx.store.now())), 3600)


def answer_name(ctx: Context, matched: Matched, reply: Reply) -> str:
    """Equal for two replies that say the same, whatever their ids."""
    message = matched.message
    if matched.call.operation and message.proves_by_body:
        with contextlib.suppress(Unreadable):
            said = [message.answer(reply, ctx.bounds, op).body for op in message.operations]
            return digest(reply.status, said)[:16]
    return f"{reply.status}:{zlib.crc32(reply.body):x}"


async def _settle(ctx: Context, sent: Committed, result: Result) -> None:
    if result.checksum is None or result.state is State.UNKNOWN:
        return
    answer = Verdict.UNVERIFIED if result.withheld else f"{result.status}:{result.checksum:x}"
    if result.reply and sent.call.operation and not result.withheld:
        answer = answer_name(ctx, sent, result.reply)
    wait = retry_after(result.reply, ctx.store.now()) if result.reply else None
    is_poll = not sent.is_write or (sent.action.repeatable and result.state is State.APPLIED)
    may_repeat = not result.withheld and (is_poll or result.status == 429 or wait is not None)
    pause = _PAUSE * min(1.0, wait or 1.0) if may_repeat else math.inf
    result.ops += note(ctx, sent, sent.record.created_at, answer, pause)


GUARD = Guard(
    lambda policy, api, action, effect: action.loops,
    keys=lambda matched: [keys.loop(matched.call.run)],
    screen=_screen,
    settle=_settle,
    outlasts_shadow=True,
)
