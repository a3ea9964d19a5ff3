"""explain: shows each step of one call's decision."""

import dataclasses
import itertools
import os
import re
import shlex
import sys
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import click

from checkvalve.cli.options import json_option, option, policy_options, together
from checkvalve.cli.output import print_json, show, text, unbroken
from checkvalve.core.errors import Unreadable, UsageError
from checkvalve.core.values import shown
from checkvalve.policy.sources import read_sources

if TYPE_CHECKING:
    from checkvalve.authoring.explain.given import Given
    from checkvalve.authoring.explain.steps import Explanation
    from checkvalve.policy.model import Policy
    from checkvalve.policy.origins.tracing import Piece

_DEEPEST = 100
# These change nothing in the request that a policy sees.
_IDLE_FLAGS = "-s --silent -S --show-error -i --include -v --verbose -L --location -k --insecure"
_IDLE_FLAGS += (
    " -f --fail --fail-with-body --compressed -g --globoff -N --no-buffer --http1.1 --http2"
)
_IDLE_OPTIONS = "-o --output -m --max-time --connect-timeout --retry -w --write-out --cacert"
_COMMAND = re.compile(r"\s*(\$ )?curl(\.exe)?(\s|$)")
_FOR_CMD = (
    "this command was copied for cmd on Windows, whose ^ this shell does not read; "
    "put all of it in single quotes, or copy it as cURL (bash)"
)


class _CurlCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Unpacks a pasted curl command, and tells curl's `--json BODY` from our `--json`."""
        words: list[str] = []
        for word in args:
            is_value = bool(words) and self._takes_value(words[-1])
            if _COMMAND.match(word) and not is_value:
                words += _pasted(word)
            elif not is_value and re.match(r"\^\"?https?:|\^$", word):
                raise UsageError(_FOR_CMD)
            elif not is_value and re.match(r"\s*(\$session\b|Invoke-(Web|Rest))", word):
                raise UsageError("this is a PowerShell command; copy the request as cURL")
            else:
                words.append(word)
        for at, (word, following) in enumerate(itertools.pairwise(words)):
            if word == "--json" and re.match(r'\s*[{\["@]', following):
                words[at] = "--json-body"
        return super().parse_args(ctx, words)

    def _takes_value(self, word: str) -> bool:
        options = (param for param in self.params if isinstance(param, click.Option))
        return any(word in param.opts and not param.is_flag for param in options)


def _pasted(command: str) -> list[str]:
    command = _COMMAND.sub(" ", command, count=1)
    if re.search(r'\s\^("|\r?\n)', command.partition(" '")[0]):  # only bash has single quotes
        # For cmd, ^ escapes the next character. At a line's end it also takes the line break.
        command = re.sub(r"\^(?:\r?\n)?(\r\n|.)", _after_caret, command, flags=re.DOTALL)
    elif re.search(r"\s\$'", command):
        raise UsageError("only a shell reads $'…', so paste the command with no quotes around it")
    try:
        return shlex.split(re.sub(r"\\\r?\n", " ", command))
    except ValueError as error:
        raise UsageError(f"cannot read the curl command: {str(error).lower()}") from None


def _after_caret(found: re.Match[str]) -> str:
    return found[1].replace("\r\n", "\n")


def _curl_options(command: Callable[..., None]) -> Callable[..., None]:
    many: dict[str, Any] = {"multiple": True, "hidden": True}
    return together(
        click.option("-X", "--request", "method", metavar="METHOD", help="As in curl."),
        click.option("-H", "--header", "headers", multiple=True, help="As in curl."),
        click.option(
            "-d", "--data", multiple=True, help="As in curl; so are -F, -G, -u, --data-*."
        ),
        click.option(
            "--json-body",
            multiple=True,
            metavar="JSON",
            help="A JSON body. So is curl's --json '{…}'.",
        ),
        *(click.option(f"--data-{kind}", **many) for kind in ("binary", "raw", "urlencode")),
        click.option("-F", "--form", **many),
        click.option("--url", **many),
        *(
            click.option(*names, is_flag=True, hidden=True)
            for names in [("-G", "--get"), ("-I", "--head")]
        ),
        *(
            click.option(*names.split(), hidden=True)
            for names in (
                "-u --user",
                "-A --user-agent",
                "-b --cookie",
                "-x --proxy",
                "-U --proxy-user",
            )
        ),
        click.option(*_IDLE_FLAGS.split(), "idle", is_flag=True, expose_value=False, **many),
        click.option(*_IDLE_OPTIONS.split(), "unused", expose_value=False, **many),
    )(command)


@click.command(cls=_CurlCommand)
@click.argument("words", nargs=-1, metavar="CALL")
@policy_options
@_curl_options
@click.option("--agent", metavar="NAME", help="The agent that calls.")
@click.option("--run", metavar="ID", help="Its run.")
@click.option("--state", multiple=True, metavar="NAME=JSON", help="A state entry; or NAME=@FILE.")
@click.option("--fetch", is_flag=True, help="Read the other state entries from the upstream.")
@option("--upstream", "upstreams", multiple=True, metavar="API=URL", help="Another place for it.")
@option("--upstream-ca", metavar="FILE", help="Also trust this CA for it.")
@click.option("--used", multiple=True, metavar="LIMIT=N", help="How much of a limit is used.")
@click.option("--workflow", multiple=True, metavar="NAME=STATE", help="Where its machine stands.")
@click.option("--remember", multiple=True, metavar="NAME=VALUE", help="For flow and run.memory.")
@click.option("--label", multiple=True, metavar="NAME=VALUE", help="A label of the run.")
@click.option("--user-says", multiple=True, metavar="TEXT", help="For came_from; or @FILE.")
@click.option("--system-says", multiple=True, metavar="TEXT", help="Likewise, the system prompt.")
@click.option("--result", multiple=True, metavar="TOOL=TEXT", help="Likewise, what a tool gave.")
@json_option
def explain(*, as_json: bool, **options: Any) -> None:
    """Show each step of the decision on one call, without sending it.

    CALL is a URL, a path, `tool NAME`, `mcp TOOL`, `graphql FIELD`, `aws SERVICE:Operation`, or a
    pasted curl command.
    """
    import asyncio

    from checkvalve.authoring.explain.curl import Curl
    from checkvalve.authoring.explain.given import judge
    from checkvalve.authoring.explain.steps import explain as explained

    options["words"] += options.pop("url")
    if not options["words"]:
        raise UsageError(
            "give a call, such as: -X POST https://api.example.com/refunds -d amount=5"
        )
    policy = _policy(options)
    curl = Curl(**{field.name: options[field.name] for field in dataclasses.fields(Curl)})
    caller = curl.caller(options["agent"], options["run"])
    request = curl.request(policy)
    asked = (policy, request, caller, _given(options, policy), time.time())

    async def fetching() -> Any:
        from checkvalve.core.proxies import Proxies
        from checkvalve.server.gateway.upstream import HttpUpstream, tls_context

        ca, proxy = options["upstream_ca"], os.environ.get("CHECKVALVE_UPSTREAM_PROXY")
        upstream = HttpUpstream(tls_context(ca), Proxies(proxy), ca)
        try:
            return await judge(*asked, upstream)
        finally:
            await upstream.close()

    judged = asyncio.run(fetching() if options["fetch"] else judge(*asked))
    explanation = explained(policy, request, *judged)
    if as_json:
        print_json(dataclasses.asdict(explanation))
    else:
        _print(explanation)
    sys.exit(0 if explanation.verdict == "allowed" else 1)


def _policy(options: dict[str, Any]) -> "Policy":
    from checkvalve.authoring.testing.policies import load_offline
    from checkvalve.policy.loader import load

    if not (sources := read_sources(options["policies"], options["packs"])):
        raise UsageError("give --policies PATH or --pack NAME")
    upstreams = _pairs("--upstream", options["upstreams"])
    if options["fetch"]:
        return load(sources, upstreams)
    return load_offline(sources, os.environ, upstreams)


def _pairs(flag: str, given: Iterable[str]) -> dict[str, str]:
    pairs = [pair.partition("=") for pair in given]
    if not all(name and equals for name, equals, _ in pairs):
        raise UsageError(f"{flag} takes a name, = and a value")
    return {name: value for name, _, value in pairs}


def _conversation(options: dict[str, Any]) -> list["Piece"]:
    from checkvalve.authoring.explain.curl import text_or_file
    from checkvalve.engine.conversations import heard

    def read(given: str) -> str:
        try:
            return text_or_file(given).decode("utf-8-sig")
        except UnicodeError:
            raise UsageError(f"{given[:80]} is not UTF-8 text") from None

    results = (pair for given in options["result"] for pair in _pairs("--result", [given]).items())
    return [
        *(heard.message("system", read(said)) for said in options["system_says"]),
        *(heard.message("user", read(said)) for said in options["user_says"]),
        *(heard.result(tool, read(gave)) for tool, gave in results),
    ]


def _given(options: dict[str, Any], policy: "Policy") -> "Given":
    from checkvalve.authoring.explain.curl import text_or_file
    from checkvalve.authoring.explain.given import Given
    from checkvalve.authoring.testing.policies import check_state, limit_named
    from checkvalve.policy.reading.shape import suggestion
    from checkvalve.wire.jsontext import parse_json

    flags = ("state", "used", "workflow", "remember", "label")
    state, used, workflows, remember, labels = (_pairs(f"--{n}", options[n]) for n in flags)
    given = Given(workflows=workflows, labels=labels, conversation=_conversation(options))
    entries = {n for api in policy.apis.values() for a in api.actions.values() for n in a.state}
    for name, value in state.items():
        if name not in entries and "(" not in name:
            raise UsageError(
                f"there is no state entry {name!r}. {suggestion(name, sorted(entries))}"
            )
        try:
            given.state[name] = parse_json(text_or_file(value).decode("utf-8-sig"), _DEEPEST)
        except (UnicodeError, Unreadable) as error:
            cause = str(error).removeprefix("The body is not valid JSON: ")
            raise UsageError(f"--state {name} is not JSON: {cause}") from None
    for name, value in remember.items():
        try:
            given.remembered[name] = parse_json(value, _DEEPEST)
        except Unreadable:
            given.remembered[name] = value
    try:
        for name, value in used.items():
            if not re.fullmatch(r"[0-9]{1,15}(\.[0-9]+)?", value):
                raise ValueError(f"--used {name} takes a number")
            given.used[limit_named(policy, name)] = float(value)
        for name, value in workflows.items():
            check_state(policy, name, value)
    except ValueError as error:
        raise UsageError(". ".join(error.args)) from None
    return given


def _print(explanation: "Explanation") -> None:
    from rich.table import Column, Table

    from checkvalve.authoring.explain.quota import in_words
    from checkvalve.authoring.explain.steps import ABSENT

    table = Table(
        Column(no_wrap=True), Column(overflow="fold"), box=None, pad_edge=False, show_header=False
    )
    for step in explanation.steps:
        line = text(step.text)
        if step.result:
            line += text(f" -> {step.result}", "red" if step.stops else "green")
        if step.place:
            line += text(f"  ({os.path.basename(step.place)})", "dim")
        table.add_row(text(step.step, "bold"), line)
        for name, value in step.values.items():
            table.add_row(
                "", text(f"  {name} = {value if value == ABSENT else shown(value, 400)}", "cyan")
            )
    if explanation.requests:
        table.add_row(text("requests", "bold"), text(in_words(explanation.requests)))
    verdict = text(explanation.verdict or "not known", "bold")
    table.add_row(
        text("verdict", "bold"), verdict + text(explanation.reason and f": {explanation.reason}")
    )
    if explanation.shadow and explanation.verdict != "allowed":
        table.add_row("", text("In shadow mode this is only recorded, and the call is sent."))
    show(unbroken(table))


COMMANDS = [explain]
