"""Compiles the expressions, templates and rules of one policy file, and notes each mistake."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from typing import Any

from checkvalve.core.values import parse_duration
from checkvalve.masking.scanner import Scanner
from checkvalve.policy.checks import Expectation
from checkvalve.policy.expressions import REQUEST_NAMES, CompileError, Expression, Language
from checkvalve.policy.functions import declared
from checkvalve.policy.origins import asking, sources
from checkvalve.policy.reading.document import Document, Mistake, Path
from checkvalve.policy.reading.shape import suggestion
from checkvalve.policy.requests import ResourceRead
from checkvalve.policy.rules import Rule
from checkvalve.policy.templates import Template

MATCHING = (*REQUEST_NAMES, "call", "run")
DECIDING = (*MATCHING, "state", "vars")
SETTLING = (*DECIDING, "response")
CHECKING = (*SETTLING, "after")
UNDOING = (*CHECKING, "item")
_FIXED_FIELDS: dict[str, Collection[str]] = {
    "call": (
        *("id", "agent", "method", "path", "action", "operation"),
        *("time", "sent_at", "proposal"),
    ),
    "run": ("id", "root", "calls", "writes", "model", "labels", "memory"),
    "response": ("status", "headers", "body", "error"),
}
READ_BACK_FIELDS = {"response": (*_FIXED_FIELDS["response"], "not_before")}
_DEFINING_KEYS = {"path": "match", "after": "state"}

Fields = Mapping[str, Collection[str]]

_language = cache(Language)


class ExpressionCompiler:
    scanner: Scanner  # shared by all files

    def __init__(self, document: Document) -> None:
        self.document = document
        self.data: dict[str, Any] = document.data
        self.name: str = self.data["api"]
        self._constants: dict[str, Any] = self.data.get("constants", {})
        self.mistakes: list[Mistake] = []
        self.reads: dict[str, ResourceRead] = {}
        self.has_all_peers = True  # no other file was left out as unreadable
        self._faulty: set[Path] = set(document.mended)

    def note(self, path: Path, cause: str, hint: str = "") -> None:
        self._faulty.add(path)
        if not self.document.is_mended(path):
            self.mistakes.append(self.document.mistake(path, cause, hint))

    def is_faulty(self, path: Path) -> bool:
        """Whether there is a mistake in or around it, from which others would only follow."""
        return self.document.is_mended(path) or any(p[: len(path)] == path for p in self._faulty)

    def _learn_resources(self, peers: Sequence["ExpressionCompiler"]) -> None:
        self._peers = peers
        self._functions: dict[str, str] = {}
        named = {}
        for peer in peers:
            for resource, read in peer.reads.items():
                names = [f"{peer.name.replace('-', '_')}.{resource}"]
                for name in [*names, resource] if peer is self else names:
                    arity = min(len(read.params), declared.MOST_PARAMS)
                    named[name] = declared.resource_function(name, peer.name, resource, arity)
                    self._functions[name] = f"{name}({', '.join(read.params)})"
        # The three places that can name a resource: `state`, `listed_by.as` and `undo.unchanged`.
        try:
            self._naming = Language((*MATCHING, "state"), named)
            self._listing = Language((*MATCHING, "response", "item"), named)
            self._guarding = Language(CHECKING, named)
            self._naming.compile("true")
        except (RuntimeError, CompileError):
            hint = "Rename it: size, string, int, type, sum and the like are taken."
            self.note(("resources",), "a resource has the name of a CEL function", hint)
            self._naming = self._listing = self._guarding = _language(UNDOING)

    def span(self, path: Path, text: str) -> float:
        if not (seconds := parse_duration(text)):
            self.note(path, f"{path[-1]!r} cannot be zero", "Give a time such as 30s.")
        return seconds

    def expression(
        self,
        path: Path,
        source: Any,
        language: Language | tuple[str, ...],
        fields: Fields | None = None,
        *,
        condition: bool = False,
    ) -> Expression:
        if isinstance(language, tuple):
            language = _language(language)
        try:
            expression = language.knowing(self._constants, self.scanner).compile(
                source, condition=condition
            )
        except CompileError as error:
            self._note_compile_error(path, source, error, language)
            return language.compile("false")
        self._check_fields(path, expression, fields or {})
        self._check_origins(path, expression, language.names)
        return expression

    def expressions(
        self, path: Path, sources: Any, names: tuple[str, ...], fields: Fields | None = None
    ) -> tuple[Expression, ...]:
        return tuple(self.expression(at, text, names, fields) for at, text in each(path, sources))

    def _template(
        self, path: Path, text: str, fields: Fields, names: tuple[str, ...] = DECIDING
    ) -> Template:
        try:
            template = Template.parse(text, _language(names).knowing(self._constants, self.scanner))
        except CompileError as error:
            self._note_compile_error(path, text, error, _language(names))
            return Template(())
        for expression in template.expressions:
            self._check_fields(path, expression, fields)
            self._check_origins(path, expression, names)
        return template

    def _note_compile_error(
        self, path: Path, source: Any, error: CompileError, language: Language
    ) -> None:
        names_resources = language in (self._naming, self._listing, self._guarding)
        hint = "Expressions are CEL: == != && || ! and 'text' in quotes."
        if re.search(r"'\((double, int|int, double)\)'", str(error)):
            hint = "Give both sides one type: write 5000.0, or double(x)."
        if "\xa0" in str(source):
            hint = "It has a no-break space; type a plain one."
        if re.search("[‘’“”]", str(source)):
            hint = "It has curly quotes; type straight ones."
        name = re.search(r"(?:undeclared reference to|overload for) '([\w.]+)'", str(error))
        if name and names_resources and self._follows_from_another(name[1]):
            return
        if name and names_resources and name[1] in self._functions:
            error = CompileError(f"the arguments of {name[1]} do not fit")
            hint = f"It is called as {self._functions[name[1]]}, with text or whole numbers."
        elif name and "undeclared" in name[0]:
            known = [*language.names, *(self._functions if names_resources else ())]
            hint = suggestion(name[1].partition(".")[0], known)
        self.note(path, f"in `{' '.join(str(source).split())}`: {error}", hint)

    def _follows_from_another(self, function: str) -> bool:
        """Only ever true once a mistake has been noted, here or in another file."""
        resource = function.rpartition(".")[2]
        return not self.has_all_peers or any(
            peer.is_faulty(("resources", resource, "read")) for peer in self._peers
        )

    def _check_fields(self, path: Path, expression: Expression, fields: Fields) -> None:
        for root, known in {**_FIXED_FIELDS, **fields}.items():
            defined_at = (*path[:2], _DEFINING_KEYS.get(root, root))
            for name in expression.reads.get(root) or ():
                is_lost = root == "path" and self.is_faulty(defined_at)
                if name not in known and not is_lost and not self.document.is_mended(defined_at):
                    self.note(path, f"{root}.{name} is not defined", suggestion(name, known))
        for name in expression.reads.get("headers") or ():
            if name != name.lower():
                self.note(path, f"headers has no {name!r}", f"Write it as {name.lower()!r}.")

    def _check_origins(self, path: Path, expression: Expression, names: Sequence[str]) -> None:
        if not expression.asks_origins:
            return
        is_deciding = path[0] == "rules" or ("vars" in names and "response" not in names)
        if not is_deciding or "reconcile" in path[2:]:
            self.note(path, asking.ONLY_IN, "Work it out under vars, or in a rule.")
        for written in asking.written_sources(expression.source):
            try:
                sources.check(written)
            except ValueError as error:
                self.note(path, str(error), "An example is ['user', 'get_contacts.email'].")

    def rule(
        self, path: Path, entry: dict[str, Any], fields: Fields, names: tuple[str, ...] = DECIDING
    ) -> Rule:
        kinds: list[Any] = [kind for kind in ("block", "require", "hold") if kind in entry]
        if len(kinds) != 1:
            hint = "Start each rule with '- '."
            self.note(path, "a rule needs exactly one of block, require and hold", hint)
        kind: Any = kinds[0] if kinds else "block"
        source = entry.get(kind, False)
        condition = self.expression((*path, kind), source, names, fields, condition=True)
        wording = "The policy requires `{}`." if kind == "require" else "The rule `{}` applies."
        reason = Template((wording.format(condition.source),))
        if "reason" in entry:
            reason = self._template((*path, "reason"), entry["reason"], fields, names)
        for key in entry.keys() & {"reviewers", "approvals"} if kind != "hold" else ():
            self.note((*path, key), f"only a hold has {key}", "Remove it.")
        reviewers, approvals = tuple(entry.get("reviewers", ())), entry.get("approvals", 1)
        if reviewers and approvals > len({str(name).casefold() for name in reviewers}):
            cause = f"it needs {approvals} approvals, and names fewer reviewers"
            self.note((*path, "approvals"), cause, "Name more reviewers, or lower approvals.")
        return Rule(
            kind,
            condition,
            reason,
            reviewers,
            approvals,
            shadow=entry.get("shadow", False),
            name=self.name + _rule_name(path),
            place=f"{self.document.file}:{self.document.line(path)}",
        )

    def _expectations(
        self, path: Path, entries: Any, fields: Fields, names: tuple[str, ...]
    ) -> tuple[Expectation, ...]:
        found = []
        for at, entry in each(path, entries):
            expect = self.expression(
                (*at, "expect"), entry["expect"], names, fields, condition=True
            )
            reason = Template((f"The policy expects `{expect.source}`.",))
            if "reason" in entry:
                reason = self._template((*at, "reason"), entry["reason"], fields, names)
            found.append(Expectation(expect, reason, entry.get("then", "withhold")))
        return tuple(found)


def _rule_name(path: Path) -> str:
    """After the API's: `.refund#2` for an action's second rule, `.access[3]#1` for one of a third
    transition, and `#1` at the top level.
    """
    if path[0] == "rules":
        return f"#{int(path[1]) + 1}"
    *steps, number = (part + 1 for part in path if isinstance(part, int))
    return f".{path[1]}{steps or ''}#{number}"


def each(path: Path, value: Any) -> list[tuple[Path, Any]]:
    """The items of a key that takes one value or a list."""
    if isinstance(value, list):
        return [((*path, index), item) for index, item in enumerate(value)]
    return [(path, value)]


def optional(convert: Callable[[Any], Any], value: Any) -> Any:
    return None if value is None else convert(value)
