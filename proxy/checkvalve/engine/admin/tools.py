"""Pinned MCP tools, as an operator sees and approves them."""

import contextlib
from typing import Any

from msgspec import Struct

from checkvalve.core.errors import NotFound, WrongState
from checkvalve.core.lifecycle import State
from checkvalve.engine.admin.review import Review
from checkvalve.engine.context import Context
from checkvalve.engine.guards import tools
from checkvalve.eventlog.events import OperatorEvent, of_operator
from checkvalve.policy.redactor import Redactor
from checkvalve.store.base import Conflict


class Tool(Struct):
    api: str
    name: str
    state: str  # pinned, new, changed or hidden
    pinned: Any  # its definition; None for a new tool
    listed: Any  # the one that the server last gave, if that differs


class Approval(Struct):
    approved: list[Tool]
    released: list[str]  # the calls that were held for nothing else


def _pinning(ctx: Context, api: str | None) -> list[str]:
    names = [name for name, each in ctx.policy.apis.items() if each.pins_tools]
    if api and api not in names:
        have = f"those that do are {', '.join(names)}" if names else "add `tools: {pin: true}`"
        raise NotFound(f"{api} is no API that pins its tools; {have}")
    return [api] if api else names


async def _views(ctx: Context, api: str, pins: tools.Pins) -> list[Tool]:
    known = await ctx.unseal(tools.definitions_key(api), dict[str, Any]) or {}
    redactor, views = Redactor(ctx.policy, api), []
    for name in sorted({*pins.pinned, *pins.changed}):
        state = (
            "pinned" if name not in pins.changed else "changed" if name in pins.pinned else "new"
        )
        state = "hidden" if tools.is_hidden(ctx.policy.apis[api], name) else state
        both = (known.get(each.get(name, "")) for each in (pins.pinned, pins.changed))
        views.append(Tool(api, name, state, *(_shown(redactor, each) for each in both)))
    return views


def _shown(redactor: Redactor, value: Any) -> Any:
    """Only texts are masked: a schema's property `token` is a part that may have changed."""
    if isinstance(value, dict):
        return {name: _shown(redactor, item) for name, item in value.items()}
    if isinstance(value, list):
        return [_shown(redactor, item) for item in value]
    return str(redactor.text(value)) if isinstance(value, str) else value


async def listing(ctx: Context, api: str | None) -> list[Tool]:
    found = []
    for name in _pinning(ctx, api):
        (entry,) = await ctx.store.read([tools.key(name)])
        found += await _views(ctx, name, tools.Pins.of(entry))
    return found


async def approve(ctx: Context, api: str, tool: str | None, by: str) -> Approval:
    """Pins one tool, or all, as last listed."""
    if api not in ctx.policy.apis:
        raise NotFound(f"there is no API {api}; the APIs are {', '.join(ctx.policy.apis)}")
    while True:
        (entry,) = await ctx.store.read([tools.key(api)])
        pins = tools.Pins.of(entry)
        if tool and tool not in pins.changed and tool not in pins.pinned:
            raise NotFound(f"{api} has listed no tool {tool}; see `checkvalve mcp tools`")
        if not (names := [name for name in pins.changed if tool in (None, name)]):
            return Approval([], [])
        approved = [view for view in await _views(ctx, api, pins) if view.name in names]
        findings = set(map(pins.finding, names))
        pins.pinned |= {name: pins.changed.pop(name) for name in names}
        what = Redactor(ctx.policy, api).text(f"{api}: {', '.join(names)}"[:1000])
        event = OperatorEvent(kind="tools_approved", at=ctx.store.now(), by=by, why=what)
        with contextlib.suppress(Conflict):
            await ctx.store.commit([*await tools.saving(ctx, api, entry, pins), of_operator(event)])
            return Approval(approved, await _release(ctx, api, findings, by))


async def _release(ctx: Context, api: str, findings: set[str], by: str) -> list[str]:
    released = []
    for record in [record async for record in ctx.ledger.queued()]:
        is_only_reason = record.findings and record.findings.keys() <= findings
        if record.api == api and record.state is State.HELD and is_only_reason:
            with contextlib.suppress(WrongState):  # someone has decided it meanwhile
                await Review(ctx).approve(record.id, by, "Its tool was approved.")
                released.append(record.id)
    return released
