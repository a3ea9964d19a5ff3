"""Drafts read-backs and undos, where a description makes them plain.

No read-back has `settle`: one that finds nothing leaves the call to a person.
"""

import re
from functools import reduce
from typing import Any

from checkvalve.authoring.draft.authors import caller_read, only_ours
from checkvalve.authoring.draft.bounds import reaches_out
from checkvalve.authoring.draft.model import Draft, Endpoint, Recovery
from checkvalve.authoring.draft.naming import (
    is_plain_name,
    is_plural,
    path_shape,
    selector,
    singular,
    snake,
    words,
)
from checkvalve.authoring.draft.outline import Outline
from checkvalve.authoring.draft.watching import is_constant, unwrapped
from checkvalve.masking.masker import Masker
from checkvalve.policy.routes import PARAMETER

_MOST_PAGES = 5  # each costs the agent's quota
_DRY_RUN = re.compile(r"dry_?run|validate_?only", re.IGNORECASE | re.ASCII)  # it makes nothing
_MASKER = Masker()
_TOOL_VERBS = {
    **dict.fromkeys(("create", "add"), "create"),
    **dict.fromkeys(("update", "edit", "set"), "update"),
    **dict.fromkeys(("delete", "remove"), "delete"),
    **dict.fromkeys(("get", "read", "fetch"), "get"),
    "list": "list",
}


def add_recovery(draft: Draft, everything: list[Endpoint]) -> None:
    """`everything` may have more than the draft's own operations."""
    by_request = {(e.method, path_shape(e.path)): e for e in everything}
    tools = {_verb_and_noun(e): e for e in everything if e.method == "mcp"}
    caller = caller_read(everything)
    for write in draft.endpoints:
        shape = path_shape(write.path)
        if write.is_read or "...}" in write.path:  # a `${…}` would escape its slashes
            continue
        if write.method == "mcp":
            _add_for_tool(draft, write, tools, caller)
            continue
        read = by_request.get(("GET", shape))
        read = read if read and read.is_read and read.gives_json and not read.required else None
        own = next((n for n in write.state if draft.resources[n].read is read), None)
        if read and own and write.method == "DELETE":
            write.reconcile = _is_gone(write, read)
        elif read and own and _is_update(write):
            write.reconcile = _is_updated(write, read)
            write.undo = _restore(write, read, own)
        elif write.method == "POST" and is_plural(shape.rpartition("/")[2]):
            if read and not write.is_opaque:
                write.reconcile = _is_listed(draft, write, read, caller)
            if (delete := by_request.get(("DELETE", shape + "/{}"))) and not reaches_out(write):
                write.undo = _delete(write, delete)


def _verb_and_noun(tool: Endpoint) -> tuple[str, str]:
    """("create", "note") for add_note, and for notes_create."""
    parts = words(tool.path)
    verb = next((word for word in parts if word in _TOOL_VERBS), "")
    return _TOOL_VERBS.get(verb, ""), "_".join(singular(word) for word in parts if word != verb)


def _add_for_tool(
    draft: Draft, write: Endpoint, tools: dict[tuple[str, str], Endpoint], caller: Endpoint | None
) -> None:
    verb, noun = _verb_and_noun(write)
    if verb == "create":
        if (read := tools.get(("list", noun))) and read.is_read and not read.required:
            write.reconcile = _is_listed(draft, write, read, caller)
        if (delete := tools.get(("delete", noun))) and not reaches_out(write):
            write.undo = _delete_by_tool(write, delete, noun)
    for name in write.state if verb == "update" else ():
        if (read := draft.resources[name].read) is tools.get(("get", noun)):
            write.reconcile = _is_updated(write, read)
            write.undo = _restore_by_tool(write, read, name)


def _passed_on(names: list[str], root: str = "args") -> dict[str, str]:
    return {name: f"${{{selector(root, name)}}}" for name in names}


def _request(other: Endpoint, write: Endpoint, *more: str) -> str:
    """`other`, with the write's own path parameters."""
    values = iter([*(selector("path", name) for name, _ in PARAMETER.findall(write.path)), *more])
    return PARAMETER.sub(lambda _: f"${{{next(values)}}}", other.request)


def _texts(names: list[str]) -> str:
    return "[" + ", ".join(f"'{name}'" for name in names) + "]"


def _is_same(sent: Outline, shown: Outline | None) -> bool:
    """The reply shows the field in the form in which it is sent."""
    if shown and sent.kinds == shown.kinds == {"array"}:
        sent, shown = sent.items, shown.items
    return shown is not None and shown.is_plain and shown.kinds <= sent.kinds


def _shown_fields(write: Endpoint, thing: Outline) -> list[str]:
    return [
        name
        for name, field in write.body.fields.items()
        if is_plain_name(name) and not field.is_read_only and not _MASKER.hides(name)
        if _is_same(field, thing.fields.get(name))
    ]


def _is_update(write: Endpoint) -> bool:
    return not write.is_opaque and write.method in ("PUT", "PATCH", "POST")


def _is_gone(write: Endpoint, read: Endpoint) -> Recovery:
    found = "response.status in [404, 410] ? [{}] : []"
    return Recovery({"read": _request(read, write), "found": found}, read)


def _is_updated(write: Endpoint, read: Endpoint) -> Recovery | None:
    constants = [name for name in read.reply.fields if is_constant(name, read.reply)]
    names = [n for n in _shown_fields(write, read.reply) if n not in (*read.required, *constants)]
    naming = write.query | set(read.required)
    if not names or set(write.needs) - {*names, *naming, *constants}:
        return None
    beside = sorted(filter(is_plain_name, naming - set(names)))
    skipped = f"k in {_texts(beside)} || " if beside else ""
    is_equal = f"args.all(k, {skipped}k in i && i[k] == args[k])"
    sets_one = f"args.exists(k, k in {_texts(names)})"
    found = f"[response.body].filter(i, {sets_one} && {is_equal})"
    keys = {"args": _passed_on(read.required)} if read.required else {}
    return Recovery({"read": _request(read, write), **keys, "found": found}, read, names)


def _is_listed(
    draft: Draft, write: Endpoint, read: Endpoint, caller: Endpoint | None
) -> Recovery | None:
    lists = {"": read.reply} if "array" in read.reply.kinds else read.reply.fields
    lists = {name: field for name, field in lists.items() if "id" in field.items.fields}
    if len(lists) != 1:  # without an id, an old item that has changed would look new
        return None
    ((place, listed),) = lists.items()
    item = listed.items
    names = sorted(_shown_fields(write, item), key=lambda name: name not in write.needs)
    telling = [n for n in names if "string" in item.fields[n].kinds and not item.fields[n].choices]
    if not set(telling) & set(write.needs) or (place and not is_plain_name(place)):
        return None
    conditions = [f"{_texts(names)}.all(k, !(k in args) || k in i && i[k] == args[k])"]
    conditions += [f"'{name}' in args" for name in telling[:1] if name not in write.required]
    stamp: dict[str, Any] = {}
    for name, field in item.fields.items():
        if is_plain_name(name) and snake(name) in ("created_at", "created", "date_created"):
            if field.format == "date-time":
                stamp, time = {name: "2100-01-01T00:00:00Z"}, f"int(timestamp(i.{name}))"
            elif field.format == "unix-time":
                stamp, time = {name: "$now"}, f"i.{name}"
            else:
                continue
            # A time with no zone cannot be read, so it is only looked at where it is needed.
            conditions.append(f"(response.not_before == 0 || {time} >= response.not_before)")
            break
    items = selector("response.body", place) if place else "response.body"
    rule = {"read": _request(read, write), "found": f"{items}.filter(i, {' && '.join(conditions)})"}
    notes = [] if stamp else ["Tune: all these pages are read before each call. Add a filter."]
    pages = {"pages": _MOST_PAGES} if read.is_http else {}
    recovery = Recovery(rule | pages, read, names, place, stamp, notes)
    return only_ours(draft, write, recovery, item, caller)


def _new_id(write: Endpoint, key: str, noun: str) -> list[str]:
    """The way through the write's reply to what a delete takes as `key`. Empty if there is none."""
    prefix, made = unwrapped(write.reply, [write.body])
    parts = words(key)
    # {hook_id} below /hooks is the reply's `id`, but {user_id} below /members is not.
    is_own = set(parts[:-1]) <= set(map(singular, words(noun)))
    wanted = ["_".join(parts), *(parts[-1:] if is_own else ())]
    if "apiVersion" in made.fields and "metadata" in made.fields:  # as in Kubernetes
        prefix, made = f"{prefix}metadata.", made.fields["metadata"]
    plain = {snake(n): n for n, field in made.fields.items() if field.is_plain and is_plain_name(n)}
    return next(((prefix + plain[want]).split(".") for want in wanted if want in plain), [])


def _delete(write: Endpoint, delete: Endpoint) -> Recovery | None:
    key, noun = PARAMETER.findall(delete.path)[-1][0], path_shape(write.path).rpartition("/")[2]
    if delete.needs or "...}" in delete.path or not (way := _new_id(write, key, noun)):
        return None
    rule = {"send": _request(delete, write, reduce(selector, way, "response.body"))}
    conditions = [f"!('{name}' in args)" for name in write.body.fields if _DRY_RUN.fullmatch(name)]
    if {"200", "201"} <= write.statuses:  # its 200 is for a thing that was there before
        conditions.append("response.status == 201")
    if conditions:
        rule["when"] = " && ".join(conditions)
    return Recovery(rule, delete, way[-1:], ".".join(way[:-1]))


def _delete_by_tool(write: Endpoint, delete: Endpoint, noun: str) -> Recovery | None:
    shared = [name for name in delete.required if name in write.required]
    keys = [name for name in delete.required if name not in shared]
    if len(keys) != 1 or not all(map(is_plain_name, delete.required)):
        return None
    if not (way := _new_id(write, keys[0], noun)):
        return None
    args = _passed_on(shared) | {keys[0]: f"${{{reduce(selector, way, 'response.body')}}}"}
    return Recovery({"send": delete.request, "args": args}, delete, way[-1:], ".".join(way[:-1]))


def _restore_by_tool(write: Endpoint, read: Endpoint, resource: str) -> Recovery | None:
    """A tool's `args` are a fixed mapping, so all the fields that it can set are written back."""
    names = [name for name in _shown_fields(write, read.reply) if name not in read.required]
    known = [*read.required, *names]
    if not names or set(write.needs) - set(known) or reaches_out(write):
        return None
    before = f"state.{resource}"
    is_known = f"{_texts(names)}.all(k, {_can_be_restored(write, names, before)})"
    rule = {
        "when": f"{before} != null && args.all(k, k in {_texts(known)}) && {is_known}",
        "send": write.request,
        "args": _passed_on(read.required) | _passed_on(names, before),
    }
    return Recovery(rule, read, names)


def _can_be_restored(write: Endpoint, names: list[str], before: str) -> str:
    nullable = [name for name in names if write.body.fields[name].is_nullable]
    or_null = f" || k in {_texts(nullable)}" if nullable else ""
    return f"k in {before} && ({before}[k] != null{or_null})"


def _restore(write: Endpoint, read: Endpoint, resource: str) -> Recovery | None:
    names = _shown_fields(write, read.reply)
    writable = {name for name, field in write.body.fields.items() if not field.is_read_only}
    # A PUT also resets what it leaves out, so all of that must be known.
    is_whole = write.method == "PUT"
    if not names or not write.takes_json or set(write.needs) - set(names):
        return None
    if (is_whole and writable - set(names)) or write.is_destructive or reaches_out(write):
        return None
    before = f"state.{resource}"
    restored = _texts(names) if is_whole else "args.map(k, k)"
    is_known = f"{restored}.all(k, {_can_be_restored(write, names, before)})"
    rule = {
        "when": f"{before} != null && args.all(k, k in {_texts(names)}) && {is_known}",
        "send": _request(write, write),
        "json": f"${{pick({before}, {restored})}}",
    }
    return Recovery(rule, read, names)
