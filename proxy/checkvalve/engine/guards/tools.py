"""`tools`: blocks calls of hidden MCP tools, and holds those of tools that are not as pinned.

The first list that a server gives is pinned as it is. `send/tool_lists.py` leaves the same tools
out of the lists that the agent gets.
"""

import contextlib
import fnmatch
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from checkvalve.core import codec
from checkvalve.core.errors import Unreadable
from checkvalve.core.ids import digest
from checkvalve.core.values import dig
from checkvalve.core.verdicts import Finding, Refusal, Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.ports import Broken, NotSent
from checkvalve.engine.stages import Guard, Judged, Matched
from checkvalve.engine.upstream import mcp_sessions
from checkvalve.engine.upstream.own_requests import Access
from checkvalve.policy.model import Api
from checkvalve.store.base import Conflict, Entry, Expect, Op, Put, version_of

_MOST_PAGES = 200
_MOST_CHANGED = 1000


class Pins(Struct):
    """One API's tools, each by its name and with the digest of its definition."""

    pinned: dict[str, str] = {}
    changed: dict[str, str] = {}  # as they were last listed, where that is not as pinned
    is_complete: bool = False  # the first list has had its last page

    @staticmethod
    def of(entry: Entry | None) -> "Pins":
        return codec.decode(entry.value, Pins) if entry else Pins()

    def finding(self, name: str) -> str:
        return f"tool {digest(name, self.changed.get(name))}"


def key(api: str) -> str:
    return f"tools:{api}"


def definitions_key(api: str) -> str:
    """By digest. They are sealed, as an upstream wrote them."""
    return f"tool-definitions:{api}"


def is_hidden(api: Api, name: str) -> bool:
    return any(fnmatch.fnmatchcase(name.lower(), glob.lower()) for glob in api.hidden_tools)


async def saving(
    ctx: Context, api: str, was: Entry | None, pins: Pins, listed: Sequence[Any] = ()
) -> list[Op]:
    known = await ctx.unseal(definitions_key(api), dict[str, Any]) or {}
    known |= {digest(tool): tool for tool in listed}
    used = {name: known.get(name) for name in (*pins.pinned.values(), *pins.changed.values())}
    return [
        Expect(key(api), version_of(was)),
        Put(key(api), codec.encode(pins)),
        ctx.vault.put(definitions_key(api), used),
    ]


async def offered(ctx: Context, api: Api, page: dict[str, Any], *, is_first: bool) -> list[Any]:
    """Notes one page of a list, and gives those of its tools that the agent may see."""
    named = [tool for tool in page["tools"] if isinstance(dig(tool, "name"), str)]
    tools = [tool for tool in named if not is_hidden(api, tool["name"])]
    while api.pins_tools:
        (entry,) = await ctx.store.read([key(api.name)])
        pins = Pins.of(entry)
        # A server must not stay trusted by never ending its first list.
        is_trusted = not pins.is_complete and not (is_first and entry)
        seen = [(tool["name"], digest(tool)) for tool in tools]
        for name, definition in seen:
            if is_trusted:
                pins.pinned.setdefault(name, definition)
            pins.changed.pop(name, None)
        for name, definition in seen:
            is_pinned = name in pins.pinned
            if pins.pinned.get(name) != definition and (
                is_pinned or len(pins.changed) < _MOST_CHANGED
            ):
                pins.changed[name] = definition
        pins.is_complete = not (is_trusted and page.get("nextCursor"))
        with contextlib.suppress(Conflict):
            if pins != Pins.of(entry) or not entry:
                await ctx.store.commit(await saving(ctx, api.name, entry, pins, tools))
            return [t for t in tools if t["name"] in pins.pinned and t["name"] not in pins.changed]
    return tools


def _called(matched: Matched) -> list[str]:
    operations = (call.operation for call in matched.calls)
    return [each.name for each in operations if each and each.protocol == "mcp" and each.name]


async def look(ctx: Context, matched: Matched) -> None:
    """Lists the tools before a call, since its client may have listed them long ago, or never.

    If the server gives no list, the call is judged on the last one.
    """
    api = matched.api
    if not (api.pins_tools and any(not is_hidden(api, name) for name in _called(matched))):
        return
    endpoint, params = Access.of(matched).endpoint("mcp"), dict[str, Any]()
    with contextlib.suppress(NotSent, Broken, Unreadable):
        for _ in range(_MOST_PAGES):
            page = await mcp_sessions.result_of(ctx, api, endpoint, "tools/list", params)
            if not isinstance(dig(page, "tools"), list):
                return
            await offered(ctx, api, page, is_first=not params)
            if not page.get("nextCursor"):
                return
            params = {"cursor": page["nextCursor"]}


def _check(judged: Judged) -> list[Finding]:
    api, findings = judged.api, []
    entry = judged.stored.get(key(api.name)) if api.pins_tools else None
    pins = Pins.of(entry)
    for name in _called(judged):
        if is_hidden(api, name):
            raise Refusal(Verdict.BLOCKED, f"The tool {name[:100]} is hidden.")
        if entry and (name in pins.changed or name not in pins.pinned):
            what = "has changed" if name in pins.pinned else "is new"
            reason = f"The tool {name[:100]} {what} since the tools of {api.name} were pinned."
            findings.append(Finding(pins.finding(name), judged.redactor.text(reason)))
    return findings


GUARD = Guard(
    lambda policy, api, action, effect: api.pins_tools or api.hidden_tools,
    keys=lambda matched: [key(matched.api.name)] if matched.api.pins_tools else [],
    check=_check,
)
