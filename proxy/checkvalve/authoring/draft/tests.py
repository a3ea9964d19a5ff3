"""Writes the tests of a draft, with values made up from its schemas."""

import math
from collections.abc import Iterator
from typing import Any

from checkvalve.authoring.draft.model import Draft, Endpoint, Resource, selector
from checkvalve.authoring.draft.text import comment, entry
from checkvalve.core.address import plain_segments
from checkvalve.core.values import compact
from checkvalve.policy.routes import PARAMETER, Router
from checkvalve.policy.schemas import build_validator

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
    lines = comment(f"Tests of {draft.api}.yaml, with made-up values. Run: checkvalve test FOLDER")
    if draft.resources:
        replies = {_request(r.read): _reply(r) for r in draft.resources.values()}
        lines += [*entry("upstream", replies, is_open=True), ""]
    lines.append("tests:")
    for name, steps in tests.items():
        lines += [*entry(name, steps, 2, is_open=True), ""]
    return "\n".join(lines)


def _reply(resource: Resource) -> dict[str, str]:
    return dict.fromkeys(resource.watch, "before")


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
    if any(endpoint.method == "mcp" for endpoint in draft.endpoints):
        yield "a tool with no action is held", [{"call": "mcp no_such_tool", "expect": "held"}]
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
    name, args = write.name, sample(write.schema or {"type": "object"})
    if write.required:
        yield f"{name} needs its fields", [_call(write, {}, expect="invalid")]
    if not isinstance(args, dict) or "$" in compact(args):  # the test format gives $ a meaning
        return
    for key in _naming_fields(write) if write.is_http else ():
        args[key] = "1" if isinstance(args[key], str) else 1  # as in the paths of `upstream`
    if write.schema and not build_validator(write.schema).is_valid(args):
        return
    request = _request(write)
    if write.is_destructive:
        steps = [_call(write, args, action=name, expect="held"), {"sent": {request: 0}}]
        yield f"{name} waits for a person", [*steps, {"approve": "last"}, {"sent": {request: 1}}]
    else:
        steps = [_call(write, args, action=name, expect="allowed"), {"again": "replayed"}]
        yield f"{name} is sent once", [*steps, {"sent": {request: 1}}]
        yield from _of_limits(write, args)
    if write.checks_verb:
        yield f"{name} holds a destructive verb", _with_verb(draft, write, args)
    for key in write.state:
        if (resource := draft.resources[key]).watch:
            yield f"{name} is stale once its {key} has changed", _stale(write, args, resource)


def _with_verb(draft: Draft, write: Endpoint, args: dict[str, Any]) -> list[Step]:
    call = _call(write, args, expect="held")
    call["call"] = call["call"].rstrip("/").removesuffix("1") + "wipe-1"
    resources = [draft.resources[key] for key in write.state]
    replies = {resource.read.request: _reply(resource) for resource in resources}
    return [{"upstream": replies}, call] if replies else [call]


def _naming_fields(write: Endpoint) -> list[str]:
    sources = " ".join(write.state.values())
    return [name for name in write.required if f"({selector('args', name)})" in sources]


def _stale(write: Endpoint, args: dict[str, Any], resource: Resource) -> list[Step]:
    read = resource.read
    first = _call(read, {} if read.is_http else {name: args[name] for name in resource.params})
    edit = {"edit": {_request(read): {resource.watch[0]: "after"}}}
    return [first, edit, _call(write, args, expect="stale")]


def _of_limits(write: Endpoint, args: dict[str, Any]) -> Iterator[Test]:
    def at_limit(given: dict[str, Any], limit: str, used: int) -> list[Step]:
        """One call fits, and the next does not."""
        second = _call(write, given, expect="held", fired=[limit])
        second["args"] = {**second.get("args", {}), "try": 2}  # so that it is no duplicate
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
