"""Writes a draft as commented YAML. Text from outside only ever lands in a comment or a value."""

import re
from collections.abc import Iterator
from typing import Any

from checkvalve.authoring.draft.model import WEBSOCKET, Ceiling, Draft, Endpoint, Resource
from checkvalve.authoring.draft.naming import ERASING_WORDS, selector
from checkvalve.authoring.draft.yaml_lines import comment, entry, flow
from checkvalve.policy.routes import READ_METHODS

_MOST_NOTES = 30
_VERBS = "|".join((*ERASING_WORDS, "cancel", "revoke", "reset", "refund"))
_LOOKS_LIKE_A_READ = re.compile(
    r"[/:._-](search|filter|query|count|list|lookup|paginate|history)/?$", re.IGNORECASE
)
_EXAMPLE = """\
# Name each write that may pass. `checkvalve learn` drafts this from recorded traffic.
# actions:
#   refund:
#     match: POST /refunds
#     rules:
#       - hold: args.amount > 10000
#         reason: A refund of more than 100.00 needs a person."""

_WEBSOCKET = f"""\
  # Tune: a WebSocket's messages are not checked. To let one through, put its action above this.
  {WEBSOCKET}:
    match: GET /{{path...}}
    when: "'sec-websocket-key' in headers"
    rules:
      - block: true
        reason: No rule would see the messages of this WebSocket.
"""


def policy_text(draft: Draft) -> str:
    lines = comment(f'{draft.origin} Read it before you enforce it; look for "Tune".')
    for note in draft.notes[:_MOST_NOTES]:
        lines += comment(note)
    if len(draft.notes) > _MOST_NOTES:
        lines += comment(f"And {len(draft.notes) - _MOST_NOTES} more such notes.")
    upstream = draft.upstreams if len(draft.upstreams) > 1 else draft.upstreams[0]
    lines += ["version: 1", *entry("api", draft.api), *entry("upstream", upstream)]
    lines += ["", "# Tune: what happens to a call that no action names: allow, hold or block."]
    lines += ["unmatched: {read: allow, write: hold}"]
    if draft.resources:
        lines += [
            "",
            "# Fetched again just before a write. If a watched field has changed since the",
        ]
        lines += ["# agent read it, the write is refused as stale.", "resources:"]
        written = {name for endpoint in draft.endpoints for name in endpoint.state}
        for name, resource in draft.resources.items():
            lines += _resource(name, resource, is_written=name in written)
    if draft.endpoints:
        lines += ["", "# The first that matches is the call's action. A retry is not sent again."]
        lines += ["actions:", *([_WEBSOCKET] if draft.refuses_websockets else ())]
        lines += [line for e in draft.endpoints for line in ("", *_action(e))][1:]
    else:
        lines += ["", _EXAMPLE]
    if limits := [line for endpoint in draft.endpoints for line in _limits(endpoint)]:
        is_guess = draft.hourly or any(e.is_read and e.hourly for e in draft.endpoints)
        why = "a guess" if is_guess else "at least twice the most that was seen"
        lines += ["", f"# Tune: each is {why}. Below it, writes need no person.", "limits:"]
        if draft.hourly:
            lines += entry("all_writes", {"max": draft.hourly, "window": "1h", "then": "hold"}, 2)
        lines += limits
    if draft.endpoints:
        lines += ["", *comment(draft.summary_text())]
    return "\n".join(lines) + "\n"


def _resource(name: str, resource: Resource, *, is_written: bool) -> Iterator[str]:
    yield f"  {flow(name)}:"
    yield from entry("read", resource.read.request, 4)
    if resource.read.required:
        yield from entry("args", {param: f"{{{param}}}" for param in resource.read.required}, 4)
    if resource.is_text:
        yield "    text: true"
    if is_written and not resource.read.is_http:
        yield "    # Tune: an error from this tool stops the write, unless `missing` names it."
    if resource.is_guess or (is_written and not resource.watch):
        yield "    # Tune: its reply is not known. Watch the fields that a write depends on."
    yield from entry("watch", resource.watch, 4)


def _action(endpoint: Endpoint) -> Iterator[str]:
    for text in endpoint.about:
        yield from comment(text, 2)
    if endpoint.method == "POST" and endpoint.is_read:
        yield "  # Tune: its name and reply say that it only reads, so each repeat is sent."
    elif endpoint.method == "POST" and _LOOKS_LIKE_A_READ.search(endpoint.path):
        yield "  # Tune: if this only reads, add `effect: read`, and drop its limit or hold."
        yield "  # Until then, a repeat of it is answered with the earlier reply."
    yield f"  {flow(endpoint.name)}:"
    yield from entry("match", endpoint.request, 4)
    if endpoint.method != "graphql" and endpoint.is_read != (endpoint.method in READ_METHODS):
        yield f"    effect: {'read' if endpoint.is_read else 'write'}"
    if endpoint.schema and not (endpoint.is_read and endpoint.is_http):
        yield from entry("schema", endpoint.schema, 4)
    if endpoint.state:
        yield from entry("state", endpoint.state, 4, is_open=True)
    rules = [_ceiling_rule(endpoint, ceiling) for ceiling in endpoint.ceilings]
    if rules:
        yield "    # Tune: the largest that was seen, rounded up."
    if endpoint.checks_verb:
        part = selector("path", endpoint.maybe_verb)
        condition = f"{part}.matches('(?i)(^|[^a-z])({_VERBS})')"
        rules.append({"hold": condition, "reason": "This path ends in a destructive verb."})
    if endpoint.held_fields:
        reason = "This sets a field that may give access or move money, so it needs a person."
        rules.append({"hold": _has_any(endpoint.held_fields), "reason": reason})
    if endpoint.is_held:
        reason = endpoint.hold or "This may be hard to undo, so it needs a person."
        rules.append({"hold": True, "reason": reason})
        yield "    # Tune: give a condition in place of `true`, to let the harmless cases pass."
    if rules:
        yield from entry("rules", rules, 4, is_open=True)
    for key, recovery in ("reconcile", endpoint.reconcile), ("undo", endpoint.undo):
        if recovery:
            for note in recovery.notes:
                yield from comment(note, 4)
            yield from entry(key, recovery.rule, 4, is_open=True)


def _has_any(fields: list[str]) -> str:
    """Whatever the case of their letters, as some servers read them."""
    groups: dict[str, list[str]] = {}
    for dotted in fields:
        above, _, name = dotted.rpartition(".")
        groups.setdefault(above, []).append(name.lower())
    conditions = []
    for above, names in groups.items():
        has = f"exists(f, f.lowerAscii() in {names})"
        is_it = f"k.lowerAscii() == '{above.lower()}' && type(args[k]) == map"
        conditions.append(f"args.exists(k, {is_it} && args[k].{has})" if above else f"args.{has}")
    return " || ".join(conditions)


def _ceiling_rule(endpoint: Endpoint, ceiling: Ceiling) -> dict[str, Any]:
    given = "" if ceiling.field in endpoint.required else f"has(args.{ceiling.field}) && "
    point = ".0" if ceiling.value.startswith("double") else ""
    return {
        "hold": f"{given}{ceiling.value} > {ceiling.each}{point}",
        "reason": f"More than {ceiling.each} as `{ceiling.field}` needs a person.",
    }


def _limits(endpoint: Endpoint) -> Iterator[str]:
    name = endpoint.name
    if endpoint.hourly:
        limit = {"actions": [name], "max": endpoint.hourly, "window": "1h", "then": "hold"}
        yield from entry(f"{name}_per_hour", limit, 2)
    for ceiling in endpoint.ceilings:
        total = ceiling.value
        if ceiling.field not in endpoint.required:
            total = f"has(args.{ceiling.field}) ? dyn({total}) : dyn(0)"
        if ceiling.daily:
            limit = {"actions": [name], "sum": total, "max": ceiling.daily}
            yield from entry(
                f"{name}_{ceiling.field}_per_day", limit | {"window": "24h", "then": "hold"}, 2
            )
