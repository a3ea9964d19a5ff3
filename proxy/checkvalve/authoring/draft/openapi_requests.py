"""Reads what an operation can be given: its query and its body, which a policy sees as `args`."""

import re
from typing import Any

from checkvalve.authoring.draft.model import Endpoint
from checkvalve.authoring.draft.openapi_schemas import (
    References,
    Schema,
    both,
    is_true,
    mapping,
    or_null,
    sequence,
    types,
)
from checkvalve.authoring.draft.outline import Outline
from checkvalve.wire.payload import FORM, MULTIPART, is_json

# In a query or form, a list or a mapping has many spellings: a=1&a=2, a=1,2, a[b]=1, or JSON text.
_ANY_SPELLING: Schema = {"type": ["string", "array", "object"]}
_ANYTHING: Schema = {"anyOf": [{"type": "array"}, {}]}  # only a list may be given twice
_NAME = re.compile(r"[^\[\]]{1,100}")


def describe_request(
    endpoint: Endpoint,
    references: References,
    outlines: Outline,
    operation: dict[str, Any],
    parameters: dict[tuple[str, str], dict[str, Any]],
    document: dict[str, Any],
) -> None:
    request = references.follow(operation.get("requestBody"))
    bodies = {
        label.partition(";")[0].strip().lower(): mapping(content).get("schema")
        for label, content in mapping(request.get("content")).items()
    }
    for (place, _), parameter in parameters.items():
        if place == "body":
            labels = sequence(operation.get("consumes", document.get("consumes")))
            request = parameter
            bodies = {str(k): parameter.get("schema") for k in labels or ["application/json"]}
    given = {
        name: parameter
        for (place, name), parameter in parameters.items()
        if place in ("query", "formData")
    }
    beside = {
        "properties": {name: p.get("schema", p) for name, p in given.items()},
        "required": [name for name, p in given.items() if is_true(p.get("required"))],
    }
    readable = {k: v for k, v in bodies.items() if is_json(k) or k in (FORM, MULTIPART, "*/*")}
    others = bodies.keys() - readable.keys()
    endpoint.body = outlines.of({"allOf": [*bodies.values(), beside]})
    endpoint.takes_json = "application/json" in bodies
    endpoint.takes_any_type = "*/*" in bodies
    endpoint.is_opaque = bool(others) or any("json-patch" in label for label in bodies)
    if not all(label.endswith("xml") and readable for label in others):
        return  # a body such as a file, which must not be read as fields

    schemas = [_as_args(references.simplified(schema)) for schema in readable.values()]
    body = schemas[0] if schemas and all(s == schemas[0] for s in schemas) else {}
    if readable.keys() & {FORM, MULTIPART}:
        body = _as_text(body, _ANY_SPELLING if len(readable) == 1 else _ANYTHING)
    if endpoint.method == "PATCH":  # descriptions reuse the whole thing's schema for its parts
        body = _partial(body)
    # In a merge patch null removes a field. Kubernetes, which takes */*, reads it as no value.
    if any(label == "*/*" or "merge-patch" in label for label in readable):
        body = _with_nulls(body)
    # A body of another type, such as protobuf, has no fields that a policy sees.
    if others or "*/*" in bodies or not is_true(request.get("required")):
        endpoint.expected = body.get("required", [])
        body = {key: value for key, value in body.items() if key not in ("required", "anyOf")}
        if endpoint.expected and not others and not _has_key_in_query(document):
            body |= _if_any_body(endpoint.expected, sorted(given))
    if given or _has_key_in_query(document):
        body = _open(body)
    query = _as_text(references.simplified(beside), _ANY_SPELLING)
    for name in query.get("properties", {}).keys() & body.get("properties", {}).keys():
        body["properties"][name], query["properties"][name] = _ANYTHING, {}
    if schema := both(body, query):
        endpoint.schema = {"type": "object", **schema}


def _if_any_body(required: list[str], query: list[str]) -> Schema:
    """A body that may be left out must still be whole if it is sent."""
    if any("[" in name for name in query):  # `args` nests these
        return {}
    is_absent = {"propertyNames": {"enum": query}} if query else {"maxProperties": 0}
    return {"if": is_absent, "else": {"required": required}}


def _as_args(body: Schema) -> Schema:
    """Only an object's fields are in `args`; for any other body it is empty."""
    if set(types(body)) - {"object"}:
        return {"properties": body["properties"]} if "properties" in body else {}
    args: Schema = {
        k: body[k] for k in ("required", "properties", "additionalProperties") if k in body
    }
    choices = [_as_args(choice) for choice in body.get("anyOf", ())]
    if choices and all(choices):
        args["anyOf"] = [both(choice, {"type": "object"}) for choice in choices]
    return args


def _as_text(schema: Schema, loose: Schema) -> Schema:
    """For fields that come as text. An empty list or a null is not sent at all."""
    fields, required = {}, []
    for name, field in schema.get("properties", {}).items():
        kinds = set(types(field))
        is_plain = len(kinds - {"null"}) == 1 and not kinds & {"array", "object"}
        if _NAME.fullmatch(name):
            is_exact = is_plain and "anyOf" not in field
            fields[name] = field if is_exact else loose | _inner_lists(field)
            if name in schema.get("required", ()) and is_plain and "null" not in kinds:
                required.append(name)
    return {k: v for k, v in (("required", required), ("properties", fields)) if v}


def _inner_lists(schema: Schema) -> Schema:
    """Names the lists within a mapping, so that a[b]=1&a[b]=2 is read as one."""
    fields: Schema = {}
    for branch in (schema, *schema.get("anyOf", ())):
        for name, field in branch.get("properties", {}).items():
            if any("array" in types(choice) for choice in (field, *field.get("anyOf", ()))):
                fields[name] = _ANYTHING
            elif inner := _inner_lists(field):
                fields[name] = inner
    return {"properties": fields} if fields else {}


def _partial(schema: Schema) -> Schema:
    """The items of a list are still whole."""
    part = {key: value for key, value in schema.items() if key != "required"}
    if "properties" in part:
        part["properties"] = {name: _partial(field) for name, field in part["properties"].items()}
    if "anyOf" in part:
        part["anyOf"] = [_partial(choice) for choice in part["anyOf"]]
    return part


def _with_nulls(schema: Schema) -> Schema:
    loose = dict(schema)
    if "properties" in schema:
        loose["properties"] = {
            name: _with_nulls(field if name in schema.get("required", ()) else or_null(field))
            for name, field in schema["properties"].items()
        }
    if "items" in schema:
        loose["items"] = _with_nulls(schema["items"])
    if "anyOf" in schema:
        loose["anyOf"] = list(map(_with_nulls, schema["anyOf"]))
    return loose


def _open(body: Schema) -> Schema:
    """With room for the query's fields."""
    opened = {key: value for key, value in body.items() if key != "additionalProperties"}
    return opened | ({"anyOf": list(map(_open, body["anyOf"]))} if "anyOf" in body else {})


def _has_key_in_query(document: dict[str, Any]) -> bool:
    schemes = mapping(document.get("components")).get("securitySchemes")
    schemes = mapping(schemes or document.get("securityDefinitions"))
    return any(mapping(scheme).get("in") == "query" for scheme in schemes.values())
