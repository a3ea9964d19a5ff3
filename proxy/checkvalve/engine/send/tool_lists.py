"""Leaves hidden tools, and those that are not as pinned, out of the lists that an agent gets."""

from dataclasses import replace
from typing import Any

from checkvalve.core.errors import StoreError, Unreadable
from checkvalve.core.http import Reply, media_type
from checkvalve.core.values import compact, dig
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.guards import tools
from checkvalve.engine.observing import Observed
from checkvalve.engine.ports import Client
from checkvalve.engine.send.relay import refusal_reply
from checkvalve.engine.stages import Matched
from checkvalve.wire.compression import stream_decoder, too_large
from checkvalve.wire.jsontext import parse_json
from checkvalve.wire.protocols.mcp import McpMessage
from checkvalve.wire.protocols.sse import EventReader


def wrap(ctx: Context, matched: Matched, client: Client) -> Client:
    api, message = matched.api, matched.message
    if (api.pins_tools or api.hidden_tools) and isinstance(message, McpMessage):
        lists = [entry for entry in message.entries if dig(entry, "method") == "tools/list"]
        if lists:
            is_first = any(not isinstance(dig(entry, "params.cursor"), str) for entry in lists)
            return _Filtered(ctx, matched, client, is_first)
    return client


class _Filtered(Observed):
    """A stream passes an event at a time, without ids, so that it cannot be resumed unseen."""

    def __init__(self, ctx: Context, matched: Matched, client: Client, is_first: bool) -> None:
        super().__init__(client)
        self._ctx, self._matched, self._is_first = ctx, matched, is_first
        self._events: EventReader | None = None
        self._body, self._size, self._has_failed = bytearray(), 0, False

    async def send(self, reply: Reply) -> bool:
        if not reply.body or not 200 <= reply.status < 300:
            return await super().send(reply)
        await self.begin(reply)
        return await self.end(reply.body)

    async def begin(self, head: Reply) -> None:
        self._head = replace(head, headers=head.headers.copy(), body=b"")
        self._encoded = head.headers
        for name in ("Content-Length", "Content-Encoding", "ETag"):
            self._head.headers.popall(name, None)
        if media_type(head.headers) == "text/event-stream":
            self._events = EventReader()
            await super().begin(self._head)

    async def write(self, piece: bytes) -> bool:
        if self._has_failed:
            return False
        try:
            if not self._size:
                self._decode = stream_decoder(self._encoded, self._ctx.bounds.size + 1)
            self._size += len(piece)
            data = self._decode(piece)
            self._body += data
            if len(self._body) > self._ctx.bounds.size:
                raise too_large(self._ctx.bounds.size)
            for event in self._events.feed(data) if self._events else ():
                if event.strip():
                    await super().write(_event(await self._filtered(event)))
        except (Unreadable, StoreError) as error:
            await self._refuse(error)
        return self.connected and not self._has_failed

    async def end(self, piece: bytes) -> bool:
        if not await self.write(piece):
            return False
        if self._events:
            return await super().end(b"")
        try:
            body = bytes(self._body)
            body = await self._filtered(body) if 200 <= self._head.status < 300 else body
        except (Unreadable, StoreError) as error:
            await self._refuse(error)
            return False
        return await super().send(replace(self._head, body=body))

    async def _filtered(self, text: bytes) -> bytes:
        ctx, matched = self._ctx, self._matched
        data: Any = parse_json(text.decode(errors="replace"), ctx.bounds.depth)
        for response in data if isinstance(data, list) else [data]:
            if isinstance(dig(response, "result.tools"), list):
                page = response["result"]
                kept = await tools.offered(ctx, matched.api, page, is_first=self._is_first)
                page["tools"] = page["tools"] if matched.call.shadow else kept
        return compact(data).encode()

    async def _refuse(self, error: Exception) -> None:
        self._has_failed, matched = True, self._matched
        cause = "Checkvalve's store is down." if isinstance(error, StoreError) else str(error)
        reason = matched.redactor.text(f"The list of tools could not be checked. {cause}")
        refusal = Refusal(Verdict.UNAVAILABLE, reason)
        reply = refusal_reply(refusal, matched.call.id, asked=matched.message)
        await (super().end(_event(reply.body)) if self._events else super().send(reply))


def _event(data: bytes) -> bytes:
    return b"event: message\ndata: " + data + b"\n\n"
