"""GitHub's own descriptions of its REST and GraphQL APIs, from Octokit's packages."""

import json
from functools import cache
from pathlib import Path

import graphql

from tests.sweeps.sdk_calls import Call

_OCTOKIT = Path(__file__).parents[1] / "node/node_modules/@octokit"
_METHODS = ("get", "post", "put", "patch", "delete")


@cache
def rest():
    """The calls, and the URLs of the servers."""
    document = json.loads((_OCTOKIT / "openapi/generated/api.github.com.json").read_bytes())

    def fields(schema):
        if "$ref" in schema:
            return fields(document["components"]["schemas"][schema["$ref"].rpartition("/")[2]])
        choices = (part for key in ("oneOf", "anyOf", "allOf") for part in schema.get(key, ()))
        return frozenset(schema.get("properties", ())).union(*map(fields, choices))

    calls, servers = [], list(document["servers"])
    for path, item in document["paths"].items():
        for method in item.keys() & _METHODS:
            body = (
                item[method].get("requestBody", {}).get("content", {}).get("application/json", {})
            )
            name = item[method]["operationId"].partition("/")[2]
            calls.append(Call(method.upper(), path, name, fields(body.get("schema", {}))))
            servers += item[method].get("servers", ())
    return sorted(calls), {server["url"] for server in servers}


@cache
def schema():
    document = json.loads((_OCTOKIT / "graphql-schema/schema.json").read_bytes())
    return graphql.build_client_schema(document.get("data", document), assume_valid=True)


def mutations():
    return [
        Call("graphql", name, name, frozenset(field.args["input"].type.of_type.fields))
        for name, field in schema().mutation_type.fields.items()
    ]
