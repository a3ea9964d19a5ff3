"""serve and stop."""

import json
import os
import sys
from typing import Any

import click

from checkvalve.admin_client import AdminClient
from checkvalve.cli.options import json_option, require_policies, server_options, settings_from
from checkvalve.cli.output import print_json, say
from checkvalve.core.errors import CheckvalveError, UsageError
from checkvalve.home import Home
from checkvalve.launch.on_demand import wait_until_stopped
from checkvalve.settings import Settings


@click.command()
@server_options
@json_option
def serve(as_json: bool, **options: Any) -> None:
    """Run the proxy, the gateway and the admin API until a signal or `stop`.

    The policies are loaded again when their files change, and on SIGHUP.
    """
    from checkvalve import app

    settings = settings_from(options)
    require_policies(settings)
    is_json = as_json or settings.log_format == "json"
    app.serve(settings, _print_line if is_json else _print_banner)


def _print_line(about: dict[str, Any]) -> None:
    shown = ("proxy", "gateway", "admin", "pid", "store", "warnings", "ca_file", "policy", "apis")
    modes = ("unknown_hosts", "require_auth", "transparent")
    click.echo(json.dumps({name: about[name] for name in shown + modes}))


def _print_banner(about: dict[str, Any]) -> None:
    say(f"Checkvalve {about['version']} is ready, with policy {about['policy']}.")
    say(f"  proxy    {about['proxy']}  (trust {about['ca_file']})")
    for api, urls in about["apis"].items():
        if api in about["stdio"]:
            say(f"  stdio    checkvalve mcp run --api {api} -- COMMAND")
        elif urls == ["model"]:
            say(f"  tools    {api} judges the tool calls in models' replies")
        else:
            say(f"  gateway  {about['gateway']}/{api}/  guards {', '.join(urls)}")
    say(f"  admin    {about['admin']}")
    say(f"  store    {about['store']}")
    if about["upstream_proxies"]:
        say(f"Upstreams are reached through {', '.join(about['upstream_proxies'])}.")
    if about["transparent"]:
        say("The proxy port also takes connections that the network redirects to it.")
    if about["require_auth"]:
        say("Every call needs its agent's token; make one with `checkvalve token create`.")
    blocked = about["unknown_hosts"] == "block"
    fate = "blocked" if blocked else "passed through, unchecked and undecrypted"
    say(f"Hosts that no policy names are {fate}.")
    for warning in about["warnings"]:
        say(f"warning: {warning}", err=True)


@click.command("serve-on-demand", hidden=True)
def serve_on_demand() -> None:
    """For `run`: one line of settings in, one line of answer out."""
    from checkvalve import app

    def answer(message: dict[str, Any]) -> None:
        click.echo(json.dumps(message))
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    try:
        app.serve(Settings(**json.loads(sys.stdin.readline())), answer)
    except CheckvalveError as error:
        answer({"error": str(error), "usage": isinstance(error, UsageError)})
        sys.exit(1)


@click.command()
@json_option
def stop(as_json: bool) -> None:
    """Stop the server, once its calls in flight have finished. Holds are kept."""
    admin = AdminClient.find()
    pid = admin.get("server")["pid"]
    admin.post("server", "stop")
    wait_until_stopped(Home(), pid)
    if as_json:
        print_json({"stopped": admin.url})
    else:
        say(f"Stopped the server at {admin.url}.")


COMMANDS = [serve, serve_on_demand, stop]
