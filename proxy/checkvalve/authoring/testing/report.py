"""Runs test files, and reports on them as text, JSON or JUnit XML."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import groupby
from typing import Any
from xml.etree import ElementTree

from checkvalve.authoring.testing.coverage import Coverage
from checkvalve.authoring.testing.playing import Result, play
from checkvalve.authoring.testing.script import read_script
from checkvalve.core.values import printable
from checkvalve.policy.reading.document import PolicyError
from checkvalve.policy.sources import Source


@dataclass
class Report:
    results: list[Result] = field(default_factory=list)
    broken: dict[str, PolicyError] = field(default_factory=dict)  # by test file
    coverage: Coverage = field(default_factory=Coverage)

    @property
    def failed(self) -> list[Result]:
        return [result for result in self.results if result.failures]

    @property
    def ok(self) -> bool:
        return bool(self.results) and not self.failed and not self.broken

    def _by_file(self) -> Iterator[tuple[str, list[Result]]]:
        return ((file, list(own)) for file, own in groupby(self.results, lambda r: r.file))

    def lines(self, *, verbose: bool = False, coverage: bool = True) -> Iterator[str]:
        for file, error in self.broken.items():
            yield f"{file}: not run"
            yield from [*str(error).split("\n"), ""]
        for file, results in self._by_file():
            yield f"{file}: {_tally(results)}"
            for result in results:
                if result.failures:
                    yield from [f"  FAILED {result.name}", *(f"  {d}" for d in _details(result))]
                elif verbose:
                    yield f"  ok {result.name}"
        unfired, total = self.coverage.unfired, len(self.coverage.guards)
        if coverage and unfired:
            yield from ["", "No test fired:"]
            yield from (f"  {guard.place}: {guard.name} ({guard.source})" for guard in unfired)
            yield ""
        not_run = f", {len(self.broken)} file(s) not run" if self.broken else ""
        fired = f"; {total - len(unfired)} of {total} rules fired" if coverage and total else ""
        yield _tally(self.results) + not_run + fired

    def data(self) -> dict[str, Any]:
        mistakes = [mistake for error in self.broken.values() for mistake in error.mistakes]
        return {
            "ok": self.ok,
            "passed": len(self.results) - len(self.failed),
            "failed": len(self.failed),
            "tests": [
                {"file": r.file, "line": r.line, "name": r.name, "ok": not r.failures}
                | {"failures": list(map(asdict, r.failures))}
                for r in self.results
            ],
            "mistakes": list(map(asdict, mistakes)),
            "rules": len(self.coverage.guards),
            "unfired": list(map(asdict, self.coverage.unfired)),
        }

    def junit(self) -> bytes:
        root = ElementTree.Element("testsuites", name="checkvalve")
        _count(root, len(self.results), len(self.failed), len(self.broken))
        for file, error in self.broken.items():
            suite = _add(root, "testsuite", name=file)
            _count(suite, 0, 0, 1)
            case = _add(suite, "testcase", classname=file, name="read the file", file=file)
            _add(case, "error", str(error).split("\n"), message=error.mistakes[0].cause)
        for file, results in self._by_file():
            suite = _add(
                root, "testsuite", name=file, time=f"{sum(r.seconds for r in results):.3f}"
            )
            _count(suite, len(results), sum(bool(result.failures) for result in results), 0)
            for result in results:
                where = {"file": file, "line": str(result.line), "time": f"{result.seconds:.3f}"}
                case = _add(suite, "testcase", (), classname=file, name=result.name, **where)
                for first in result.failures[:1]:
                    message = f"wanted {first.wanted}, got {first.got}"
                    _add(case, "failure", _details(result), message=message)
        ElementTree.indent(root)
        return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True)) + b"\n"


def run_scripts(files: Iterable[Source], sources: Sequence[Source] = (), only: str = "") -> Report:
    report = Report()
    for file in files:
        try:
            script = read_script(file, sources)
        except PolicyError as error:
            report.broken[file.file] = error
            continue
        results = [play(script, name) for name in script.tests if only.lower() in name.lower()]
        report.results += results
        report.coverage.add(script.policy, [event for r in results for event in r.events])
    return report


def _tally(results: list[Result]) -> str:
    failed = sum(bool(result.failures) for result in results)
    return f"{len(results) - failed} passed" + (f", {failed} failed" if failed else "")


def _details(result: Result) -> Iterator[str]:
    for failure in result.failures:
        yield f"  {result.file}:{failure.line}: {failure.step}"
        yield f"    wanted: {failure.wanted}"
        yield f"    got:    {failure.got}"
        if failure.hint:
            yield f"    hint:   {failure.hint}"


def _add(
    parent: ElementTree.Element, tag: str, lines: Iterable[str] = (), **attributes: str
) -> ElementTree.Element:
    """XML has no way to write most control characters."""
    element = ElementTree.SubElement(parent, tag, {k: printable(v) for k, v in attributes.items()})
    element.text = "\n".join(map(printable, lines)) or None
    return element


def _count(element: ElementTree.Element, played: int, failures: int, errors: int) -> None:
    element.attrib |= {
        "tests": str(played + errors),
        "failures": str(failures),
        "errors": str(errors),
    }
