"""The same calls as MCP or GraphQL, with streamed replies, and under tokens that change."""

import asyncio
import base64
import json
from dataclasses import replace

from checkvalve.core.http import VERDICT_HEADER, Headers, Reply
from checkvalve.engine.ports import Broken


def token(kind, agent, generation):
    if kind != "jwt":
        return f"{agent}-{generation}" if kind else "k"
    claims = json.dumps({"iss": "bank", "sub": "customer", "jti": f"{agent}-{generation}"})
    return f"eyJ9.{base64.urlsafe_b64encode(claims.encode()).decode().rstrip('=')}.x"


def wrap_request(protocol, request, number):
    if not protocol or request.method != "POST":
        return request
    name, args = request.path[1:], json.loads(request.body)
    if protocol == "mcp":
        params = {"name": name, "arguments": args}
        body = {"jsonrpc": "2.0", "id": number, "method": "tools/call", "params": params}
    else:
        given = ", ".join(f"{field}: {json.dumps(value)}" for field, value in args.items())
        body = {"query": f"mutation {{ {name}({given}) {{ ref }} }}"}
    return replace(request, target=f"/{protocol}", body=json.dumps(body).encode())


class Stream:
    """A reply in pieces, of no stated length. One that is cut loses its last."""

    def __init__(self, request, item, cut):
        self._cut, kind = cut, "application/json"
        if request.path == "/mcp":
            result = {"content": [], "structuredContent": item}
            reply = {"jsonrpc": "2.0", "id": json.loads(request.body)["id"], "result": result}
            text, kind = f": working\n\ndata: {json.dumps(reply)}\n\n", "text/event-stream"
        else:
            text = json.dumps({"data": {item["action"]: item}})
        self.head = Reply(200, Headers({"Content-Type": kind}))
        self._pieces = [text[:11].encode(), text[11:30].encode(), text[30:].encode()]

    async def read(self):
        await asyncio.sleep(0.002)
        if self._cut and len(self._pieces) == 1:
            raise Broken("the connection was closed")
        return self._pieces.pop(0) if self._pieces else b""

    def close(self):
        pass


def unwrap_reply(reply):
    """As plain HTTP would have given it."""
    body = json.loads(reply.body.rpartition(b"data: ")[2] or "{}")
    if isinstance(body, dict) and "jsonrpc" in body:
        item = body.get("result", {}).get("structuredContent")
        if item is None and reply.headers[VERDICT_HEADER] == "allowed":  # a stream's last words
            reply.headers[VERDICT_HEADER] = "unknown"
        return replace(reply, body=json.dumps(item), status=reply.status if item else 400)
    if isinstance(body, dict) and "data" in body:
        return replace(reply, body=json.dumps(*body["data"].values()))
    return reply
