"""learn and shadow."""

import contextlib
import fnmatch
import itertools
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from checkvalve.cli.authoring.policies import checked_name, report_written
from checkvalve.cli.options import duration, json_option, namespace_option, option
from checkvalve.cli.output import print_json, say
from checkvalve.core.errors import CheckvalveError, UsageError
from checkvalve.core.values import shown
from checkvalve.policy.sources import read_sources

if TYPE_CHECKING:
    from checkvalve.core.address import BaseUrl

_run_option = click.option("--run", metavar="RUN", help="Only this run and its children.")
_since_option = click.option(
    "--since", type=duration, metavar="DURATION", help="Only the last so long, such as 24h."
)
_redis_option = option("--redis", metavar="URL", help="Read the log there, with no server.")


@click.command()
@click.argument("files", nargs=-1, type=click.Path())
@_run_option
@_since_option
@click.option("--api", "apis", multiple=True, metavar="NAME", help="Only this API. Repeatable.")
@click.option(
    "--host", "hosts", multiple=True, metavar="HOST", help="Only this host; * is any text."
)
@option(
    "--policies",
    multiple=True,
    type=click.Path(),
    help="Where the base URLs are. Default: the server's, else the folder policies.",
)
@click.option("--name", callback=checked_name, help="The API's name, if there is only one.")
@click.option("--out", default="drafts", metavar="FOLDER", help="Where to write. Default: drafts.")
@_redis_option
@namespace_option
@json_option
def learn(
    files: tuple[str, ...],
    run: str | None,
    since: float | None,
    apis: tuple[str, ...],
    hosts: tuple[str, ...],
    policies: tuple[str, ...],
    name: str | None,
    out: str,
    redis: str | None,
    namespace: str | None,
    as_json: bool,
) -> None:
    """Draft policies from the log, or from HAR or mitmproxy flow FILES. Never overwrites a file."""
    from checkvalve.authoring.draft.files import draft_files, write_new
    from checkvalve.authoring.learn.drafting import learn as draft_from
    from checkvalve.authoring.learn.hosts import Hosts
    from checkvalve.authoring.learn.traffic import from_file, from_log
    from checkvalve.history.source import open_log

    if files and (run or since or apis):
        raise UsageError("--run, --since and --api are for the log; narrow a file with --host")
    unknown = Hosts()
    with contextlib.ExitStack() as stack:
        if files:
            traffic: Any = itertools.chain.from_iterable(map(from_file, files))
        else:
            log = stack.enter_context(open_log(redis, namespace))
            traffic = from_log(unknown.read(log, run, since and time.time() - since))
        wanted = (
            seen
            for seen in traffic
            if (not apis or seen.api in apis)
            and (not hosts or any(_is_host(seen.origin, host) for host in hosts))
        )
        bases = _bases_in(policies) if policies or files else _usual_bases()
        drafts = draft_from(wanted, bases)
    unknown.keep(lambda url: not apis and (not hosts or any(_is_host(url, h) for h in hosts)))
    guarded = [url for urls in bases.values() for url in urls]
    unknown.keep(lambda url: not any(base.covers(url.host, url.port) for base in guarded))
    if not drafts and not unknown.allowed:
        where = ", ".join(files) or "the log"
        hint = "" if files else "; record some with `checkvalve run --shadow`"
        raise CheckvalveError(f"there is no such successful call in {where}{hint}")
    if name and len(drafts) > 1:
        found = ", ".join(draft.upstreams[0] for draft in drafts)
        raise UsageError(f"--name needs one API; choose with --host or --api from {found}")
    if drafts:
        drafts[0].api = name or drafts[0].api
    new = draft_files(drafts) | unknown.allow_list([*bases, *(draft.api for draft in drafts)])
    report_written(write_new(Path(out), new), drafts, out, as_json, unknown.allowed)


def _is_host(origin: "BaseUrl", wanted: str) -> bool:
    names = (origin.host, origin.origin, origin.origin.partition("//")[2])
    return any(fnmatch.fnmatchcase(name, wanted.lower()) for name in names)


def _bases_in(policies: tuple[str, ...]) -> dict[str, list["BaseUrl"]]:
    from checkvalve.authoring.testing.policies import load_offline

    apis = load_offline(read_sources(policies), {}).apis
    return {name: list(api.upstreams) for name, api in apis.items()}


def _usual_bases() -> dict[str, list["BaseUrl"]]:
    """The log has whole URLs, and a policy's paths start below its base URL."""
    from checkvalve.admin_client import AdminClient
    from checkvalve.core import stdio, tools
    from checkvalve.core.address import BaseUrl

    with contextlib.suppress(CheckvalveError):
        apis = AdminClient.find().get("server")["apis"]
        words = {"stdio": stdio.base_of, "model": tools.base_of}
        return {
            name: [words[url](name) if url in words else BaseUrl.parse(url) for url in urls]
            for name, urls in apis.items()
        }
    with contextlib.suppress(CheckvalveError):
        return _bases_in(("policies",))
    return {}


@click.command()
@_run_option
@_since_option
@click.option(
    "--examples", type=click.IntRange(0), default=3, metavar="N", help="For each rule. Default: 3."
)
@_redis_option
@namespace_option
@json_option
def shadow(
    run: str | None,
    since: float | None,
    examples: int,
    redis: str | None,
    namespace: str | None,
    as_json: bool,
) -> None:
    """Report what shadow mode let through that the policy would have stopped."""
    from checkvalve.authoring.learn.shadow import shadow_report
    from checkvalve.history.source import open_log

    with open_log(redis, namespace) as log:
        report = shadow_report(log.calls(run, since and time.time() - since), examples)
    if as_json:
        print_json(report)
        return
    counts = ", ".join(f"{count} {verdict}" for verdict, count in report["verdicts"].items())
    summary = f"{report['stopped']} of {report['calls']} calls would have been stopped"
    say(f"{summary}: {counts}" if counts else f"{summary}, beyond those that were.")
    for rule in report["rules"]:
        name = rule["rule"] if rule["api"] in rule["rule"] else f"{rule['api']}: {rule['rule']}"
        say("")
        say(f"{rule['count']} {rule['verdict']}  {name}  {rule['source']}".rstrip())
        for example in rule["examples"]:
            what = example["operation"] or f"{example['method']} {example['url']}"
            args = shown(example["args"], 80) if example["args"] else ""
            say(f"  {example['call']}  {what}  {args}".rstrip())
            say(f"    {example['reason']}")


COMMANDS = [learn, shadow]
