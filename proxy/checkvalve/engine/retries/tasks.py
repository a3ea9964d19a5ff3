"""MCP tasks. A call that is answered with a task's handle stays unknown until the task has ended.

Checkvalve does not poll. It learns of the end from the agent's own `tasks/get` or `tasks/result`.
"""

import contextlib
from typing import Any

from checkvalve.core.errors import StoreError, Unreadable
from checkvalve.core.http import Headers, Reply
from checkvalve.core.ids import digest
from checkvalve.core.lifecycle import State
from checkvalve.core.values import ABSENT, Redacted, dig
from checkvalve.engine import kept
from checkvalve.engine.context import Context
from checkvalve.engine.guards.read_back import NO_ANSWER
from checkvalve.engine.retries.read_back import as_sent, with_beliefs
from checkvalve.engine.send.outcomes import classify
from checkvalve.engine.send.settle import ask_guards, store_outcome
from checkvalve.engine.stages import Committed, Matched, Result
from checkvalve.engine.state import keys
from checkvalve.engine.state.records import Record
from checkvalve.store.base import Conflict, Delete, Put
from checkvalve.wire.protocols.mcp import McpMessage, stored_response

_NO_SUCH_TASK = -32602


def _key(sent: Matched, task_id: Any) -> str:
    return keys.task(digest(sent.api.name, sent.base.site, task_id))


def began(ctx: Context, sent: Committed, result: Result) -> None:
    """Keeps the handle for a retry, and the request for when the task ends."""
    if not result.task or not result.to_replay:
        return
    tx, handle = ctx.ledger.begin(sent.record), keys.task_handle(sent.call.id)
    if keys.request(sent.call.id) not in sent.record.sealed or not sent.record.read_back:
        with contextlib.suppress(Unreadable):
            kept.keep(ctx, sent, tx, sent.facts.when_held)
    result.ops += [op._replace(ttl=ctx.keep) for op in tx.ops if isinstance(op, Put)]
    reply = result.to_replay
    result.ops += [
        ctx.vault.put(handle, list(reply.headers.items()), ctx.keep, reply.body),
        Put(_key(sent, result.task), sent.call.id.encode(), ctx.keep),
    ]


async def handle_of(ctx: Context, record: Record) -> Reply | None:
    """The reply that began the call's task, while that is running."""
    key = keys.task_handle(record.id)
    if not (entry := (await ctx.store.read([key]))[0]):
        return None
    headers, body = ctx.vault.open(key, entry.value)
    return Reply(200, Headers(map(tuple, headers)), body)


async def polled(ctx: Context, poll: Committed, result: Result) -> None:
    """If this fails, the call stays unknown, and the agent's next poll or a person settles it."""
    message = poll.message
    if not (isinstance(message, McpMessage) and result.reply) or message.is_batch:
        return
    if (method := dig(message.entries, "0.method")) not in ("tasks/get", "tasks/result"):
        return
    with contextlib.suppress(StoreError, Conflict, *NO_ANSWER):
        (entry,) = await ctx.store.read([_key(poll, poll.call.args.get("taskId"))])
        record = await ctx.ledger.get(entry.value.decode()) if entry else None
        if record and record.state is State.UNKNOWN:
            for response in message.responses(result.reply, ctx.bounds).values():
                await _settle(ctx, record, response, is_result=method == "tasks/result")


async def _settle(ctx: Context, record: Record, response: Any, *, is_result: bool) -> None:
    status = "" if is_result else dig(response, "result.status")
    is_lost = dig(response, "error.code") == _NO_SUCH_TASK
    if is_lost or status == "cancelled":
        what = "The upstream no longer knows its task" if is_lost else "Its task was cancelled"
        result = Result(State.UNKNOWN, Redacted(f"{what}, and it may have run."))
    elif status == "failed":
        result = Result(State.FAILED, Redacted("Its task failed."))
    elif status == "completed" or (is_result and "result" in response):
        output = dig(response, "result" if is_result else "result.result")
        result = await _completed(ctx, record, output)
    else:
        return
    result.ops.append(Delete(keys.task_handle(record.id)))
    if result.state is not State.UNKNOWN:
        result.ops.append(Delete(keys.request(record.id)))
    await store_outcome(ctx, ctx.ledger.begin(record), result)


async def _completed(ctx: Context, record: Record, output: Any) -> Result:
    sent, _ = await as_sent(ctx, record)
    result = Result(State.APPLIED, Redacted("Its task was completed."), 200)
    result.to_replay = await handle_of(ctx, record)
    if isinstance(output, dict):
        result.reply = stored_response({"result": output})
        classify(ctx, sent, result.reply, result)
        if dig(sent.payload.json, "params.task") in (None, ABSENT):  # else it expects a handle
            result.to_replay = result.reply
    if result.state is State.APPLIED:
        sent = await with_beliefs(ctx, sent)
        await ask_guards(ctx, sent, result)
    return result
