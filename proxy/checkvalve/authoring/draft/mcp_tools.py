"""Drafts a policy from the tools that an MCP server lists. It calls none of them."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import aiohttp

from checkvalve.authoring.draft.bounds import bound_writes
from checkvalve.authoring.draft.mcp_client import cause_of, over_http, over_stdio
from checkvalve.authoring.draft.model import Draft, Endpoint, api_name, as_written, given_url
from checkvalve.authoring.draft.naming import (
    DESTRUCTIVE_WORDS,
    ERASING_WORDS,
    identifier,
    sounds_destructive,
    words,
)
from checkvalve.authoring.draft.openapi_schemas import References, mapping
from checkvalve.authoring.draft.outline import Outline
from checkvalve.authoring.draft.recovery import add_recovery
from checkvalve.authoring.draft.resources import pair_resources
from checkvalve.core.errors import CheckvalveError, Unreadable

_READING = {"get", "list", "search", "read", "find", "fetch", "describe", "show", "lookup"}
_WRITING = {"create", "update", "set", "add", "write", "send", "mark", "replace", "edit", "move"}
_JOINING = {"and", "or", "then"}


def from_mcp(url: str, headers: Mapping[str, str]) -> Draft:
    upstream = given_url("--mcp", url.partition("?")[0])  # a query may hold a key
    try:
        title, tools = asyncio.run(over_http(url, headers))
    except (aiohttp.ClientError, OSError, Unreadable, ValueError) as error:
        raise CheckvalveError(f"cannot list the tools of {upstream}: {cause_of(error)}") from None
    if not tools:
        raise CheckvalveError(f"{upstream} lists no tools")
    return _draft(api_name(upstream, title), as_written(upstream), title, tools)


def from_command(
    command: Sequence[str], env: Mapping[str, str] | None = None, folder: Path | None = None
) -> Draft:
    """Starts a stdio server for as long as it takes. Its arguments may hold a key."""
    try:
        title, tools = asyncio.run(over_stdio(command, {**os.environ, **(env or {})}, folder))
    except (OSError, Unreadable, ValueError) as error:
        cause = getattr(error, "strerror", None) or cause_of(error)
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
