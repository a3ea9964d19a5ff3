"""Asks an MCP server for its name and its tools, over HTTP or stdio."""

import asyncio
import contextlib
import json
import os
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import aiohttp
from yarl import URL

from checkvalve.authoring.draft.openapi_schemas import mapping, sequence
from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Bounds, Headers, Reply, Request
from checkvalve.core.proxies import Proxies
from checkvalve.core.values import compact, dig, shown
from checkvalve.wire.protocols.mcp import SESSION_HEADER, SESSIONLESS, VERSION_HEADER, McpMessage
from checkvalve.wire.reads import CLIENT_INFO, mcp_request

_LAST_WITH_SESSIONS = "2025-11-25"
_TIMEOUT = 30
_MOST_PAGES = 200


def cause_of(error: Exception) -> str:
    """Not a client error's own text, which may hold the URL and so a key."""
    if isinstance(error, TimeoutError):
        return f"it gave no answer in {_TIMEOUT} seconds"
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "its certificate is not trusted; SSL_CERT_FILE names another CA"
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the upstream proxy refused with {error.status}"
    if isinstance(error, aiohttp.ClientConnectorError):
        return "there is no connection to it"
    return "its reply is not valid HTTP" if isinstance(error, aiohttp.ClientError) else str(error)


async def over_http(url: str, headers: Mapping[str, str]) -> tuple[str, list[Any]]:
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_TIMEOUT)) as http:
        session = _HttpSession(http, url, headers)
        try:
            return await session.list_tools()
        finally:
            await session.close()


async def over_stdio(
    command: Sequence[str], env: Mapping[str, str], folder: Path | None
) -> tuple[str, list[Any]]:
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *command, stdin=pipe, stdout=pipe, env=env, cwd=folder, limit=Bounds().size, process_group=0
    )
    try:
        return await _StdioSession(process).list_tools()
    finally:
        assert process.stdin
        process.stdin.close()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), 1)
        with contextlib.suppress(OSError):  # npx and the like leave children
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()


class _Session:
    _headers: Headers

    async def _send(self, method: str, params: dict[str, Any]) -> tuple[Reply, McpMessage]:
        raise NotImplementedError

    async def list_tools(self) -> tuple[str, list[Any]]:
        title = await self.open()
        tools: list[Any] = []
        params: dict[str, Any] = {}
        for _ in range(_MOST_PAGES):
            page = await self.result("tools/list", params)
            tools += sequence(page.get("tools"))
            if not page.get("nextCursor"):
                return title, tools
            params = {"cursor": page["nextCursor"]}
        raise Unreadable(f"its list has more than {_MOST_PAGES} pages")

    async def open(self) -> str:
        """Returns the server's name."""
        params = {"protocolVersion": _LAST_WITH_SESSIONS, "capabilities": {}}
        try:
            hello = await self.result("initialize", {**params, "clientInfo": CLIENT_INFO})
        except Unreadable as refusal:
            self._headers[VERSION_HEADER] = SESSIONLESS
            try:
                hello = await self.result("server/discover", {})
            except Unreadable:
                raise refusal from None
        else:
            self._headers[VERSION_HEADER] = str(hello.get("protocolVersion", _LAST_WITH_SESSIONS))
            await self._send("notifications/initialized", {})
        about = hello.get("serverInfo")
        about = about or mapping(hello.get("_meta")).get("io.modelcontextprotocol/serverInfo")
        return str(mapping(about).get("name", ""))

    async def result(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        reply, message = await self._send(method, params)
        responses = list(message.responses(reply, Bounds()).values())
        if isinstance(result := dig(responses, "0.result"), dict):
            return result
        if isinstance(problem := dig(responses, "0.error.message"), str):
            raise Unreadable(f"it answered {method} with the error {shown(problem)}")
        hint = "is that its streamable HTTP endpoint, such as /mcp?"
        if reply.status in (401, 403):
            hint = "give its key with --header 'Authorization: Bearer KEY'"
        raise Unreadable(f"it answered {method} with status {reply.status} and no result; {hint}")


class _StdioSession(_Session):
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process, self._headers = process, Headers()

    async def _send(self, method: str, params: dict[str, Any]) -> tuple[Reply, McpMessage]:
        _, body = mcp_request(Request("POST", "", "", self._headers), method, params)
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(compact(body).encode() + b"\n")
        reply = Reply(200, Headers())
        async with asyncio.timeout(_TIMEOUT):
            while "id" in body and not reply.body:
                if not (line := await self._process.stdout.readline()):
                    raise ValueError(f"it exited with status {await self._process.wait()}")
                with contextlib.suppress(ValueError):
                    reply.body = line if dig(json.loads(line), "id") == body["id"] else b""
        return reply, McpMessage(body, Headers())


class _HttpSession(_Session):
    def __init__(self, http: aiohttp.ClientSession, url: str, headers: Mapping[str, str]) -> None:
        self._http, self._url, self._headers = http, url, Headers(headers)
        self._way: dict[str, Any] = {"allow_redirects": False}
        to, proxies = URL(url), Proxies(os.environ.get("CHECKVALVE_UPSTREAM_PROXY"))
        if proxy := proxies.to(to.scheme, to.host or "", to.port):
            self._way |= {"proxy": f"http://{proxy}", "proxy_headers": proxy.headers}
            self._headers.update(proxy.headers if to.scheme == "http" else {})

    async def _send(self, method: str, params: dict[str, Any]) -> tuple[Reply, McpMessage]:
        request, body = mcp_request(Request("POST", "", "", self._headers), method, params)
        message = McpMessage(body, request.headers)
        async with self._http.post(
            self._url, data=request.body, headers=request.headers, **self._way
        ) as response:
            if SESSION_HEADER in response.headers:
                self._headers[SESSION_HEADER] = response.headers[SESSION_HEADER]
            reply = Reply(response.status, Headers({"Content-Type": response.content_type}))
            is_complete = message.watcher(reply)  # a stream may stay open after its answer
            async for piece in response.content.iter_any():
                reply.body += piece
                if len(reply.body) > Bounds().size:
                    raise Unreadable(f"its answer to {method} is too large")
                if is_complete and is_complete(piece):
                    break
        return reply, message

    async def close(self) -> None:
        if SESSION_HEADER in self._headers:
            with contextlib.suppress(aiohttp.ClientError, OSError, ValueError):
                ending = self._http.delete(self._url, headers=self._headers, **self._way)
                (await ending).close()
