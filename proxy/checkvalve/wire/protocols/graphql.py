"""GraphQL over HTTP. Each root field of the chosen operation is one Operation."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import graphql
from graphql.language import ast

from checkvalve.core.call import Operation
from checkvalve.core.errors import TooLarge, Unreadable
from checkvalve.core.http import Bounds, Reply
from checkvalve.core.lifecycle import State
from checkvalve.core.values import ABSENT, canonical, dig, shown
from checkvalve.core.verdicts import Refusal
from checkvalve.wire.jsontext import given_twice, number, parse_json, too_deep, too_many
from checkvalve.wire.payload import Payload, json_meaning, reply_data
from checkvalve.wire.protocols.base import (
    MOST_OPERATIONS,
    Answer,
    Message,
    Proof,
    json_reply,
    status_proof,
)

_STORED_QUERY = ("id", "documentId", "queryId", "doc_id")
_PARAMS = ("query", "variables", "operationName", "extensions", *_STORED_QUERY)


def looks_like_graphql(body: Any) -> bool:
    entries = body if isinstance(body, list) else [body]
    keys = {"query", "extensions", *_STORED_QUERY}
    return any(isinstance(entry, dict) and entry.keys() & keys for entry in entries)


class GraphqlMessage(Message):
    proves_by_body = True

    def __init__(self, body: Any, bounds: Bounds, problem: Unreadable | None = None) -> None:
        self.is_batch = isinstance(body, list)
        self._entries: list[Any] = body if self.is_batch else [body]
        self._shapes: list[Any] = []  # all that an operation says beside its name and arguments
        found: list[Operation] = []
        try:
            if problem:
                raise problem
            if not self._entries:
                raise Unreadable("The GraphQL batch is empty.")
            for index, entry in enumerate(self._entries):
                budget = bounds.values // 2 // min(len(self._entries), MOST_OPERATIONS)
                for operation, shape in _Document(entry, index, bounds, budget).operations():
                    found.append(operation)
                    self._shapes.append(shape)
                    if len(found) > MOST_OPERATIONS:
                        raise TooLarge(f"The request has more than {MOST_OPERATIONS} root fields.")
            self.operations = found
        except RecursionError:
            self.problem = too_deep(bounds.depth)
        except Unreadable as malformed:
            self.problem = malformed

    def meaning(self, payload: Payload, ignore: Sequence[str]) -> Any:
        """Equal however the arguments are spelt. The selection counts, as it shapes the reply."""
        said = [
            [op.slot, op.name, op.effect, json_meaning(op.args, ignore), json_meaning(shape, ())]
            for op, shape in zip(self.operations, self._shapes, strict=True)
        ]
        known = (*_PARAMS, "operations")
        uploads = [pair for pair in payload.form if pair[0] not in known]
        uploads.sort(key=lambda pair: pair[0])
        others = [json_meaning(entry, [*known, *ignore]) for entry in self._entries]
        return [payload.query_meaning(_PARAMS), "graphql", self.is_batch, said, uploads, others]

    def refusal(self, refusal: Refusal, text: str) -> Reply:
        error = {"message": text, "type": refusal.verdict, "extensions": {"code": refusal.verdict}}
        body = {"errors": [error], "message": text}  # some clients look for the second on a 4xx
        count = min(max(len(self._entries), 1), MOST_OPERATIONS)
        return json_reply([body] * count if self.is_batch else body, refusal.status)

    def answer(self, reply: Reply, bounds: Bounds, operation: Operation | None) -> Answer:
        body, _ = reply_data(reply, bounds)
        index, key = operation.slot if operation else (0, "")
        if self.is_batch and isinstance(body, list) and index < len(body):
            body = body[index]
        if not isinstance(body, dict) or not 200 <= reply.status < 300:
            return Answer(reply, body, error=True)
        errors = body.get("errors") if isinstance(body.get("errors"), list) else []
        own = [error for error in errors or () if dig(error, "path.0") in (key, ABSENT)]
        value = body["data"].get(key, ABSENT) if isinstance(body.get("data"), dict) else ABSENT
        # A null beside an error may be a refusal or an outage, and not an absence.
        absent = value is None and all(map(_says_not_found, own))
        is_data = value is not ABSENT and value is not None and not own
        return Answer(reply, body, bool(errors), is_data, value if is_data else None, absent)

    def proof(self, head: Reply, whole: Reply | None, bounds: Bounds) -> Proof:
        by_status = status_proof(head.status)
        if not 200 <= head.status < 300 or whole is None:
            return by_status
        body, _ = reply_data(whole, bounds)
        states = {_state(entry) for entry in (body if isinstance(body, list) else [body])}
        if states == {State.APPLIED}:
            return by_status
        state = State.FAILED if states == {State.FAILED} else State.UNKNOWN
        first = dig(body, "0.errors.0.message" if self.is_batch else "errors.0.message")
        said = f"the error {shown(first)}" if isinstance(first, str) else "errors"
        return Proof(state, said, quiet=True)

    def reply_of(self, item: Any) -> Reply:
        slots = [op.slot for op in self.operations if op.effect == "write"]
        body = {"data": {key: item for _, key in slots}}
        return json_reply([body] if self.is_batch else body)


def _says_not_found(error: Any) -> bool:
    return "NOT_FOUND" in (dig(error, "type"), dig(error, "extensions.code"))


def _state(result: Any) -> State:
    if not isinstance(result, dict) or not result.get("errors"):
        return State.APPLIED
    if "data" not in result:
        return State.FAILED
    # A null beside an error: the field began to run, and may have got anywhere.
    fields = result["data"].values() if isinstance(result["data"], dict) else [None]
    return State.UNKNOWN if all(value is None for value in fields) else State.APPLIED


class _Document:
    """One entry of a request: a query, its variables, and the name of the operation to run."""

    def __init__(self, entry: Any, index: int, bounds: Bounds, budget: int) -> None:
        if not isinstance(entry, dict):
            raise Unreadable("A GraphQL request must be a JSON object.")
        if any(name not in _PARAMS and name.lower() in map(str.lower, _PARAMS) for name in entry):
            raise Unreadable("A field of the GraphQL request has the wrong case.")
        self._entry, self._index, self._bounds = entry, index, bounds
        self._variables = self._object("variables")
        # Fragments can make a short document expand without bound.
        self._budget = self._most = budget

    def _object(self, name: str) -> dict[str, Any]:
        value = self._entry.get(name) or {}
        if isinstance(value, str):  # in a URL, or from an older client
            value = parse_json(value, self._bounds.depth, self._bounds.values) or {}
        if not isinstance(value, dict):
            raise Unreadable(f"The GraphQL `{name}` must be an object.")
        return dict(value)

    def operations(self) -> Iterator[tuple[Operation, Any]]:
        query = self._entry.get("query")
        stored = {
            name: self._entry[name] for name in _STORED_QUERY if self._entry.get(name) is not None
        }
        hashed = dig(self._object("extensions"), "persistedQuery.sha256Hash")
        if query is not None and not isinstance(query, str):
            raise Unreadable("The GraphQL `query` must be text.")
        text = (query or "").encode(errors="replace")
        if hashed is not ABSENT and hashed != hashlib.sha256(text).hexdigest():
            stored["sha256Hash"] = hashed
        if stored:  # the server may run that one, whatever text comes with it
            label, slot = "a persisted GraphQL query", (self._index, "")
            unread = Operation("graphql", "", "write", dict(self._variables), slot, label)
            yield unread, [stored, self._entry.get("operationName")]
        if query:
            yield from self._root_fields(query)
        elif not stored:
            raise Unreadable("The GraphQL request has no query.")

    def _root_fields(self, query: str) -> Iterator[tuple[Operation, Any]]:
        try:
            document = graphql.parse(query, no_location=True, max_tokens=self._most)
        except graphql.GraphQLError as error:
            if f"more than {self._most} tokens" in error.message:
                raise too_many("tokens in a GraphQL query", self._most) from None
            where = f" at line {error.locations[0].line}" if error.locations else ""
            raise Unreadable(f"The GraphQL query has a syntax error{where}.") from None
        definitions = document.definitions
        self._fragments = _by_name(
            [d for d in definitions if isinstance(d, ast.FragmentDefinitionNode)]
        )
        chosen = self._choose(
            [d for d in definitions if isinstance(d, ast.OperationDefinitionNode)]
        )
        for variable in chosen.variable_definitions or ():
            if variable.default_value and variable.variable.name.value not in self._variables:
                self._variables[variable.variable.name.value] = self._value(variable.default_value)
        effect: Any = "write" if chosen.operation is ast.OperationType.MUTATION else "read"
        merged: dict[tuple[str, str, str], tuple[Operation, list[Any]]] = {}
        for field, conditions in self._fields(chosen.selection_set, (), self._directives(chosen)):
            name, key = field.name.value, (field.alias or field.name).value
            args, is_meta = self._arguments(field.arguments), name == "__typename"
            operation = Operation(
                "graphql",
                name,
                "read" if is_meta else effect,
                args,
                (self._index, key),
                plumbing=is_meta,
            )
            # The server runs fields that share a key and arguments as one.
            same = (key, name, json.dumps(args, sort_keys=True))
            merged.setdefault(same, (operation, []))[1].append([conditions, self._shape(field, ())])
        yield from merged.values()

    def _choose(self, operations: list[ast.OperationDefinitionNode]) -> ast.OperationDefinitionNode:
        name, by_name = self._entry.get("operationName"), _by_name(operations)
        if name and (not isinstance(name, str) or name not in by_name):
            raise Unreadable("The query has no operation with that operationName.")
        if not name and len(operations) != 1:
            raise Unreadable("The query needs exactly one operation, or an operationName.")
        chosen: ast.OperationDefinitionNode = by_name[name] if name else operations[0]
        return chosen

    def _spend(self) -> None:
        self._budget -= 1
        if self._budget < 0:
            raise too_many("fields in a GraphQL query, once it is expanded", self._most)

    def _inside(self, node: Any, within: tuple[str, ...]) -> tuple[Any, tuple[str, ...]]:
        """A fragment's definition, and the fragments that lead to it."""
        if not isinstance(node, ast.FragmentSpreadNode):
            return node, within
        name = node.name.value
        if name not in self._fragments or name in within:
            raise Unreadable(f"The fragment {name[:100]} is not defined, or contains itself.")
        return self._fragments[name], (*within, name)

    def _fields(
        self, selections: Any, within: tuple[str, ...], conditions: list[Any]
    ) -> Iterator[tuple[ast.FieldNode, list[Any]]]:
        """Also those under @skip or @include: a rule must not depend on the server's reading."""
        for node in selections.selections:
            self._spend()
            if isinstance(node, ast.FieldNode):
                yield node, conditions
            else:
                fragment, path = self._inside(node, within)
                yield from self._fields(
                    fragment.selection_set, path, conditions + self._directives(node)
                )

    def _directives(self, node: Any) -> list[Any]:
        """For a spread, also those of its fragment's definition."""
        found = [*(node.directives or ())]
        if isinstance(node, ast.FragmentSpreadNode):
            found += self._inside(node, ())[0].directives or ()
        return [[d.name.value, self._arguments(d.arguments)] for d in found]

    def _shape(self, node: Any, within: tuple[str, ...]) -> Any:
        self._spend()
        directives = self._directives(node)
        node, within = self._inside(node, within)
        inner = []
        for child in node.selection_set.selections if node.selection_set else ():
            head = []
            if isinstance(child, ast.FieldNode):
                key = (child.alias or child.name).value
                head = [key, child.name.value, self._arguments(child.arguments)]
            inner.append(canonical(json_meaning([head, self._shape(child, within)], ())))
        condition = getattr(node, "type_condition", None)
        below = hashlib.sha256("".join(sorted(inner)).encode()).hexdigest()
        return [condition and condition.name.value, directives, below]

    def _arguments(self, nodes: Any) -> dict[str, Any]:
        values = {name: self._value(node.value) for name, node in _by_name(nodes or ()).items()}
        return {name: value for name, value in values.items() if value is not ABSENT}

    def _value(self, node: Any) -> Any:
        self._spend()
        if isinstance(node, ast.VariableNode):
            return self._variables.get(node.name.value, ABSENT)
        if isinstance(node, ast.ObjectValueNode):
            return self._arguments(node.fields)
        if isinstance(node, ast.ListValueNode):
            return [None if (item := self._value(n)) is ABSENT else item for n in node.values]
        if isinstance(node, ast.IntValueNode | ast.FloatValueNode):
            return number(node.value)
        return None if isinstance(node, ast.NullValueNode) else node.value


def _by_name(nodes: Sequence[Any]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for node in nodes:
        name = node.name.value if node.name else ""
        if named.setdefault(name, node) is not node:
            raise given_twice(name or "the operation")
    return named
