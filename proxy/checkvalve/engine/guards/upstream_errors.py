"""Keeps the start of an error reply for a reviewer, who would otherwise see only its status.

That is done here, as only the call's own redactor knows the secrets that the reply may quote.
"""

import contextlib

from checkvalve.core import codec
from checkvalve.core.errors import Unreadable
from checkvalve.core.lifecycle import State
from checkvalve.core.values import as_text
from checkvalve.engine.context import Context
from checkvalve.engine.stages import Committed, Guard, Result
from checkvalve.engine.state.items import error_key
from checkvalve.store.base import Put
from checkvalve.wire.payload import reply_data

_LONGEST = 600


async def _settle(ctx: Context, sent: Committed, result: Result) -> None:
    was_reviewed = sent.record.expires_at or sent.record.reviewer
    is_wanted = result.state is State.UNKNOWN or (result.state is State.FAILED and was_reviewed)
    if is_wanted and sent.is_tracked and result.reply and result.reply.body:
        with contextlib.suppress(Unreadable):
            data, _ = reply_data(result.reply, ctx.bounds)
            said = as_text(sent.redactor.seeing(data).computed(data))[:_LONGEST]
            result.ops.append(Put(error_key(sent.call.id), codec.encode(said), ctx.store.retention))


GUARD = Guard(lambda policy, api, action, effect: effect == "write", settle=_settle)
