"""Tells the caller's new item from an equal one that someone else made."""

import re
from dataclasses import replace

from checkvalve.authoring.draft.model import Draft, Endpoint, Recovery, Resource
from checkvalve.authoring.draft.naming import is_plain_name, path_shape, selector, snake
from checkvalve.authoring.draft.outline import Outline
from checkvalve.authoring.draft.resources import resource_name
from checkvalve.policy.routes import PARAMETER

_AUTHORS = ("created_by", "creator", "author", "sender", "user", "owner")  # the surest first
_KEYS = ("id", "login", "username", "email")
_CALLER_PATH = re.compile(r"(/api)?(/v[0-9.]+)?(/(users?|auth))?/(me|whoami|user|myself)")
_CALLER_TOOL = re.compile(r"(get_)?(me|whoami|current_user)")


def caller_read(everything: list[Endpoint]) -> Endpoint | None:
    """The read that says who is calling, such as GET /users/me."""
    for read in everything:
        is_it = read.method == "GET" and _CALLER_PATH.fullmatch(path_shape(read.path))
        is_it = is_it or (read.method == "mcp" and _CALLER_TOOL.fullmatch(snake(read.path)))
        if is_it and read.is_read and not read.required and read.reply.fields.keys() & set(_KEYS):
            return read
    return None


def only_ours(
    draft: Draft, write: Endpoint, listed: Recovery, item: Outline, caller: Endpoint | None
) -> Recovery | None:
    """None if the items have authors and the caller cannot be told among them."""
    if not (author := _author(write, item)):
        note = "Tune: add `ours`, or an equal item that another makes just then passes for this."
        return replace(listed, notes=[*listed.notes, note])
    field = item.fields[author]
    keys = [key for key in _KEYS if caller and key in caller.reply.fields]
    keys = [key for key in keys if key in field.fields or field.is_plain]
    if not caller or not keys:
        write.about.append(f"Tune: no read-back, as no read shows the caller's `{author}`.")
        return None
    name = next((n for n, resource in draft.resources.items() if resource.read is caller), "")
    if not name:
        name = resource_name(caller, set(draft.resources))
        draft.resources[name] = Resource(caller, [], [], is_guess=False)
    value, key = selector("item", author), keys[0]
    if field.is_plain:  # which of the caller's names it holds, no description says
        is_callers = f"{keys}.exists(k, k in state.caller && state.caller[k] == {value})"
    else:
        is_callers = f"{value}.{key} == state.caller.{key}"
    rule = {
        "state": {"caller": f"{name}()"},
        "ours": f"state.caller != null && {value} != null && {is_callers}",
    }
    stamp = listed.stamp | {author: 1 if field.is_plain else {key: 1}}
    return replace(listed, rule=listed.rule | rule, stamp=stamp, caller=(caller, key))


def _author(write: Endpoint, item: Outline) -> str:
    """The field that says who made an item. One that every call names says whom it is for."""
    given = [*write.needs, *(name for name, _ in PARAMETER.findall(write.path))]
    named = {snake(name).removesuffix("_id") for name in given}
    shown = {snake(name).removesuffix("_id"): name for name in item.fields if is_plain_name(name)}
    return next((shown[word] for word in _AUTHORS if word in shown and word not in named), "")
