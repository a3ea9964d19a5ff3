"""Compiles the requests that a policy names: routes, resources and read-backs."""

import re
from typing import Any
from urllib.parse import parse_qsl

from checkvalve.core.values import parse_duration
from checkvalve.policy.compiling.expressions import (
    CHECKING,
    DECIDING,
    MATCHING,
    READ_BACK_FIELDS,
    SETTLING,
    UNDOING,
    ExpressionCompiler,
    Fields,
    each,
    optional,
)
from checkvalve.policy.expressions import Expression
from checkvalve.policy.functions import declared
from checkvalve.policy.model import (
    UNDO_WITHIN,
    Listing,
    Outcome,
    Reconcile,
    Resource,
    Undo,
)
from checkvalve.policy.reading.document import Document, Path
from checkvalve.policy.requests import ComputedRead, Read, ResourceRead
from checkvalve.policy.routes import Pattern, split_request
from checkvalve.policy.templates import map_leaves

_REQUEST_HINT = "Write METHOD /path, such as POST /v1/charges/{id}; mcp TOOL; or graphql FIELD."
_CANNOT_SIGN = "Checkvalve cannot sign a request, and the call's signature covers only itself."
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class RequestCompiler(ExpressionCompiler):
    def __init__(self, document: Document) -> None:
        super().__init__(document)
        for name, entry in self.data.get("resources", {}).items():
            self.reads[name] = self._resource_read(("resources", name), entry)

    def _request(self, path: Path, text: str) -> tuple[str, str]:
        try:
            return split_request(text)
        except ValueError as error:
            self.note(path, f"in {text!r}: {error}", _REQUEST_HINT)
            return "GET", "/"

    def _pattern(self, path: Path, method: str, target: str) -> Pattern:
        try:
            return Pattern.parse(method, target)
        except ValueError as error:
            self.note(path, f"in {target!r}: {error}", _REQUEST_HINT)
            return Pattern(method, ())

    def _own_request(self, path: Path, entry: dict[str, Any]) -> tuple[str, str]:
        at = (*path, "read")
        method, target = self._request(at, entry["read"])
        if method == "aws":
            self.note(at, "a read cannot be an AWS operation", _CANNOT_SIGN)
        elif method == "graphql" and not _selected(entry):
            hint = "List them, dotted: fields: [state, author.login]."
            self.note(at, "a GraphQL read needs the fields to select", hint)
        elif method not in ("mcp", "graphql", "GET", "POST", "QUERY", "PROPFIND", "REPORT"):
            hint = "Checkvalve sends it freely, so it must change nothing: use GET or POST."
            self.note(at, f"a read cannot be {method}", hint)
        self._check_parts(at, entry, method, target)
        return method, target

    def _check_parts(self, at: Path, entry: dict[str, Any], method: str, name: str) -> None:
        path = at[:-1]
        if method in ("mcp", "graphql"):
            for key in entry.keys() & {"json", "form"}:
                self.note((*path, key), f"{method} takes no {key}", "Give its arguments as args.")
            if "?" in name or "*" in name:
                what = "a read" if at[-1] == "read" else "an undo"
                self.note(at, f"{what} has no wildcard", "Name one tool or field.")
        elif "fields" in entry:
            self.note((*path, "fields"), "fields is for a GraphQL request", "Remove it.")
        if "json" in entry and "form" in entry:
            self.note((*path, "form"), "a request has only one body", "Keep json or form.")

    def _resource_read(self, path: Path, entry: dict[str, Any]) -> ResourceRead:
        method, target = self._own_request(path, entry)
        route, _, query = target.partition("?")
        args = dict(parse_qsl(query, keep_blank_values=True)) | entry.get("args", {})
        template = Read(method, route, args, entry.get("json"), entry.get("form"), _selected(entry))
        read = ResourceRead(template, self._pattern((*path, "read"), method, route))
        if not _IDENTIFIER.fullmatch(str(path[-1])):
            self.note(path, f"{path[-1]!r} cannot be called as a function", "Write _ for -.")
        if route.startswith("/") and ("*" in route or "${" in target):
            hint = "Write {name} for each part that varies."
            self.note((*path, "read"), "a resource's read has no * or ${…}", hint)
        if len(read.params) > declared.MOST_PARAMS:
            cause = f"a resource has at most {declared.MOST_PARAMS} parameters"
            self.note((*path, "read"), cause, "Let one {name...} take several segments.")
        return read

    def _resource(self, name: str) -> Resource:
        path: Path = ("resources", name)
        entry = self.data["resources"][name]
        missing = entry.get("missing")
        if isinstance(missing, int | list):
            missing = f"response.status in {missing if isinstance(missing, list) else [missing]}"
        if missing is not None:
            missing = self.expression((*path, "missing"), missing, ("response",), condition=True)
        listings = [
            Listing(
                self._pattern((*at, "read"), *self._request((*at, "read"), listing["read"])),
                self.expression((*at, "items"), listing["items"], (*MATCHING, "response")),
                self.expression((*at, "as"), listing["as"], self._listing),
            )
            for at, listing in each((*path, "listed_by"), entry.get("listed_by", []))
        ]
        return Resource(
            name=name,
            read=self.reads[name],
            watch=tuple(entry.get("watch", ())),
            listed_by=tuple(listings),
            must_read=optional(parse_duration, entry.get("must_read")),
            missing=missing,
            precondition="precondition" in entry,
            is_text=entry.get("text", False),
            invariants=self._expectations(
                (*path, "invariants"), entry.get("invariants", []), {}, ("item",)
            ),
        )

    def _reconcile(self, path: Path, entry: Any, fields: Fields) -> Reconcile | None:
        if entry is None:
            return None
        request = self._own_request(path, entry)
        state: dict[str, Expression] = {}
        known = set(fields["state"])
        wider = {**fields, "state": known}
        for key, source in entry.get("state", {}).items():
            state[key] = self.expression((*path, "state", key), source, self._naming, wider)
            known.add(key)
        ours = None
        if "ours" in entry:
            names = (*DECIDING, "item")
            ours = self.expression((*path, "ours"), entry["ours"], names, wider, condition=True)
        elif state:
            self.note((*path, "state"), "this state is read only for ours", "Add ours.")
        return Reconcile(
            self._computed((*path, "read"), entry, *request, fields, DECIDING),
            self.expression(
                (*path, "found"), entry["found"], SETTLING, {**fields, **READ_BACK_FIELDS}
            ),
            optional(parse_duration, entry.get("settle")),
            entry.get("before", not entry.get("sparing", False)),
            state,
            ours,
            entry.get("pages", Reconcile.pages),
            entry.get("sparing", False),
            entry.get("id", Reconcile.id_field),
        )

    def _undo(self, path: Path, entry: Any, fields: Fields) -> Undo | None:
        if entry is None:
            return None
        at = (*path, "send")
        method, target = self._request(at, entry["send"])
        if method == "aws":
            self.note(at, "an undo cannot be an AWS operation", _CANNOT_SIGN)
        elif method == "tool":
            self.note(at, "an undo cannot be a tool that the agent runs", _REQUEST_HINT)
        elif method == "ANY":
            self.note(at, "an undo needs one method", "Write DELETE, PATCH or the like.")
        self._check_parts(at, entry, method, target)
        items = when = None
        if "each" in entry:
            items = self.expression((*path, "each"), entry["each"], CHECKING, fields)
        if "when" in entry:
            when = self.expression((*path, "when"), entry["when"], CHECKING, fields, condition=True)
        guards = each((*path, "unchanged"), entry.get("unchanged", []))
        return Undo(
            self._computed(at, entry, method, target, fields, UNDOING if items else CHECKING),
            items,
            when,
            self.span((*path, "within"), entry["within"]) if "within" in entry else UNDO_WITHIN,
            tuple(self.expression(at, text, self._guarding, fields) for at, text in guards),
            self._outcome(path, entry.get("outcome", {}), {"state": (), "vars": (), "path": ()}),
        )

    def _outcome(self, owner: Path, entry: dict[str, Any], fields: Fields) -> Outcome:
        conditions = {}
        for at, source in ((), self.data.get("outcome", {})), (owner, entry):
            for name, text in source.items():
                conditions[name] = self.expression(
                    (*at, "outcome", name), text, SETTLING, fields, condition=True
                )
        return Outcome(**conditions)

    def _computed(
        self,
        at: Path,
        entry: dict[str, Any],
        method: str,
        text: str,
        fields: Fields,
        names: tuple[str, ...],
    ) -> ComputedRead:
        def templates(key: str) -> Any:
            def compiled(leaf: Any) -> Any:
                is_text = isinstance(leaf, str)
                return self._template((*at[:-1], key), leaf, fields, names) if is_text else leaf

            return map_leaves(entry.get(key), compiled)

        target = self._template(at, text, fields, names)
        if any(isinstance(part, str) and "{" in part for part in target.parts):
            what = "a read-back" if at[-1] == "read" else "an undo"
            hint = "Write ${path.name} or ${args.name}."
            self.note(at, f"{what} has no {{name}} parameters", hint)
        parts = templates("args") or {}, templates("json"), templates("form")
        return ComputedRead(method, target, *parts, _selected(entry))


def _selected(entry: dict[str, Any]) -> tuple[str, ...]:
    return (*entry.get("fields", ()), *entry.get("watch", ()))
