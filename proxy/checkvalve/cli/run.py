"""run."""

import contextlib
import dataclasses
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import click

from checkvalve.admin_client import AdminClient, NoServer
from checkvalve.cli.options import option, require_policies, server_options, settings_from, together
from checkvalve.cli.output import say
from checkvalve.core.address import authority
from checkvalve.core.call import DEFAULT_AGENT, Caller
from checkvalve.core.errors import CheckvalveError, Unreadable, UsageError
from checkvalve.core.ids import new_id
from checkvalve.home import Home
from checkvalve.launch.command import Start, run_command
from checkvalve.launch.environment import Steering, ca_bundle
from checkvalve.launch.on_demand import find_server, start_server, wait_until_stopped
from checkvalve.launch.remote import Remote
from checkvalve.policy.sources import read_sources
from checkvalve.settings import DEFAULT_PORTS, Settings

_CHAOS_RATE = 0.3
_DOORS = ("proxy", "gateway")
_LISTENING = {"host", *(f"{name}_port" for name in DEFAULT_PORTS)}


run_options = together(
    option("--agent", default=DEFAULT_AGENT, metavar="NAME", help="The agent's name."),
    option("--run", "run_id", metavar="ID", help="The run's id. Default: a new one."),
    option("--label", "labels", multiple=True, metavar="K=V", help="For run.labels. Repeatable."),
    option(
        "--gateway-url",
        metavar="URL",
        help="Use the server with this gateway, with an agent's token in CHECKVALVE_TOKEN.",
    ),
    option("--chaos", is_flag=True, help="Lose some replies to writes, and report the retries."),
    option(
        "--chaos-rate",
        type=float,
        metavar="SHARE",
        help=f"Of the writes, beside the first, whose reply --chaos loses. Default: {_CHAOS_RATE}.",
    ),
    option("--confine", is_flag=True, help="Leave the command no way out but Checkvalve (Linux)."),
    option(
        "--publish",
        multiple=True,
        metavar="[ADDRESS:]PORT",
        help="With --confine: let it take connections on this port. Repeatable.",
    ),
    option(
        "--writable",
        multiple=True,
        type=click.Path(exists=True),
        help="With --confine: let it also write here. Repeatable.",
    ),
    server_options,
)


class Launch(NamedTuple):
    """How to start a command in a run."""

    steering: Steering
    env: dict[str, str]
    start: Start


class _Joined(NamedTuple):
    """A run's place at its server."""

    about: dict[str, Any]
    doors: Sequence[str]
    agent: str
    token: str
    finish: Callable[[], None]


@click.command(context_settings={"allow_interspersed_args": False})
@run_options
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(command: tuple[str, ...], **options: Any) -> None:
    """Run COMMAND with its HTTP calls guarded.

    Uses the server that is up. Otherwise it starts one, which stays while items are open.
    """
    with guarded(options) as launch:
        status = run_command(command, launch.env, launch.start, detached=options["confine"])
    sys.exit(status)


@contextlib.contextmanager
def guarded(options: dict[str, Any], *, is_wrapper: bool = False) -> Iterator[Launch]:
    """One run, from finding its server to its summary. Takes the values of `run_options`."""
    options = dict(options)
    agent, labels, chaos, chaos_rate = map(options.pop, ("agent", "labels", "chaos", "chaos_rate"))
    run_id = options.pop("run_id") or new_id("run")
    try:
        Caller(agent, run_id).check()
    except Unreadable as problem:
        raise UsageError(str(problem)) from None
    if not all(label.partition("=")[0] and "=" in label for label in labels):
        raise UsageError("--label takes NAME=VALUE, such as customer=cus_123")
    if chaos_rate is not None and not (chaos and 0 <= chaos_rate <= 1):
        raise UsageError("--chaos-rate takes a share from 0 to 1, and needs --chaos")
    home = Home()
    with contextlib.ExitStack() as stack:
        starter = _starter(stack, home, *map(options.pop, ("confine", "publish", "writable")))
        if remote := Remote.find(options.pop("gateway_url"), agent):
            if labels or chaos:  # policies trust labels, and --chaos is one
                raise UsageError("--label and --chaos need the admin port and the admin token")
            joined = _join_as_agent(remote, options, run_id)
        else:
            home.create()
            with home.lock("run"):
                admin, about = _attach(stack, settings_from(options), options, home)
            if labels:
                pairs = dict(label.split("=", 1) for label in labels)
                admin.post("runs", run_id, "labels", body=pairs)
            if chaos:
                stack.enter_context(_losing_replies(admin, run_id, chaos_rate))
            token = stack.enter_context(admin.lent_token(agent)) if about["require_auth"] else ""
            host = urlsplit(admin.url).hostname or ""
            doors = [f"http://{authority(host, urlsplit(about[door]).port)}" for door in _DOORS]
            finish = functools.partial(_finish, admin, about, run_id, home, chaos, is_wrapper)
            joined = _Joined(about, doors, agent, token, finish)
        about, (proxy, gateway), agent, token, _ = joined
        bundle = (
            Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="checkvalve-"))) / "ca.pem"
        )
        bundle.write_bytes(ca_bundle(about["ca"], os.environ))
        if private := [name for name in about["private_variables"] if name in os.environ]:
            say(
                f"checkvalve: the policy's own {', '.join(private)} is kept from the command",
                err=True,
            )
        own = Steering(proxy, gateway, agent, run_id, token, str(bundle), about.get("stdio", {}))
        own.stamped = about.get("stamped")
        start, steering = starter(about, own)
        yield Launch(steering, steering.environment(os.environ, private), start)
    try:
        joined.finish()
    except CheckvalveError as error:
        say(f"checkvalve: no summary of {run_id}: {error}", err=True)


def _starter(
    stack: contextlib.ExitStack,
    home: Home,
    confine: bool,
    publish: Sequence[str],
    writable: Sequence[str],
) -> Callable[[dict[str, Any], Steering], tuple[Start, Steering]]:
    """In two steps, so that no server is started for a command that cannot be confined."""
    if not confine:
        if publish or writable:
            raise UsageError("--publish and --writable go with --confine")
        return lambda about, steering: (subprocess.Popen, steering)
    from checkvalve.launch.confine.sandbox import Sandbox, find_bubblewrap, listen_on

    program = find_bubblewrap()
    published = [stack.enter_context(listen_on(port)) for port in publish]

    def confined(about: dict[str, Any], outside: Steering) -> tuple[Start, Steering]:
        doors = outside.proxy, outside.gateway
        sandbox = Sandbox(program, about, doors, published, [str(home.path)], writable)
        if not about["secret_paths"]:
            say(
                "checkvalve: an agent is not told where the server's keys and policies are; if "
                "they are on this machine, --confine does not protect them",
                err=True,
            )
        if about["unknown_hosts"] == "pass":
            say(
                "checkvalve: confined; hosts that no policy names pass through the proxy "
                "unchecked, unless you add --unknown-hosts block",
                err=True,
            )
        proxy, gateway = (f"http://127.0.0.1:{urlsplit(door).port}" for door in doors)
        return sandbox.start, dataclasses.replace(outside, proxy=proxy, gateway=gateway)

    return confined


def _join_as_agent(remote: Remote, options: dict[str, Any], run_id: str) -> _Joined:
    about = remote.about()
    if unsure := [
        "--" + {"packs": "pack", "upstreams": "upstream"}.get(name, name).replace("_", "-")
        for name, value in options.items()
        if value and name not in _LISTENING and value != about.get(name)
    ]:
        raise UsageError(
            f"an agent can neither set nor check {', '.join(unsure)} of the server at "
            f"{remote.gateway}; leave that out to use it as it is"
        )

    def finish() -> None:
        _summarise(remote.summary(run_id, about["now"]), about, run_id, chaos=False)

    token = remote.token if about["require_auth"] else ""
    return _Joined(about, [about[door] for door in _DOORS], about["agent"], token, finish)


def _attach(
    stack: contextlib.ExitStack, settings: Settings, options: dict[str, Any], home: Home
) -> tuple[AdminClient, dict[str, Any]]:
    try:
        admin, about = find_server(home)
        _check_options(settings, options, about)
    except NoServer:
        if os.environ.get("CHECKVALVE_ADMIN_URL"):
            raise
        require_policies(settings)
        settings.on_demand = True
        admin = start_server(settings, home)
        about = admin.get("server")
        for warning in about["warnings"]:
            say(f"checkvalve: warning: {warning}", err=True)
    stack.enter_context(admin.attached())
    return admin, about


def _check_options(settings: Settings, options: dict[str, Any], about: dict[str, Any]) -> None:
    """Only what was given is compared. Policies and their upstreams count as one option."""
    ports = {name: getattr(settings, f"{name}_port") for name in DEFAULT_PORTS}
    mine = settings.comparable(read_sources(settings.policies, settings.packs), ports)
    given = {name.replace("_", "-") for name, value in options.items() if value}
    if given & {"policies", "packs"}:
        given |= {"policies", "upstream"}
    if settings.upstreams:
        given.add("upstream")
    if differing := [
        name for name in mine if name in given and mine[name] != about["options"].get(name)
    ]:
        flags = ", ".join(f"--{name}" for name in differing)
        raise UsageError(
            f"the server that is up has other {flags}; leave that out to use it as it is, "
            "or end it with `checkvalve stop` (its holds are kept)"
        )


@contextlib.contextmanager
def _losing_replies(admin: AdminClient, run_id: str, rate: float | None) -> Iterator[None]:
    from checkvalve.engine.state.runs import CHAOS_LABEL

    trial = f"{_CHAOS_RATE if rate is None else rate} {new_id('trial')}"
    admin.post("runs", run_id, "labels", body={CHAOS_LABEL: trial})
    say("checkvalve: chaos: the writes are real, and some of their replies will be lost", err=True)
    try:
        yield
    finally:
        with contextlib.suppress(CheckvalveError):  # the summary says that the server has gone
            admin.post("runs", run_id, "labels", body={CHAOS_LABEL: ""})


def _summarise(summary: dict[str, Any], about: dict[str, Any], run_id: str, chaos: bool) -> None:
    names = ["sent", "replayed", "refused", *(["shadowed"] if summary.get("shadowed") else [])]
    counts = ", ".join(f"{summary[name]} {name}" for name in names)
    say(f"checkvalve: {run_id}: {counts}, {len(summary['waiting'])} waiting", err=True)
    if advice := summary.get("advice"):
        say(f"checkvalve: {advice}", err=True)
    if not any(summary.values()):
        apis = [(api, urls) for api, urls in about["apis"].items() if urls != ["model"]]
        named = ", ".join(api if url == "stdio" else url for api, urls in apis for url in urls)
        say(f"checkvalve: no call to {named} came through the proxy", err=True)
        return
    if chaos:
        from checkvalve.history.source import open_log
        from checkvalve.launch.chaos_report import report

        with open_log() as log:
            for line in report(log.calls(run=run_id, since=about["now"])):
                say(f"checkvalve: {line}", err=True)
    say(f"checkvalve: for each call, see `checkvalve trace {run_id}`", err=True)


def _finish(
    admin: AdminClient,
    about: dict[str, Any],
    run_id: str,
    home: Home,
    chaos: bool,
    is_wrapper: bool,
) -> None:
    summary = admin.get("runs", run_id, "summary", query=f"?since={about['now']}")
    _summarise(summary, about, run_id, chaos)
    with home.lock("run"):
        # An MCP client gives its server only a moment to exit.
        if admin.post("server", "release")["stopping"] and not is_wrapper:
            wait_until_stopped(home, about["pid"])
    if summary["waiting"]:
        stays = "its server stays up; " if about["on_demand"] else ""
        say(f"checkvalve: {stays}see `checkvalve queue list`", err=True)


COMMANDS = [run]
