"""CEL expressions: compiled once, given only the values they name, and never silently wrong."""

import copy
import json
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any

from cel_expr_python import cel
from cel_expr_python.ext import ext_lists, ext_math, ext_optional, ext_strings

from checkvalve.core.call import Scope
from checkvalve.core.errors import Unreadable
from checkvalve.core.values import Repeated, as_text, canonical
from checkvalve.masking.scanner import Scanner
from checkvalve.policy import cel_text
from checkvalve.policy.cel_text import Reads
from checkvalve.policy.functions import declared, mixed_types, secrets
from checkvalve.policy.origins import asking

REQUEST_NAMES = ("args", "path", "query", "body", "headers")

# The runtime keeps a copy of the result so far for each item, so 10,000 would take gigabytes.
_BUILDS_LISTS = re.compile(r"\.\s*(map|filter)\s*\(")
_LONGEST_MAPPED = 1500
# It has no flag, so that `test` and `replay` agree with a server.
_MAPPED_VARIABLE = "CHECKVALVE_MAX_MAPPED"
NEEDS_RESOURCE = "and the policy needs it for this call."
_MISMATCH = "No matching overloads found"
_SURROGATE = re.compile("[\ud800-\udfff]")


class CompileError(Exception):
    pass


class EvaluationError(Exception):
    """An expression failed. The message names it; `detail` is the part that may quote the call."""

    def __init__(self, message: str, detail: str = "") -> None:
        super().__init__(message)
        self.detail = detail


FAILURES = (EvaluationError, Unreadable)  # all that evaluating an expression raises


class Failed:
    """Stands for a `vars` entry whose expression failed; reading it fails in the same way."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Language:
    """CEL with a given set of names in sight."""

    def __init__(
        self, names: Sequence[str], resources: Mapping[str, cel.FunctionDecl] | None = None
    ) -> None:
        self.names = tuple(names)
        self._resources = resources or {}
        has_kinds = "call" in names and not self.is_resource(secrets.KINDS)
        self.variables = (*names, secrets.KINDS) if has_kinds else self.names
        self.scanner: Scanner | None = None
        self._environment = self._new_environment()
        self._constants: Mapping[str, Any] = {}

    def is_resource(self, name: str) -> bool:
        return name in self._resources

    def knowing(self, constants: Mapping[str, Any], scanner: Scanner | None = None) -> "Language":
        """The same, with one file's `constants` in sight, and its policy's secrets."""
        other = copy.copy(self)
        other._constants, other.scanner = constants, scanner
        return other

    def _new_environment(self, config: Any = None, *more: cel.FunctionDecl) -> cel.Env:
        return cel.NewEnv(
            config=config,
            variables=dict.fromkeys(self.variables, cel.Type.DYN),
            extensions=[
                ext_optional.ExtOptional(),
                ext_strings.ExtStrings(),
                ext_lists.ExtLists(),
                ext_math.ExtMath(),
            ],
            functions=[
                *declared.helpers(),
                *declared.newer_helpers(self._resources),
                *self._resources.values(),
                *more,
            ],
        )

    @cached_property
    def for_mixed_types(self) -> cel.Env:
        return self._new_environment(mixed_types.config(), *mixed_types.operators())

    def compile(self, source: str | float, *, condition: bool = False) -> "Expression":
        text = source.strip() if isinstance(source, str) else json.dumps(source)
        try:
            text = cel_text.with_constants(text, self._constants)
        except KeyError as error:
            known = ", ".join(self._constants)
            raise CompileError(f"there is no constant {error}; there are: {known}") from None
        code, scanner = text, None
        if not self.is_resource("secrets") and secrets.is_called(text):
            if not (scanner := self.scanner) or secrets.KINDS not in self.variables:
                raise CompileError(secrets.NOT_HERE)
            code, scanner.is_asked = secrets.with_fact(text), True
        try:
            program = self._environment.compile(code)
        except (RuntimeError, TypeError) as error:
            first_line = str(error).partition("\n")[0]
            problem = re.sub(r"^.*?<input>:\S+ | \(in container.*", "", first_line)
            raise CompileError(problem) from None
        if condition and program.return_type() not in (cel.Type.BOOL, cel.Type.DYN):
            raise CompileError("a condition must be true or false")
        return Expression(text, code, program, self, scanner)


class Expression:
    def __init__(
        self,
        source: str,
        code: str,
        program: cel.Expression,
        language: Language,
        scanner: Scanner | None,
    ) -> None:
        """`code` is the source as it was compiled. There is a `scanner` if it calls `secrets`."""
        self.source, self._code, self._language, self._scanner = source, code, language, scanner
        self.reads = cel_text.reads(code, language.variables)
        # Also what only seems to be named, inside a string: a field left out would read as absent.
        self._given = cel_text.reads(code, self.reads, also_in_strings=True)
        self.asks_origins = not language.is_resource("came_from") and asking.is_asked_in(source)
        self._program = program
        self._longest = _longest_mapped() if _BUILDS_LISTS.search(source) else 0

    def __str__(self) -> str:
        return " ".join(self.source.split())

    def with_vars(self, defined: Mapping[str, "Expression"]) -> list["Expression"]:
        """This expression, and each `vars` entry that it depends on."""
        found = [self]
        for reader in found:
            wanted = reader.reads.get("vars", {})
            used = (value for name, value in defined.items() if wanted is None or name in wanted)
            found += [value for value in used if value not in found]
        return found

    def spare_null_checks(self) -> None:
        """For a replay: `x != null` can then be decided although a field of x was not recorded."""
        narrower = cel_text.sparing_null_checks(self._code)
        self._given = cel_text.reads(narrower, self.reads, also_in_strings=True)

    def value(self, scope: Scope) -> Any:
        """The result as JSON data. Raises Unreadable where the agent's input is at fault."""
        if not self.asks_origins:
            return self._value(scope)
        if asking.IN_SCOPE not in scope:
            raise self.failure(asking.ONLY_IN)
        with asking.answered_by(scope[asking.IN_SCOPE]):
            return self._value(scope)

    def _value(self, scope: Scope) -> Any:
        if self._scanner:
            if secrets.KINDS in self._given and secrets.KINDS not in scope:
                raise self.failure(secrets.NOT_HERE)
            secrets.scanner_in_use.set(self._scanner)
        data = {}
        for name, wanted in self._given.items():
            try:
                data[name] = _select(scope[name], wanted, name)
            except Unreadable as problem:
                if name in REQUEST_NAMES:
                    raise
                raise self.failure(str(problem)) from None
            if (
                self._longest
                and name in (*REQUEST_NAMES, "vars")
                and _has_long_list(data[name], self._longest)
            ):
                raise self.failure(
                    f"`map` and `filter` have a limit of {self._longest:,} items of a request; "
                    f"{_MAPPED_VARIABLE} raises that"
                )
        try:
            result = self._program.eval(data=data)
            value = result.plain_value()
            if type(value) is str and result.type() == cel.Type.ERROR and _MISMATCH in value:
                result = self._for_mixed_types.eval(data=data)
                value = result.plain_value()
            if type(value) is str and result.type() == cel.Type.ERROR:
                raise ValueError(value)
            return _as_json(value)
        except (RuntimeError, ValueError, TypeError) as error:
            cause = _readable(str(error))
            if "null" in cause and (missing := self._missing_resource(data)):
                raise EvaluationError(f"There is no such {missing}, {NEEDS_RESOURCE}") from None
            raise self.failure(cause) from None

    def _missing_resource(self, data: Scope) -> str | None:
        """The first `state` entry that is null, or holds a null, and whose fields are wanted."""
        for root in ("state", "after"):
            for name, fields in (self.reads.get(root) or {}).items():
                value = data[root].get(name, "")
                if (value is None and fields) or (isinstance(value, list) and None in value):
                    return name.replace("_", " ") if value is None else f"item of {name}"
        return None

    @cached_property
    def _for_mixed_types(self) -> cel.Expression:
        return self._language.for_mixed_types.deserialize(self._program.serialize())

    def holds(self, scope: Scope) -> bool:
        value = self.value(scope)
        if not isinstance(value, bool):
            raise self.failure("it is neither true nor false")
        return value

    def failure(self, problem: str) -> EvaluationError:
        detail = problem.rstrip(".")
        return EvaluationError(f"The policy's expression `{self}` failed: {detail}.", detail)


def key_text(expression: Expression, scope: Scope) -> str:
    """Keys compare as text, so that 7 and "7" are one."""
    if (value := expression.value(scope)) is None:
        raise expression.failure("a key cannot be null")
    return canonical(value) if isinstance(value, dict | list) else as_text(value)


def names_read(expressions: Iterable[Expression]) -> frozenset[str]:
    return frozenset(name for expression in expressions for name in expression.reads)


def _select(value: Any, wanted: Reads | None, name: str) -> Any:
    """The part of a value that is read, after checking that CEL will see it as it is."""
    if wanted is not None and type(value) is dict:
        return {key: _select(value[key], wanted[key], key) for key in wanted if key in value}
    return _for_cel(value, name)


def _for_cel(value: Any, name: str) -> Any:
    """The runtime takes no subclass, not even of `str`."""
    if isinstance(value, str):
        # The runtime cuts text at NUL, which would change what `endsWith` and the like say.
        if "\0" in value or (not value.isascii() and _SURROGATE.search(value)):
            raise Unreadable(f"`{name}` holds a NUL character or text that is not Unicode.")
        return str(value)
    if isinstance(value, int):
        if not -(2**63) <= value < 2**63:
            raise Unreadable(f"`{name}` holds a number that does not fit in 64 bits.")
    elif isinstance(value, float):
        return float(value)
    elif isinstance(value, dict):
        return {_for_cel(key, name): _for_cel(item, key) for key, item in value.items()}
    elif isinstance(value, Repeated):
        raise Unreadable(f"`{name}` is given more than once, with different values.")
    elif isinstance(value, list):
        return [_for_cel(item, name) for item in value]
    elif isinstance(value, Failed):
        raise value.error
    return value


def _longest_mapped() -> int:
    given = os.environ.get(_MAPPED_VARIABLE, "").strip() or str(_LONGEST_MAPPED)
    if not given.isdecimal() or not int(given):
        raise CompileError(f"{_MAPPED_VARIABLE} must be a whole number above 0")
    return int(given)


def _has_long_list(value: Any, longest: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return len(value) > longest or any(_has_long_list(item, longest) for item in items)


def _as_json(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, datetime):
        return int(value.timestamp())
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, float) and math.isfinite(value):
        return int(value) if value.is_integer() and abs(value) < 2**53 else value
    raise ValueError("its result is not text, a finite number, a boolean, a list, a map or null")


def _readable(message: str) -> str:
    message = re.sub(r"^[A-Z_]+: | \[[A-Z_]+\]$", "", message)
    if missing := re.match(r'Key not found in map : "?(.*?)"?$', message):
        return f"there is no field `{missing[1]}`"
    if mismatch := re.match(r"No matching overloads found : (.*)", message):
        return f"these types do not fit: {mismatch[1].replace('null_type', 'null')}"
    if "Iteration budget exceeded" in message:
        return (
            "it passes CEL's limit of 10,000 steps through lists, which cannot be raised; send "
            "fewer items at a time, or check them with `schema`"
        )
    if "SELECT to non-message" in message:
        return "it takes a field of something that is null or no map"
    if "Unimplemented type" in message:
        return "its result is an optional; end it with .orValue(...)"
    return message
