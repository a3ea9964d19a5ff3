"""run."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click

from checkvalve.admin_client import AdminClient, NoServer
from checkvalve.cli.options import option, require_policies, server_options, settings_from
from checkvalve.cli.output import say
from checkvalve.core.address import authority
from checkvalve.core.call import DEFAULT_AGENT, Caller
from checkvalve.core.errors import CheckvalveError, Unreadable, UsageError
from checkvalve.core.ids import new_id
from checkvalve.home import Home
from checkvalve.launch.command import run_command
from checkvalve.launch.on_demand import start_server, wait_until_stopped
from checkvalve.policy.sources import read_sources
from checkvalve.settings import DEFAULT_PORTS, Settings

_CHAOS_RATE = 0.3


@click.command(context_settings={"allow_interspersed_args": False})
@option("--agent", default=DEFAULT_AGENT, metavar="NAME", help="The agent's name.")
@option("--run", "run_id", metavar="ID", help="The run's id. Default: a new one.")
@option("--label", "labels", multiple=True, metavar="K=V", help="For run.labels. Repeatable.")
@option("--chaos", is_flag=True, help="Lose some replies to writes, and report the retries.")
@option(
    "--chaos-rate",
    type=float,
    metavar="SHARE",
    help=f"Of the writes, beside the first, whose reply --chaos loses. Default: {_CHAOS_RATE}.",
)
@server_options
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(
    agent: str,
    run_id: str | None,
    labels: tuple[str, ...],
    chaos: bool,
    chaos_rate: float | None,
    command: tuple[str, ...],
    **options: Any,
) -> None:
    """Run COMMAND with its HTTP calls guarded.

    Uses the server that is up. Otherwise it starts one, which stays while items are open.
    """
    from checkvalve.launch.environment import agent_environment, ca_bundle

    run_id = run_id or new_id("run")
    try:
        Caller(agent, run_id).check()
    except Unreadable as problem:
        raise UsageError(str(problem)) from None
    if not all(label.partition("=")[0] and "=" in label for label in labels):
        raise UsageError("--label takes NAME=VALUE, such as customer=cus_123")
    if chaos_rate is not None and not (chaos and 0 <= chaos_rate <= 1):
        raise UsageError("--chaos-rate takes a share from 0 to 1, and needs --chaos")
    home = Home()
    home.create()
    with contextlib.ExitStack() as stack:
        with home.lock("run"):
            admin, about = _attach(stack, settings_from(options), options, home)
        if labels:
            admin.post("runs", run_id, "labels", body=dict(label.split("=", 1) for label in labels))
        if chaos:
            stack.enter_context(_losing_replies(admin, run_id, chaos_rate))
        bundle = (
            Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="checkvalve-"))) / "ca.pem"
        )
        bundle.write_bytes(ca_bundle(about["ca"], os.environ))
        if private := [name for name in about["private_variables"] if name in os.environ]:
            say(
                f"checkvalve: the policy's own {', '.join(private)} is kept from the command",
                err=True,
            )
        proxy = (
            f"http://{authority(urlsplit(admin.url).hostname or '', urlsplit(about['proxy']).port)}"
        )
        token = stack.enter_context(admin.lent_token(agent)) if about["require_auth"] else ""
        env = agent_environment(os.environ, proxy, agent, run_id, bundle, private, token=token)
        status = run_command(command, env)
    try:
        _finish(admin, about, run_id, home, chaos)
    except CheckvalveError as error:
        say(f"checkvalve: no summary of {run_id}: {error}", err=True)
    sys.exit(status)


def _attach(
    stack: contextlib.ExitStack, settings: Settings, options: dict[str, Any], home: Home
) -> tuple[AdminClient, dict[str, Any]]:
    try:
        admin = AdminClient.find()
        about = admin.get("server")
        if about["stopping"]:
            wait_until_stopped(home, about["pid"])
            raise NoServer(f"the server at {admin.url} is stopping")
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
        name for name in mine if name in given and mine[name] != about["options"][name]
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
    if not any(summary.values()):
        guarded = ", ".join(url for urls in about["apis"].values() for url in urls)
        say(f"checkvalve: no call to {guarded} came through the proxy", err=True)
        return
    if chaos:
        from checkvalve.history.source import open_log
        from checkvalve.launch.chaos_report import report

        with open_log() as log:
            for line in report(log.calls(run=run_id, since=about["now"])):
                say(f"checkvalve: {line}", err=True)
    say(f"checkvalve: for each call, see `checkvalve trace {run_id}`", err=True)


def _finish(
    admin: AdminClient, about: dict[str, Any], run_id: str, home: Home, chaos: bool
) -> None:
    summary = admin.get("runs", run_id, "summary", query=f"?since={about['now']}")
    _summarise(summary, about, run_id, chaos)
    with home.lock("run"):
        if admin.post("server", "release")["stopping"]:
            wait_until_stopped(home, about["pid"])
    if summary["waiting"]:
        stays = "its server stays up; " if about["on_demand"] else ""
        say(f"checkvalve: {stays}see `checkvalve queue list`", err=True)


COMMANDS = [run]
