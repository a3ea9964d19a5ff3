"""Relays a WebSocket that an action allows. No rule sees its messages, but a budget may."""

import asyncio
import contextlib

import aiohttp
from aiohttp import WSCloseCode, WSMsgType, web

from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Headers, Request
from checkvalve.engine.ports import Broken, Meter, NotSent
from checkvalve.server.gateway.upstream import HttpUpstream, cause

Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse

_LARGEST_MESSAGE = 64 * 1024 * 1024


async def relay(
    incoming: web.BaseRequest,
    request: Request,
    upstream: HttpUpstream,
    stamp: dict[str, str],
    meter: Meter | None,
) -> web.WebSocketResponse:
    if incoming.method != "GET" or not web.WebSocketResponse().can_prepare(incoming).ok:
        raise Unreadable("The WebSocket handshake is malformed.")
    offered = request.headers.get("Sec-WebSocket-Protocol", "").split(",")
    headers = Headers(
        (n, v) for n, v in request.headers.items() if not n.lower().startswith("sec-websocket-")
    )
    try:
        far = await upstream.session.ws_connect(
            upstream.url(request),
            headers=headers,
            **upstream.way(request),
            protocols=[name.strip() for name in offered if name.strip()],
            max_msg_size=_LARGEST_MESSAGE,
        )
    except aiohttp.WSServerHandshakeError as error:
        raise NotSent(f"it answered the upgrade with {error.status}") from None
    except (aiohttp.ClientError, Broken) as error:
        raise NotSent(cause(error)) from None
    near = web.WebSocketResponse(
        protocols=[far.protocol] if far.protocol else [], max_msg_size=_LARGEST_MESSAGE
    )
    near.headers.update(stamp)
    async with far:
        with contextlib.suppress(OSError):
            await near.prepare(incoming)
            await asyncio.gather(_copy(near, far), _copy(far, near, meter))
    return near


async def _copy(source: Socket, sink: Socket, meter: Meter | None = None) -> None:
    with contextlib.suppress(OSError, aiohttp.ClientError):
        while (message := await source.receive()).type in (WSMsgType.TEXT, WSMsgType.BINARY):
            if message.type is WSMsgType.TEXT:
                spent = await meter(message.data) if meter else ""
                await sink.send_str(message.data)  # it has been paid for
                if spent:
                    await source.close(code=WSCloseCode.GOING_AWAY)
                    await sink.close(
                        code=WSCloseCode.POLICY_VIOLATION, message=spent.encode()[:120]
                    )
                    return
            else:
                await sink.send_bytes(message.data)
        if message.type is WSMsgType.CLOSE:
            await sink.close(
                code=message.data or WSCloseCode.OK, message=(message.extra or "").encode()
            )
    await sink.close(code=WSCloseCode.GOING_AWAY)
