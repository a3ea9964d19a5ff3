"""Moves a call from its caller's run to a child: that of its request, or of its conversation."""

from dataclasses import replace

from checkvalve.core.call import Call, Caller
from checkvalve.core.errors import StoreError
from checkvalve.core.http import Request
from checkvalve.core.links import Fit, Link
from checkvalve.engine.context import Context
from checkvalve.engine.conversations import asking, linking
from checkvalve.engine.conversations.following import Following
from checkvalve.engine.conversations.stored import Sender
from checkvalve.engine.request import child_runs
from checkvalve.engine.request.routing import Route
from checkvalve.engine.state.accounts import Account
from checkvalve.wire.payload import Payload
from checkvalve.wire.protocols.base import Message
from checkvalve.wire.transcripts.base import Format
from checkvalve.wire.transcripts.formats import format_of


class Placing:
    """For one new call: `copy_question` before its body is taken in, and `place` after."""

    def __init__(self, ctx: Context, route: Route) -> None:
        self._ctx, self._route = ctx, route
        self._question: tuple[Format, bytes | None] | None = None
        self.following: Following | None = None
        self.outage: StoreError | None = None

    async def copy_question(self, request: Request) -> None:
        transcript = self._ctx.dividing.conversations and self._route.api.transcript
        if transcript and (form := format_of(transcript, request)):
            self._question = form, await asking.copy_body(request, self._ctx.bounds)

    async def place(
        self, call: Call, account: Account, caller: Caller, payload: Payload, message: Message
    ) -> tuple[Call, Account]:
        ctx, request = self._ctx, call.request
        if caller.link:
            return in_conversation(call, account, caller.link)
        hints = child_runs.hints_of(ctx, self._route.api, request, message, caller)
        lasting = child_runs.below(call.run, hints.lasting)
        if hints.child:
            call.run = call.memory_from = child_runs.below(call.run, hints.child)
            account = replace(account, run=child_runs.below(account.run, hints.child))
        if not ctx.dividing.conversations:
            return call, account
        sender = Sender(
            call.agent, lasting, bool(caller.run), hints.request, hints.trace, hints.meta
        )
        self.following = Following(sender)
        if self._question:
            await self.following.read_question(ctx, call, *self._question)
            return call, account
        try:
            link = await linking.link(ctx, sender, request, payload, message, self._route.base.path)
        except StoreError as outage:
            link, self.outage = Link(lasting), outage
        fit = link.fit
        if fit and caller.run and not linking.is_within(fit.run, lasting):
            # The call names a customer's run, and the model's calls do not. That run it keeps.
            link.fits = [Fit(call.run, fit.believer, fit.turn, fit.place, fit.slots)]
        return in_conversation(call, account, link)


def in_conversation(call: Call, account: Account, link: Link) -> tuple[Call, Account]:
    if not (fit := link.fit):
        return replace(call, link=link), account
    moved = replace(call, link=link, run=fit.run, memory_from=fit.run)
    return moved, replace(account, run=fit.believer)


def alternatives(call: Call, account: Account) -> list[tuple[Call, Account]]:
    """An ambiguous call, as it would be in each conversation that it fits."""
    if not (link := call.link) or not link.is_ambiguous:
        return []
    return [
        in_conversation(call, account, Link(link.callers_run, "values", [fit])) for fit in link.fits
    ]
