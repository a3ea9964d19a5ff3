"""How queue items look in a terminal."""

import json
import shlex
import time
from typing import Any
from urllib.parse import urlsplit

import msgspec
from rich.console import Group
from rich.table import Table
from rich.text import Text

from checkvalve.cli.output import text, unbroken
from checkvalve.cli.queue.decisions import decision_lines
from checkvalve.cli.queue.items import Filters, Item, is_filtered
from checkvalve.core.links import Cause
from checkvalve.core.values import rough_duration, shown
from checkvalve.eventlog.events import LoggedLink
from checkvalve.history.words import cause_lines, request_line


def _what(item: Item) -> str:
    if item.get("kind") == "deadline":
        return str(item["action"] or "")
    return str(
        item["action"] or item["operation"] or f"{item['method']} {urlsplit(item['url']).path}"
    )


def _pairs(fields: dict[str, Any], width: int) -> str:
    return "  ".join(f"{_name(name)}={shown(value, width)}" for name, value in fields.items())


def _name(name: str) -> str:
    """A field's name is the agent's text too, and must not pass for a name and a value."""
    return name if name.replace(".", "_").replace("-", "_").isidentifier() else json.dumps(name)


def item_list(items: list[Item], filters: Filters) -> Table | Text:
    if not items:
        return text("No open item matches." if is_filtered(filters) else "Nothing is waiting.")
    table = Table(box=None, pad_edge=False, header_style="bold")
    for name in ("ID", "KIND", "AGE"):
        table.add_column(name, no_wrap=True)
    for name in ("AGENT", "CALL", "WHY"):
        table.add_column(name, overflow="fold")
    for item in items:
        # An action's name alone does not say which thing its path names.
        path = (
            urlsplit(item["url"]).path
            if item.get("url") and item["action"] and not item["operation"]
            else ""
        )
        call = "  ".join(
            filter(None, [_what(item), path, _pairs(item.get("exact_args") or item["args"], 40)])
        )
        if len(call) > 120 and "subject" in item:  # the amount must not be what is cut
            call = "  ".join(filter(None, [_what(item), item["amount"], item["subject"]]))
        table.add_row(
            text(item["id"], "bold"),
            text("approved" if item["state"] == "approved" else item["kind"], "yellow"),
            text(rough_duration(time.time() - item["created_at"])),
            text(item["agent"] or ""),
            text(call if len(call) <= 120 else call[:119] + "…"),
            text(" ".join(filter(None, [item["reason"][:300], _needs(item)]))),
        )
    return unbroken(table)


def _needs(item: Item) -> str:
    if item["state"] != "held" or not item["needs"]:
        return ""
    if item["approvers"]:
        return f"Approved by {', '.join(item['approvers'])}; still needs {item['needs']}."
    return f"Needs {item['needs']}."


def item_sheet(item: Item, *, with_commands: bool = True) -> Group:
    if item["kind"] == "deadline":
        where = shlex.join([item["args"]["workflow"], item["args"]["key"]])
        advice = f"See it with `checkvalve workflows show {where}`, and move it with "
        advice += f"`checkvalve workflows set {where} STATE`: {', '.join(item['states'])}."
        return Group(text(f"{item['id']}  {item['reason']}"), text(advice))
    now = item["now"]
    title = f"{item['id']}  {item['state']}  {item['api']}: {_what(item)}"
    who = f"{item['agent']} in {item['run']}, {rough_duration(now - item['created_at'])} ago"
    if item["state"] == "held":
        who += f"; expires in {rough_duration(item['expires_at'] - now)}"
    if item["labels"]:
        who += f"  {_pairs(item['labels'], 60)}"
    freeze = item["frozen"] if item["state"] in ("held", "approved") else None
    sections = {
        "Frozen": [text(f"{freeze['run']}, by {freeze['by']}. {freeze['why']}", "red")]
        if freeze
        else [],
        "Why": [text(line, "yellow") for line in (item["reason"], item["evidence"]) if line],
        "Call": _call(item),
        "Seen": _origins(item),
        "Agent says": _cause(item),
        "Would": _change(item) if item["state"] in ("held", "approved") else [],
        "No undo": [text(item["irreversible"])] if item.get("irreversible") else [],
        "State now": _state(item),
        "Approvals": [text(needs)] if (needs := _needs(item)) else [],
        "From": [text(who)],
        "Before it": [_earlier(event, item["created_at"]) for event in item["recent"]]
        or [text("nothing in this run", "dim")],
        "Decided": list(map(text, decision_lines(item))),
        "Upstream": [text(item["upstream_error"], "red")] if item["upstream_error"] else [],
        "Not yours": [text(item["cannot_approve"])]
        if item.get("cannot_approve") and not (freeze or item["behind"])
        else [],
        "Decide": _commands(item) if with_commands else [],
    }
    sheet = Table.grid(padding=(0, 2))
    sheet.add_column(style="bold", no_wrap=True)
    sheet.add_column(overflow="fold")
    for heading, lines in sections.items():
        for number, line in enumerate(lines):
            sheet.add_row("" if number else heading, line)
    return Group(text(title, "bold"), Text(), unbroken(sheet))


def _call(item: Item) -> list[Text]:
    """Nothing is cut short: the reviewer approves all of it."""
    lines = [text(request_line(item["method"], item["url"], item["operation"]))]
    body = item.get("body", item["exact_args"] or item["args"])
    if isinstance(body, dict):
        # The schema has given a form's fields their types.
        typed = {name: arg for name, arg in item["args"].items() if shown(arg) == body.get(name)}
        fields = body | typed
        lines += [
            text(f"  {_pairs({name: value}, 2**31)}", "bold") for name, value in fields.items()
        ]
    elif body is not None:
        lines.append(text(f"  {shown(body, 2**31)}", "bold"))
    lines += [
        text(f"  {name} is sent as a number, with these digits. The rules saw it rounded.", "red")
        for name in item.get("rounded", ())
    ]
    return lines + [
        text(f"  {name}: {value}", "dim") for name, value in item.get("notable_headers", ())
    ]


def _origins(item: Item) -> list[Text]:
    return [
        text(f"{shown(each['value'], 400)}: {each['seen']}", "dim" if each["came"] else "red")
        for each in item.get("origins", ())
    ]


def _cause(item: Item) -> list[Text]:
    """Quoted, so that none of it can pass for a line of the sheet."""
    link = msgspec.convert(item.get("link"), LoggedLink | None)
    lines = cause_lines(link, msgspec.convert(item.get("cause"), Cause | None))
    return [text(line, "italic") for line in lines]


def _change(item: Item) -> list[Text]:
    lines = [item["plan_error"]] if "plan_error" in item else []
    for entry in item.get("resources", ()):
        if entry["deletes"]:
            lines.append(f"delete {entry['resource']}")
        for field in entry["sets"]:
            old = f" from {shown(field['from'])}" if "from" in field else ""
            lines.append(
                f"set {_name(field['field'])} of {entry['resource']}{old} to {shown(field['to'])}"
            )
    for step in item.get("steps", ()):
        lines.append(
            f"move {shown(step['key'])} in {step['workflow']} from {step['from']} to {step['to']}"
        )
    for share in item.get("limits", ()):
        if share["adds"]:
            total = f"{share['used'] + share['adds']:.12g} of {share['max']:.12g}"
            lines.append(f"add {share['adds']:.12g} to {share['limit']}, which makes {total}")
    return [text(line, "cyan") for line in lines]


def _state(item: Item) -> list[Text]:
    if "state_error" in item:
        then = f"Earlier it was {shown(item['stale_state'], 600)}"
        return [text(item["state_error"], "red"), text(then, "dim")]
    lines = []
    for entry in item.get("resources", ()):
        if entry["state"] is None:
            fields = "does not exist"
        else:
            fields = _pairs(entry["key_fields"], 200) or shown(entry["state"], 600)
        lines.append(text(f"{entry['resource']}  {fields}"))
        if entry["changes"]:
            changed = f"  Changed since it was held: {'; '.join(entry['changes'])}."
            lines.append(text(f"{changed} An approval would end as stale.", "red"))
    return lines


def _earlier(event: Item, before: float) -> Text:
    result = event["verdict"] if event["kind"] == "refused" else event["kind"]
    parts = [
        _what(event),
        _pairs(event["args"] or {}, 30)[:100],
        f"-> {result} {event['status'] or ''}",
    ]
    return text(f"-{rough_duration(before - event['at']):<4} {'  '.join(filter(None, parts))}")


def _commands(item: Item) -> list[Text]:
    if item["state"] == "unknown":
        return [text(f"checkvalve queue resolve {item['id']} --applied | --failed")]
    if item["state"] != "held":
        return []
    first = (
        f"resolve {item['behind']} --applied | --failed"
        if item["behind"]
        else f"approve {item['id']} --revision {item['revision']}"
    )
    deny = text(f"checkvalve queue deny {item['id']} --note TEXT")
    if item.get("cannot_approve") and not item["behind"]:
        return [deny]
    return [text(f"checkvalve queue {first}"), deny]
