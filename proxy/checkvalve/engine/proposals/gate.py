"""Stands between a model and the agent, and lets no byte of a tool call pass before its verdict.

A stream passes event by event until its first tool call. The rest waits for the stream's end: only
then is it known that the calls are whole, and that no later event changes them. The gate comes
before the conversation's `Listener`, which so hears the reply as the agent does.
"""

import asyncio
import contextlib
from dataclasses import replace

from checkvalve.core.errors import StoreError, Unreadable
from checkvalve.core.http import Reply
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.conversations.asking import Asked
from checkvalve.engine.conversations.following import Following
from checkvalve.engine.conversations.listening import UNREADABLE
from checkvalve.engine.errors import refusal_for
from checkvalve.engine.observing import Observed
from checkvalve.engine.ports import Client
from checkvalve.engine.proposals import restoring, results
from checkvalve.engine.proposals.judging import Judging, Ruling, Submit
from checkvalve.engine.send.relay import refusal_reply
from checkvalve.engine.stages import Matched
from checkvalve.engine.state.records import Record
from checkvalve.wire import dialects
from checkvalve.wire.compression import encodings
from checkvalve.wire.transcripts.editing.drafts import Draft
from checkvalve.wire.transcripts.formats import brings_unread_calls, format_of

KEEP_ALIVE = 5.0
_UPGRADE_REQUIRED = 426  # on which clients fall back to HTTP
_OF_THE_BYTES = ("Content-Length", "Content-Encoding", "ETag", "Content-Digest")


async def wrap(
    ctx: Context, matched: Matched, record: Record, client: Client, submit: Submit
) -> Client:
    """Raises a Refusal for a request whose reply could bring tool calls round the gate."""
    policy, request, transcript = matched.policy, matched.call.request, matched.api.transcript
    if not (transcript and ctx.dividing.conversations):
        return client
    if matched.is_websocket:
        reason = "A conversation cannot be read on a WebSocket. Send it over HTTP."
        raise Refusal(Verdict.BLOCKED, reason, status=_UPGRADE_REQUIRED)
    is_enforced = not all(api.shadow for api in policy.tool_apis)
    if is_enforced and brings_unread_calls(request):
        reason = "A policy names tools, and the tool calls in this route's replies are not judged."
        raise Refusal(Verdict.BLOCKED, reason)
    if not (policy.tool_apis and format_of(transcript, request)):
        return client
    try:
        asked = _asked(matched)
        await results.take(ctx, asked)
        await restoring.restore(ctx, asked, request)
    except Exception as error:
        if is_enforced:
            raise refusal_for(error) from None
        return client
    return Gate(Judging(ctx, asked, submit, client), matched, record, is_enforced)


def _asked(matched: Matched) -> Asked:
    following = matched.follower if isinstance(matched.follower, Following) else None
    if not (following and following.asked):
        cause = (following and following.problem) or matched.problem
        if isinstance(cause, Unreadable):
            raise type(cause)(f"The tool calls in its reply could not be judged. {cause}")
        raise cause or StoreError("its conversation could not be looked up")
    if following.asked.transcript.is_background:
        raise Unreadable("The tool calls of a background response cannot be judged. Turn that off.")
    return following.asked


class Gate(Observed):
    def __init__(
        self, judging: Judging, matched: Matched, record: Record, is_enforced: bool
    ) -> None:
        super().__init__(judging.agent)
        self._judging, self._ctx, self._asked = judging, judging.ctx, judging.asked
        self._matched, self._record, self._is_enforced = matched, record, is_enforced
        self._head: Reply | None = None  # None for an error, which passes as it is
        self._draft: Draft | None = None
        # In shadow mode, the head of a reply that may yet have to pass as it came: one that is no
        # stream, or a compressed stream until an event of it has been read.
        self._given: Reply | None = None
        self._pieces: list[bytes] = []  # and its body, as it came
        self._has_begun = self._is_over = self._is_unjudged = False
        self._pulse: asyncio.Task[None] | None = None

    async def send(self, reply: Reply) -> bool:
        if not self._open(reply):
            return await super().send(reply)
        if self._head and self._draft and self._draft.is_stream and not self._given:
            await self._begin(self._head)
        return await self.end(reply.body)

    async def begin(self, head: Reply) -> None:
        if not self._open(head):
            await super().begin(head)
        elif self._head and self._draft and self._draft.is_stream and not self._given:
            await self._begin(self._head)

    async def _begin(self, head: Reply) -> None:
        self._has_begun = True
        await super().begin(head)

    def _open(self, head: Reply) -> bool:
        self._stop_pulse()
        self._head = None
        if 200 <= head.status < 300:
            self._head = replace(head, headers=head.headers.copy(), body=b"")
            for name in _OF_THE_BYTES:
                self._head.headers.popall(name, None)
            self._draft = Draft(self._asked.form, head.headers, self._ctx.bounds)
            is_plain_stream = self._draft.is_stream and not encodings(head.headers)
            self._given = None if self._is_enforced or is_plain_stream else head
            self._pieces = []
        return self._head is not None

    async def write(self, piece: bytes) -> bool:
        if not (self._head and (draft := self._draft)):
            return await super().write(piece)
        if self._is_over:
            return False
        if self._is_unjudged:
            return await self._pass_unjudged(draft, piece, is_last=False)
        self._pieces += [piece] if self._given else []
        try:
            return await self._pass(draft, draft.feed(piece))
        except Unreadable as error:
            return await self._give_up(self._head, draft, error, is_last=False)

    async def _pass(self, draft: Draft, passing: bytes) -> bool:
        if self._head and self._given and (passing or draft.is_keeping):
            self._given, self._pieces = None, []
            await self._begin(self._head)
        if draft.is_keeping and not self._pulse:
            self._pulse = asyncio.create_task(self._keep_alive(draft))
        return await super().write(passing) if passing else self.connected

    async def _pass_unjudged(self, draft: Draft, piece: bytes, *, is_last: bool) -> bool:
        with contextlib.suppress(Unreadable):
            draft.keep(piece)
        rest = bytes(draft.kept)
        draft.kept.clear()
        if not draft.is_undecodable:
            return await (super().end if is_last else super().write)(rest)
        await super().write(rest)
        self.abort()  # as the agent's own decoder would fail here; an end would make it look whole
        self._is_over = True
        return False

    async def _keep_alive(self, draft: Draft) -> None:
        waited = 0.0
        while self.connected:
            await asyncio.sleep(KEEP_ALIVE)
            waited += KEEP_ALIVE if self._is_enforced else 0  # shadow mode adds no text
            await super().write(b"".join(map(draft.event, draft.editor.keep_alive(waited))))

    def _stop_pulse(self) -> None:
        if self._pulse:
            self._pulse.cancel()

    def abort(self) -> None:
        self._stop_pulse()
        if not self._is_over:
            super().abort()

    async def end(self, piece: bytes) -> bool:
        if not ((head := self._head) and (draft := self._draft)):
            return await super().end(piece)
        if self._is_over or self._is_unjudged:
            return not self._is_over and await self._pass_unjudged(draft, piece, is_last=True)
        rulings: list[Ruling] = []
        self._pieces += [piece] if self._given else []
        try:
            await self._pass(draft, draft.feed(piece))
            calls = draft.calls()
            rulings = await self._judging.rule_on(calls if self.connected else [], draft.text)
            if not self.connected:
                await self._take_back(rulings, "The agent left before it had the call.")
                return False
            self._stop_pulse()  # the rest must fit all that has been sent
            rest = draft.rest([ruling.refusal for ruling in rulings])
            await self._store(draft, rulings)
        except Exception as error:
            await self._take_back(rulings, "The model's reply was withheld.")
            return await self._give_up(head, draft, error, is_last=True)
        finally:
            self._stop_pulse()
        return await self._finish(head, rest)

    async def _finish(self, head: Reply, rest: bytes) -> bool:
        if self._has_begun:
            return await super().end(rest)
        return await super().send(replace(head, body=rest))

    async def _store(self, draft: Draft, rulings: list[Ruling]) -> None:
        ctx, asked = self._ctx, self._asked
        ops = results.expected(ctx, asked, rulings) + restoring.remembered(ctx, asked, draft.editor)
        if ops:
            await ctx.store.commit(ops)

    async def _take_back(self, rulings: list[Ruling], why: str) -> None:
        with contextlib.suppress(StoreError):
            for ruling in rulings:
                await self._judging.take_back(ruling, why)

    async def _give_up(self, head: Reply, draft: Draft, error: Exception, *, is_last: bool) -> bool:
        """Withholds the rest of the reply. In shadow mode, lets it pass unjudged."""
        self._stop_pulse()
        ctx, matched, record = self._ctx, self._matched, self._record
        follows = "is withheld" if self._is_enforced else "would be withheld"
        reason = matched.redactor.text(
            f"The model's reply {follows}, as its tool calls could not be judged. "
            f"{refusal_for(error).reason}"
        )
        event = record.event(UNREADABLE, ctx.store.now(), reason)
        ctx.background.spawn(ctx.store.commit([record.log(event)]))
        if self._given:  # it may be past decoding
            self._head, body = None, b"".join(self._pieces)
            if is_last:
                return await super().send(replace(self._given, body=body))
            await super().begin(self._given)
            return await super().write(body)
        if not self._is_enforced:
            self._is_unjudged = True
            return await self._pass_unjudged(draft, b"", is_last=is_last)
        self._is_over, refusal = True, Refusal(Verdict.UNVERIFIED, reason)
        if self._has_begun:
            text = dialects.message(refusal, record.id)
            await super().end(draft.event(draft.editor.error_event(refusal.verdict, text)))
        else:
            await super().send(refusal_reply(refusal, record.id, matched.api.dialect))
        return False
