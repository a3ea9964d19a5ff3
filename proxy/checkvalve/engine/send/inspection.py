"""Shows the guards a successful reply before the agent has it: whole, or an event at a time."""

import contextlib
import itertools
from collections.abc import Awaitable, Callable

from checkvalve.core.call import Scope
from checkvalve.core.errors import TooLarge, Unreadable
from checkvalve.core.http import Reply, media_type
from checkvalve.core.values import Redacted
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.guards import limits, state
from checkvalve.engine.guards.reply_checks import has_invariants
from checkvalve.engine.stages import Committed, Inspection, Result
from checkvalve.engine.upstream.own_requests import Access
from checkvalve.eventlog.events import SummaryUse, Unenforced
from checkvalve.policy.expressions import FAILURES
from checkvalve.wire.compression import stream_decoder
from checkvalve.wire.jsontext import parse_json
from checkvalve.wire.protocols import aws_events
from checkvalve.wire.protocols.base import Answer
from checkvalve.wire.protocols.sse import EventReader


def _is_stream(head: Reply) -> bool:
    return media_type(head.headers) in ("text/event-stream", aws_events.MEDIA_TYPE)


def needs_whole(sent: Committed, head: Reply) -> bool:
    """A model's name and a budget alone can also be read from a stream as it passes."""
    if not any(guard.inspect for guard in sent.guards) or not (
        sent.is_write or 200 <= head.status < 300
    ):
        return False
    if has_invariants(sent) or any(action.checks_reply for action in sent.actions):
        return True
    is_observed = any(action.observes_reply for action in sent.actions)
    return is_observed and (not _is_stream(head) or sent.message.watcher(head) is not None)


async def inspect(ctx: Context, sent: Committed, result: Result) -> None:
    scopes: list[Scope] = []
    try:
        if result.reply is None:
            raise Unreadable("The reply broke off, or is too large.")
        answers = [sent.answer(ctx, result.reply, call) for call in sent.calls]
        afters = await _read_again(ctx, sent, result)
        parts = zip(sent.decision.scopes, sent.calls, answers, afters, strict=True)
        scopes = [{**s, **call.scope(), **a.scope(), "after": after} for s, call, a, after in parts]
        for guard in sent.guards:
            if guard.inspect and not result.withheld:
                guard.inspect(ctx, sent, Inspection(answers, scopes), result)
    except (Refusal, *FAILURES) as error:
        cause = sent.redactor.seeing(scopes).error(error)
        is_unread = not scopes and (result.reply is None or isinstance(error, TooLarge))
        if result.reply is None and all(action.only_summarises for action in sent.actions):
            result.summary_use = SummaryUse(used=False, lost=cause)
        elif not (is_unread and _only_counts(sent) and limits.estimate(ctx, sent, result)):
            result.withheld = Redacted(f"Its result could not be checked. {cause}")
    if result.withheld and sent.call.shadow:
        result.unenforced = Unenforced(Verdict.UNVERIFIED, result.withheld)
        result.withheld = Redacted()


def _only_counts(sent: Committed) -> bool:
    is_checked = any(action.checks_reply or action.model for action in sent.actions)
    return not (is_checked or has_invariants(sent))


async def _read_again(ctx: Context, sent: Committed, result: Result) -> list[Scope]:
    afters: list[Scope] = [{} for _ in sent.calls]
    if any("after" in action.reads for action in sent.actions):
        await state.load(ctx, sent, result.after)
        afters = [result.after.state, *result.after.other_states]
    if has_invariants(sent):  # by the names that they had before: the write may have cut a link
        await state.fetch(ctx, Access.of(sent), sent.facts.fetched, result.after)
    return afters


def stream_reader(
    ctx: Context, sent: Committed, head: Reply, result: Result
) -> Callable[[bytes], Awaitable[None]] | None:
    """Is to be given each piece. What an event says is stored before the agent has that event."""
    readers = [guard.inspect for guard in sent.guards if guard.reads_streams and guard.inspect]
    if not (
        readers and sent.action.observes_reply and _is_stream(head) and 200 <= head.status < 300
    ):
        return None
    result.is_stream = True
    is_binary = media_type(head.headers) == aws_events.MEDIA_TYPE
    events = aws_events.FrameReader(ctx.bounds.size) if is_binary else EventReader()
    commits = itertools.count(1)
    decode = stream_decoder(head.headers, ctx.bounds.size)

    async def read(piece: bytes) -> None:
        with contextlib.suppress(Unreadable):
            for data in events.feed(decode(piece)):
                with contextlib.suppress(Unreadable):
                    answer = Answer(
                        head, parse_json(data.decode(errors="replace"), ctx.bounds.depth)
                    )
                    scopes = [{**scope, **answer.scope()} for scope in sent.decision.scopes]
                    for reader in readers:
                        with contextlib.suppress(*FAILURES):  # most events say nothing of the kind
                            reader(ctx, sent, Inspection([answer], scopes, is_partial=True), result)
        if ops := result.if_applied:
            result.if_applied = []
            await ctx.commit_once(f"{sent.call.id}:{next(commits)}", ops)

    return read
