"""Drafts a policy from the tools that an MCP server lists. It calls none of them."""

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

from checkvalve.authoring.draft.bounds import bound_writes
from checkvalve.authoring.draft.model import (
    DESTRUCTIVE_WORDS,
    ERASING_WORDS,
    Draft,
    Endpoint,
    api_name,
    as_written,
    given_url,
    identifier,
    sounds_destructive,
    words,
)
from checkvalve.authoring.draft.openapi_schemas import References, mapping, sequence
from checkvalve.authoring.draft.outline import Outline
from checkvalve.authoring.draft.recovery import add_recovery
from checkvalve.authoring.draft.resources import pair_resources
from checkvalve.core.errors import CheckvalveError, Unreadable
from checkvalve.core.http import Bounds, Headers, Reply, Request
from checkvalve.core.proxies import Proxies
from checkvalve.core.values import compact, dig, shown
from checkvalve.wire.protocols.mcp import SESSION_HEADER, SESSIONLESS, VERSION_HEADER, McpMessage
from checkvalve.wire.reads import CLIENT_INFO, mcp_request

_LAST_WITH_SESSIONS = "2025-11-25"
_TIMEOUT = 30
_MOST_PAGES = 200
_READING = {"get", "list", "search", "read", "find", "fetch", "describe", "show", "lookup"}
_WRITING = {"create", "update", "set", "add", "write", "send", "mark", "replace", "edit", "move"}
_JOINING = {"and", "or", "then"}


def from_mcp(url: str, headers: Mapping[str, str]) -> Draft:
    upstream = given_url("--mcp", url.partition("?")[0])  # a query may hold a key
    try:
        title, tools = asyncio.run(_over_http(url, headers))
    except (aiohttp.ClientError, OSError, Unreadable, ValueError) as error:
        raise CheckvalveError(f"cannot list the tools of {upstream}: {_cause(error)}") from None
    if not tools:
        raise CheckvalveError(f"{upstream} lists no tools")
    return _draft(api_name(upstream, title), as_written(upstream), title, tools)


def from_command(
    command: Sequence[str], env: Mapping[str, str] | None = None, folder: Path | None = None
) -> Draft:
    """Starts a stdio server for as long as it takes. Its arguments may hold a key."""
    try:
        title, tools = asyncio.run(_over_stdio(command, {**os.environ, **(env or {})}, folder))
    except (OSError, Unreadable, ValueError) as error:
        cause = getattr(error, "strerror", None) or _cause(error)
        raise CheckvalveError(f"cannot list the tools of {command[0]}: {cause}") from None
    if not tools:
        raise CheckvalveError(f"{command[0]} lists no tools")
    kept = [word for word in words(title) if word not in ("mcp", "server", "servers")]
    return _draft(identifier("_".join(kept[:3]), "tools"), "stdio", title, tools)


def _draft(api: str, upstream: str, title: str, tools: list[Any]) -> Draft:
    origin = f"Drafted from the tools that the MCP server {title[:100]} lists."
    draft = Draft(api, [upstream], origin)
    draft.take(_endpoint(mapping(tool)) for tool in tools)
    bound_writes(draft)
    pair_resources(draft, [endpoint for endpoint in draft.endpoints if endpoint.is_read])
    add_recovery(draft, draft.endpoints)
    return draft


def _cause(error: Exception) -> str:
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


def reads_by_name(name: str) -> bool:
    parts = words(name)
    is_mixed = (_WRITING | _JOINING) & set(parts) or sounds_destructive(name)
    return bool(parts) and parts[0] in _READING and not is_mixed


def _endpoint(tool: dict[str, Any]) -> Endpoint:
    name, hints = str(tool.get("name", "")), mapping(tool.get("annotations"))
    said, parts = hints.get("readOnlyHint"), words(name)
    # In get_refund, refund is a noun.
    is_getter = said is True and bool(_READING & set(parts[:1])) and not _JOINING & set(parts)
    sounds_so = sounds_destructive(name, among=ERASING_WORDS if is_getter else DESTRUCTIVE_WORDS)
    # MCP takes a tool that writes for destructive, unless it says otherwise.
    is_destructive = hints.get("destructiveHint", said is False) is True or sounds_so
    is_read = not is_destructive and (reads_by_name(name) if said is None else said is True)
    about = [str(tool.get("description") or "")]
    if is_read:
        why = "its name" if said is None else "the server"
        about.append(f"Tune: only {why} says that it changes nothing. A read is never held back.")
    given, returned = tool.get("inputSchema"), tool.get("outputSchema")
    schema = References(given).simplified(given)
    return Endpoint(
        name,
        "mcp",
        name,
        is_read,
        about,
        schema=schema | {"type": "object"} if schema.keys() - {"type"} else None,
        is_destructive=is_destructive,
        body=Outline(given),
        reply=Outline(returned),
    )


async def _over_http(url: str, headers: Mapping[str, str]) -> tuple[str, list[Any]]:
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_TIMEOUT)) as http:
        session = _HttpSession(http, url, headers)
        try:
            return await session.list_tools()
        finally:
            await session.close()


async def _over_stdio(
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
