"""test: plays `*.test.yaml` through the engine."""

import sys
from pathlib import Path

import click

from checkvalve.cli.options import json_option, namespace_option, option
from checkvalve.cli.output import print_json, say
from checkvalve.core.errors import CheckvalveError, UsageError
from checkvalve.policy.sources import Source, pack_file, read_sources


@click.command()
@click.argument("paths", nargs=-1, type=click.Path())
@click.option("--pack", "packs", multiple=True, metavar="NAME", help="Run a pack's own tests.")
@click.option(
    "--policies", multiple=True, type=click.Path(), help="Test these in place of each file's own."
)
@click.option(
    "-k", "--only", default="", metavar="TEXT", help="Only tests with this in their name."
)
@click.option("--all-rules", is_flag=True, help="Fail if there is a rule that no test fired.")
@click.option("--junit", type=click.Path(), metavar="FILE", help="Also write JUnit XML.")
@click.option("-v", "--verbose", is_flag=True, help="Also name the tests that pass.")
@click.option(
    "--from-call", metavar="ID", help="Print a recorded call as a test of the policies in PATHS."
)
@option("--redis", metavar="URL", help="Where its log is, if no server is up.")
@namespace_option
@click.option("--schema", is_flag=True, help="Print the JSON Schema of test files.")
@json_option
def test(
    *,
    paths: tuple[str, ...],
    packs: tuple[str, ...],
    policies: tuple[str, ...],
    only: str,
    all_rules: bool,
    junit: str | None,
    verbose: bool,
    from_call: str | None,
    redis: str | None,
    namespace: str | None,
    schema: bool,
    as_json: bool,
) -> None:
    """Run the policy tests (*.test.yaml) in PATHS, with no network."""
    from checkvalve.authoring.testing.report import run_scripts
    from checkvalve.authoring.testing.script import find_scripts
    from checkvalve.authoring.testing.shape import schema_text

    if schema:
        click.echo(schema_text(), nl=False)
        return
    if from_call is not None:
        _export(from_call, read_sources([*paths, *policies], packs), redis, namespace, as_json)
        return
    if not paths and not packs:
        raise UsageError("give a folder or a test file, such as: checkvalve test policies")
    if only and all_rules:
        raise UsageError("--all-rules needs all tests, so leave out --only")
    files = find_scripts([*paths, *(str(pack_file(name)) for name in packs)])
    report = run_scripts(read_sources(map(str, files)), read_sources(policies), only)
    if not report.results and not report.broken:
        raise CheckvalveError(f"no test has {only!r} in its name")
    ok = report.ok and not (all_rules and report.coverage.unfired)
    if as_json:
        print_json({**report.data(), "ok": ok})
    else:
        for line in report.lines(verbose=verbose, coverage=not only):
            say(line)
    if junit:
        _write(Path(junit), report.junit())
    sys.exit(0 if ok else 1)


def _export(
    call_id: str, sources: list[Source], redis: str | None, namespace: str | None, as_json: bool
) -> None:
    from checkvalve.authoring.testing.export import as_test
    from checkvalve.authoring.testing.policies import load_offline
    from checkvalve.authoring.testing.recorded import find_call
    from checkvalve.authoring.testing.report import run_scripts
    from checkvalve.history.source import open_log

    if not sources:
        raise UsageError("also name the policies, such as: checkvalve test policies --from-call ID")
    policy = load_offline(sources, {})
    with open_log(redis, namespace) as log:
        call = find_call(call_id, log.calls)
    text = as_test(policy, call)
    report = run_scripts([Source("the test", text.encode())], sources)
    if as_json:
        print_json({"call": call.decision.call, "test": text, "passes": report.ok})
    else:
        click.echo(text, nl=False)
    if not report.ok:
        cause = "the policy has changed, or the verdict rests on what the log masks or leaves out"
        for line in [
            f"checkvalve: this test does not pass yet; {cause}",
            *report.lines(coverage=False),
        ]:
            say(line, err=True)
        sys.exit(1)


def _write(file: Path, content: bytes) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    except OSError as error:
        raise CheckvalveError(f"cannot write {file}: {error.strerror}") from None


COMMANDS = [test]
