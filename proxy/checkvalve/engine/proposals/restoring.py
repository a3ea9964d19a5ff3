"""Keeps a Responses conversation valid after a refusal. `editing.stand_ins` says how, and why."""

from checkvalve.core.http import Request
from checkvalve.engine.context import Context
from checkvalve.engine.conversations import asking, stored
from checkvalve.engine.conversations.asking import Asked
from checkvalve.policy.model import DAY
from checkvalve.store.base import Delete, Op
from checkvalve.wire.compression import decompress
from checkvalve.wire.transcripts.base import reading
from checkvalve.wire.transcripts.editing import stand_ins
from checkvalve.wire.transcripts.editing.base import Editor
from checkvalve.wire.transcripts.editing.responses import ResponsesEditor
from checkvalve.wire.transcripts.editing.stand_ins import StandIn
from checkvalve.wire.transcripts.responses import Responses

_KEEP = 30 * DAY  # as long as OpenAI keeps a response


def _key(ctx: Context, asked: Asked, name: str) -> str:
    """Under a message's id it has that one, and under a history's name all that it ends in."""
    return f"stand-ins:{ctx.vault.name(asked.sender.agent, name)}"


def remembered(ctx: Context, asked: Asked, editor: Editor) -> list[Op]:
    if not isinstance(editor, ResponsesEditor):
        return []
    made, thread = editor.stand_ins, asked.transcript.thread
    if not made:
        return [Delete(_key(ctx, asked, thread))] if thread else []
    named = {each.id: [each] for each in made} | dict.fromkeys((editor.id, thread), made)
    return [ctx.vault.put(_key(ctx, asked, n), each, _KEEP) for n, each in named.items() if n]


async def restore(ctx: Context, asked: Asked, request: Request) -> None:
    """Raises Unreadable or StoreError."""
    form, transcript = asked.form, asked.transcript
    if not isinstance(form, Responses):
        return
    given = await asking.copy_body(request, ctx.bounds) or b""
    body = decompress(given, request.headers, ctx.bounds.size)
    history = transcript.previous or transcript.thread
    keys = {name: _key(ctx, asked, name) for name in (history, *stand_ins.ids_in(body)) if name}
    found = await stored.load(ctx, list(keys.values()), list[StandIn])
    known = {each.id: each for some in found.values() for each in some}
    owed = found.get(keys.get(history, ""), [])
    if owed or stand_ins.may_have_any(body):
        with reading(form, "request"):
            body = form.with_messages(body, lambda items: stand_ins.restored(items, known, owed))
        request.body = body
        request.headers.popall("Content-Encoding", None)
        request.headers["Content-Length"] = str(len(body))
        await asking.copy_body(request, ctx.bounds)  # so that no event quotes it
