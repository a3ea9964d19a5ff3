"""Finds and reads `*.test.yaml`. Every mistake in a file is reported before any of it runs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from checkvalve.authoring.testing.policies import check_state, limit_named, load_offline
from checkvalve.authoring.testing.requests import BODIES, Line, build
from checkvalve.authoring.testing.shape import mistakes_in, step_kinds
from checkvalve.authoring.testing.upstream import Replies
from checkvalve.core.call import Caller
from checkvalve.core.errors import CheckvalveError, Unreadable
from checkvalve.core.values import as_text, parse_duration
from checkvalve.policy.model import DAY, Policy
from checkvalve.policy.reading.document import Document, Mistake, PolicyError
from checkvalve.policy.reading.document import Path as KeyPath
from checkvalve.policy.reading.shape import suggestion
from checkvalve.policy.routes import Pattern
from checkvalve.policy.sources import SUFFIXES, Source, is_test_file, read_sources

START = 1_800_000_000
LAST = "last"
RUN = "test"
SPEAKERS = ("user", "system")

_LONGEST_WAIT = 36525 * DAY
_OWN_HINTS = {  # in place of those for a policy
    "the file is empty": "Put each test's name under `tests`, and its steps below that.",
    "the file has a second document": "Put all tests under one `tests`.",
}
_OF_THE_REQUEST = ("call", "args", "tool", "agent", "run", "headers", *BODIES)


@dataclass(frozen=True)
class Step:
    kind: str
    data: dict[str, Any]  # with the file's defaults filled in, and requests as Lines
    path: KeyPath


@dataclass
class Script:
    document: Document
    policy: Policy
    start: int
    api: str
    upstream: Replies = field(default_factory=dict)
    tests: dict[str, list[Step]] = field(default_factory=dict)


def find_scripts(paths: Iterable[str]) -> list[Path]:
    """Each path is a test file, a folder, or a policy that has its tests beside it."""
    files: list[Path] = []
    for path in map(Path, paths):
        if path.is_dir():
            visible = (f for f in path.rglob("*") if "/." not in f"/{f.relative_to(path)}")
            found = sorted(filter(is_test_file, visible))
        elif not path.exists():
            raise CheckvalveError(f"cannot read {path}: there is no such file or folder")
        else:
            beside = (path.with_name(f"{path.stem}.test{suffix}") for suffix in SUFFIXES)
            found = [path] if is_test_file(path) else [file for file in beside if file.exists()]
        if not found:
            raise CheckvalveError(
                f"{path} has no tests; they go in NAME.test.yaml, beside NAME.yaml"
            )
        files += found
    return list({file.resolve(): file for file in files}.values())


def read_script(source: Source, sources: Sequence[Source] = ()) -> Script:
    """`sources` replace the policies that the file names. Raises PolicyError."""
    document = _document(source)
    if mistakes := list(mistakes_in(document)):
        raise PolicyError(mistakes)
    data = document.data
    try:
        sources = sources or read_sources(
            map(str, _policy_paths(Path(source.file), data.get("policies")))
        )
    except CheckvalveError as error:
        hint = "Put the policy beside this file, or name it under `policies`."
        raise PolicyError([document.mistake(("policies",), str(error), hint)]) from None
    policy = load_offline(sources, {n: as_text(v) for n, v in data.get("env", {}).items()})
    script = Script(document, policy, data.get("now", START), data.get("api", ""))
    if script.api and script.api not in policy.apis:
        hint = suggestion(script.api, policy.apis)
        raise PolicyError([document.mistake(("api",), f"there is no API {script.api!r}", hint)])
    reader = Reader(document, policy, script.api)
    script.upstream = reader.by_request(("upstream",), data.get("upstream", {}))
    script.tests = {name: list(reader.steps(name)) for name in data["tests"]}
    if reader.mistakes:
        raise PolicyError(reader.mistakes)
    return script


def _document(source: Source) -> Document:
    try:
        return Document(source.file, source.content)
    except PolicyError as error:
        mended = [replace(m, hint=_OWN_HINTS.get(m.cause, m.hint)) for m in error.mistakes]
        raise PolicyError(mended) from None


def _policy_paths(file: Path, named: str | list[str] | None) -> list[Path]:
    if named:
        return [file.parent / name for name in ([named] if isinstance(named, str) else named)]
    beside = (file.with_name(file.stem[: -len(".test")] + suffix) for suffix in SUFFIXES)
    return [path for path in beside if path.exists()] or [file.parent]


class Reader:
    def __init__(self, document: Document, policy: Policy, api: str = "") -> None:
        self._document = document
        self._policy = policy
        self._api = api
        self.mistakes: list[Mistake] = []

    def _note(self, path: KeyPath, cause: str, hint: str = "") -> None:
        self.mistakes.append(self._document.mistake(path, cause, hint))

    def by_request(self, path: KeyPath, values: dict[str, Any]) -> dict[Line, Any]:
        found = {}
        for text, value in values.items():
            try:
                line = Line.parse(text, self._policy)
                Pattern.parse(line.method, line.name)  # raises if it can match no request
                found[line] = value
            except ValueError as error:
                self._note((*path, text), str(error))
        return found

    def steps(self, test: str) -> Iterator[Step]:
        file = self._document.data
        names: set[str] = set()
        latest: dict[str, Any] = {}
        is_talking = False
        for number, written in enumerate(file["tests"][test]):
            kind = next(key for key in written if key in step_kinds())
            path, data = ("tests", test, number), {"run": file.get("run", RUN), **written}
            for key in ("upstream", "edit", "changes", "sent"):
                if key in data:
                    data[key] = self.by_request((*path, key), data[key])
            is_talking |= kind in SPEAKERS
            if kind in ("call", *SPEAKERS):
                data.setdefault("agent", file.get("agent", Caller().agent))
            if "tool" in data and not is_talking:
                hint = "Start one with a `user` step."
                self._note((*path, "tool"), "tool is for a call in a conversation", hint)
            if kind == "call":
                data["headers"] = file.get("headers", {}) | data.get("headers", {})
                latest = {key: data[key] for key in _OF_THE_REQUEST if key in data}
                self._check_call(path, data)
            elif kind == "again" and latest:
                headers = latest["headers"] | written.get("headers", {})
                data |= latest | {key: written[key] for key in ("agent", "run") if key in written}
                data |= {"headers": headers, "expect": written["again"]}
                self._check_call(path, data)
            elif kind == "again":
                self._note(path, "no call comes before this again", "Start with a `call` step.")
            elif kind == "used":
                data[kind] = {self._limit((*path, kind, n), n): v for n, v in data[kind].items()}
            else:
                self._check_other(path, kind, data)
            for key in data.keys() & {"approve", "deny", "resolve", "to"}:
                if not latest:
                    self._note(
                        path, f"no call comes before this {kind}", "Start with a `call` step."
                    )
                elif data[key] not in (LAST, *names):
                    hint = suggestion(data[key], [LAST, *sorted(names)])
                    self._note((*path, key), f"no call before this is named {data[key]!r}", hint)
            if "name" in data:
                names.add(data["name"])
            yield Step(kind, data, path)

    def _limit(self, path: KeyPath, name: str) -> str:
        try:
            return limit_named(self._policy, name)
        except ValueError as error:
            self._note(path, *error.args)
            return name

    def _check_other(self, path: KeyPath, kind: str, data: dict[str, Any]) -> None:
        try:
            if kind in ("workflow", "place"):
                check_state(self._policy, data[kind], data["state"])
            elif kind == "wait" and parse_duration(data[kind]) > _LONGEST_WAIT:
                raise ValueError("a wait can be at most 100 years")
            elif kind == "remember":
                for name in sorted(data[kind].keys() - set(self._policy.remembered)):
                    hint = suggestion(name, self._policy.remembered)
                    self._note((*path, kind, name), f"no action remembers {name!r}", hint)
        except ValueError as error:
            self._note(path, *error.args)

    def _check_call(self, path: KeyPath, call: dict[str, Any]) -> None:
        try:
            call = numbered(call, 1)
            Caller(call["agent"], call["run"]).check()
            build(call, self._policy, self._api)
        except (ValueError, Unreadable) as error:
            self._note(path, str(error))


def numbered(call: dict[str, Any], number: int) -> dict[str, Any]:
    """One round of a call that has `times`."""

    def filled(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: filled(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(filled, value))
        if not isinstance(value, str) or value == "$now":
            return value
        return number if value == "$n" else value.replace("$n", str(number))

    if "times" not in call:
        return call
    texts = call.keys() & {"agent", "run", "reason", "text"}
    return {**filled(call), **{key: str(filled(call[key])) for key in texts}}
