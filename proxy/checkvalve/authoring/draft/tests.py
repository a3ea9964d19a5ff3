"""Writes the tests of a draft, with values made up from its schemas."""

import math
from collections.abc import Iterator
from typing import Any

from jsonschema import Draft202012Validator

from checkvalve.authoring.draft.model import Draft, Endpoint, Recovery, Resource
from checkvalve.authoring.draft.naming import selector
from checkvalve.authoring.draft.openapi_schemas import mapping
from checkvalve.authoring.draft.yaml_lines import comment, entry
from checkvalve.core.address import plain_segments
from checkvalve.core.values import compact
from checkvalve.policy.routes import PARAMETER, Router

_LARGEST_SAMPLE = 100
_OTHER_PROTOCOLS = ("/mcp", "/graphql", "/git-receive-pack", "/git-upload-pack")

Step = dict[str, Any]
Test = tuple[str, list[Step]]


def tests_text(draft: Draft) -> str:
    router: Router[Endpoint] = Router()
    for endpoint in draft.endpoints:
        router.add(endpoint.pattern, endpoint)
    tests = dict(_unmatched(draft, router))
    for endpoint in draft.endpoints:
        if not endpoint.is_read and _can_call(endpoint, router):
            tests.update(_of_write(draft, endpoint))
        elif endpoint.hourly and _can_call(endpoint, router):
            tests.update(_of_limits(endpoint, {}))
    if draft.refuses_websockets:
        call = {"call": "GET /socket", "headers": {"Sec-WebSocket-Key": "a"}, "expect": "blocked"}
        tests["a WebSocket is refused"] = [call]
    lines = comment(f"Tests of {draft.api}.yaml, with made-up values. Run: checkvalve test FOLDER")
    if draft.resources:
        replies = {_request(r.read): _reply(r) for r in draft.resources.values()}
        lines += [*entry("upstream", replies, is_open=True), ""]
    lines.append("tests:")
    for name, steps in tests.items():
        lines += [*entry(name, steps, 2, is_open=True), ""]
    return "\n".join(lines)


def _reply(resource: Resource) -> dict[str, Any]:
    if resource.is_text:
        return {"$text": "before"}
    reply: dict[str, Any] = {}
    for dotted in resource.watch:
        reply = _with(reply, dotted, "before")
    return reply


def _with(fields: dict[str, Any], dotted: str, value: Any) -> dict[str, Any]:
    name, _, rest = dotted.partition(".")
    return fields | {name: _with(mapping(fields.get(name)), rest, value) if rest else value}


def _target(endpoint: Endpoint) -> str:
    return PARAMETER.sub("1", endpoint.path)


def _request(endpoint: Endpoint) -> str:
    return f"{endpoint.method} {_target(endpoint)}"


def _can_call(endpoint: Endpoint, router: Router[Endpoint]) -> bool:
    if not endpoint.is_http:
        return True
    found = router.find(endpoint.method, plain_segments(_target(endpoint)))
    is_own = bool(found) and found[0][0] is endpoint
    return is_own and not endpoint.path.lower().rstrip("/").endswith(_OTHER_PROTOCOLS)


def _unmatched(draft: Draft, router: Router[Endpoint]) -> Iterator[Test]:
    if kind := next((e.method for e in draft.endpoints if e.method in ("mcp", "tool")), ""):
        yield "a tool with no action is held", [{"call": f"{kind} no_such_tool", "expect": "held"}]
        return
    path = "/not/named"
    while router.find("GET", plain_segments(path)) + router.find("POST", plain_segments(path)):
        path += "/here"
        if len(path) > _LARGEST_SAMPLE:  # an action takes every path
            return
    yield "a read with no action passes", [{"call": f"GET {path}", "expect": "allowed"}]
    yield "a write with no action is held", [{"call": f"POST {path}", "expect": "held"}]


def _call(endpoint: Endpoint, args: dict[str, Any], **checks: Any) -> Step:
    step: Step = {"call": _request(endpoint)}
    query = {
        name: value
        for name, value in args.items()
        if not endpoint.is_http or (name in endpoint.query and type(value) in (str, int))
    }
    body = {name: value for name, value in args.items() if name not in query}
    return step | ({"args": query} if query else {}) | ({"json": body} if body else {}) | checks


def _of_write(draft: Draft, write: Endpoint) -> Iterator[Test]:
    name = write.name
    args = sample((write.schema or {}) | {"type": "object", "required": write.needs})
    if write.required:
        yield f"{name} needs its fields", [_call(write, {}, expect="invalid")]
    if not isinstance(args, dict) or "$" in compact(args):  # the test format gives $ a meaning
        return
    for key in _naming_fields(write) if write.is_http else ():
        if "enum" not in write.properties[key]:
            args[key] = "1" if isinstance(args[key], str) else 1  # as in the paths of `upstream`
    if not _fits(write, args):
        return
    # The agent runs its own tool, when the model proposes it again and as often as it does.
    request, is_own = _request(write), write.method == "tool"
    if write.is_held:
        steps = [_call(write, args, action=name, expect="held"), {"sent": {request: 0}}]
        steps += [{"approve": "last"}, *([{"again": "allowed"}] if is_own else [])]
        yield f"{name} waits for a person", [*steps, {"sent": {request: 1}}]
    else:
        steps = [_call(write, args, action=name, expect="allowed")]
        steps += [] if is_own else [{"again": "replayed"}]
        yield f"{name} is sent once", [*steps, {"sent": {request: 1}}]
        yield from _of_limits(write, args)
        if draft.hourly:
            steps = [{"used": {"all_writes": draft.hourly}}, _call(write, args, expect="held")]
            yield "all writes together have an hourly limit", steps
    for dotted in write.held_fields:
        top, _, inner = dotted.partition(".")
        schema = write.properties.get(top, {})
        if inner:
            kind = {} if "anyOf" in schema else {"type": "object"}  # a form's field may be text too
            schema = schema | kind | {"required": [*schema.get("required", ()), inner]}
        more = args | {top: sample(schema)}
        if _fits(write, more) and (not inner or isinstance(more[top], dict)):
            yield f"{name} holds {dotted}", [_call(write, more, expect="held")]
            break
    if write.reconcile and (steps := _read_back(draft, write, args, write.reconcile)):
        yield f"{name} is found after a lost reply", steps
    if write.undo and (steps := _undone(write, args, write.undo)):
        yield f"{name} is undone", steps
    if write.checks_verb:
        yield f"{name} holds a destructive verb", _with_verb(draft, write, args)
    for key in write.state:
        if (resource := draft.resources[key]).watch:
            yield f"{name} is stale once its {key} has changed", _stale(write, args, resource)


def _fits(write: Endpoint, args: dict[str, Any]) -> bool:
    return "$" not in compact(args) and (
        not write.schema or Draft202012Validator(write.schema).is_valid(args)
    )


def _sent(write: Endpoint, args: dict[str, Any], outcome: str, **keys: Any) -> list[Step]:
    """With an approval, if it needs one."""
    if write.is_held:
        approval = {"approve": "last", "expect": "unknown" if outcome == "sent" else outcome}
        return [_call(write, args, expect="held", **keys), approval]
    return [_call(write, args, expect=outcome, **keys)]


def _setting(write: Endpoint, args: dict[str, Any], recovery: Recovery) -> dict[str, Any] | None:
    """A call that sets one of its fields, and none that would hold it."""
    names = recovery.fields
    free = [name for name in names if name not in write.held_fields]
    more = {name: sample(write.properties.get(name)) for name in free[:1]} | args
    is_known = more.keys() <= {*names, *write.query, *recovery.other.required}
    is_known = is_known and None not in more.values()
    return more if free and is_known and _fits(write, more) else None


def _read_back(
    draft: Draft, write: Endpoint, args: dict[str, Any], recovery: Recovery
) -> list[Step]:
    read = _request(recovery.other)
    before: Any = {"id": 1}
    after: Any = 404
    if write.method != "DELETE" and any(r.read is recovery.other for r in draft.resources.values()):
        if not (after := _setting(write, args, recovery)):
            return []
        args = after
    elif write.method != "DELETE":
        before, after = [], [{"id": 1} | args | recovery.stamp]
        if recovery.place:
            before, after = {recovery.place: before}, {recovery.place: after}
    steps = _sent(write, args, "sent", reply="lost", changes={read: after})
    replies = {read: before}
    if recovery.caller:
        caller, key = recovery.caller
        replies[_request(caller)] = {key: 1}
    return [{"upstream": replies}, *steps, {"wait": "2s"}, {"queue": 0}]


def _undone(write: Endpoint, args: dict[str, Any], recovery: Recovery) -> list[Step]:
    other, request = _request(recovery.other), _request(write)
    if not recovery.other.is_read:
        reply = _with({}, ".".join(filter(None, [recovery.place, recovery.fields[0]])), 1)
        reply |= {"$status": 201} if write.is_http else {}
        steps = [{"upstream": {other: {}}}, *_sent(write, args, "allowed", reply=reply)]
        return [*steps, {"rollback": ["undone"]}, {"sent": {other: 1}}]
    if not (given := _setting(write, args, recovery)):
        return []
    changed = {name: value for name, value in given.items() if name in recovery.fields}
    replies = {other: dict.fromkeys(recovery.fields, "before"), request: {}}
    steps = [{"upstream": replies}, *_sent(write, given, "allowed", changes={other: changed})]
    return [*steps, {"rollback": ["undone"]}, {"sent": {request: 2}}]


def _with_verb(draft: Draft, write: Endpoint, args: dict[str, Any]) -> list[Step]:
    call = _call(write, args, expect="held")
    call["call"] = call["call"].rstrip("/").removesuffix("1") + "wipe-1"
    resources = [draft.resources[key] for key in write.state]
    replies = {resource.read.request: _reply(resource) for resource in resources}
    return [{"upstream": replies}, call] if replies else [call]


def _naming_fields(write: Endpoint) -> list[str]:
    sources = " ".join(write.state.values())
    return [name for name in write.needs if f"({selector('args', name)})" in sources]


def _stale(write: Endpoint, args: dict[str, Any], resource: Resource) -> list[Step]:
    read = resource.read
    first = _call(read, {name: args[name] for name in read.required})
    edit = {"edit": {_request(read): _with({}, resource.watch[0], "after")}}
    if resource.is_text:
        edit = {"upstream": {_request(read): {"$text": "after"}}}
    return [first, edit, _call(write, args, expect="stale")]


def _of_limits(write: Endpoint, args: dict[str, Any]) -> Iterator[Test]:
    def at_limit(given: dict[str, Any], limit: str, used: int) -> list[Step]:
        """One call fits, and the next does not."""
        second = _call(write, given, expect="held", fired=[limit])
        second["headers"] = {"Authorization": "Bearer other"}  # so that it is no duplicate
        return [{"used": {limit: used}}, _call(write, given, expect="allowed"), second]

    name = write.name
    if write.hourly:
        small = args | {ceiling.field: 0 for ceiling in write.ceilings}
        yield f"{name} has an hourly limit", at_limit(small, f"{name}_per_hour", write.hourly - 1)
    for ceiling in write.ceilings:
        most, more = (args | {ceiling.field: ceiling.each + extra} for extra in (0, 1))
        steps = [_call(write, most, expect="allowed"), _call(write, more, expect="held")]
        yield f"{name} holds a large {ceiling.field}", steps
        if ceiling.daily:
            steps = at_limit(most, f"{name}_{ceiling.field}_per_day", ceiling.daily - ceiling.each)
            yield f"{name} has a daily limit on {ceiling.field}", steps


def sample(schema: Any) -> Any:
    """A small value that a simplified schema is likely to accept."""
    if not isinstance(schema, dict):
        return "a"
    if "enum" in schema:
        return schema["enum"][0]
    if branches := schema.get("anyOf"):
        rest = {key: value for key, value in schema.items() if key != "anyOf"}
        merged = rest | branches[0]
        merged["required"] = [*rest.get("required", ()), *branches[0].get("required", ())]
        merged["properties"] = branches[0].get("properties", {}) | rest.get("properties", {})
        return sample(merged)
    kind = schema.get("type", "object" if schema.get("required") else "string")
    kind = kind[0] if isinstance(kind, list) else kind
    if kind == "object":
        properties = schema.get("properties", {})
        return {name: sample(properties.get(name)) for name in schema.get("required", ())}
    if kind == "array":
        return [sample(schema.get("items"))] * min(schema.get("minItems", 1), 10)
    if kind in ("integer", "number"):
        least = max(schema.get("minimum", 1), math.floor(schema.get("exclusiveMinimum", 0)) + 1)
        return min(math.ceil(least), schema.get("maximum", least + 1))
    if kind == "string":
        return "a" * min(schema.get("minLength") or 1, _LARGEST_SAMPLE)
    return True if kind == "boolean" else None
