"""The options that `serve` and `run` share. Each has a variable: --redis is CHECKVALVE_REDIS."""

import contextlib
import getpass
import re
import sys
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

import click

from checkvalve.core.errors import UsageError
from checkvalve.core.run_sources import run_source
from checkvalve.core.values import parse_duration
from checkvalve.settings import DEFAULT_PORTS, END_NOTICES, OPEN_NOTICES, Settings

F = TypeVar("F", bound=Callable[..., Any])

_SIZE_UNITS = {"": 1, "b": 1, "kib": 2**10, "mib": 2**20, "gib": 2**30}


class _Option(click.Option):
    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        """For a Service named checkvalve-proxy, Kubernetes sets CHECKVALVE_PROXY_PORT=tcp://…."""
        value = super().resolve_envvar_value(ctx)
        is_port = str(self.envvar).endswith("_PORT")
        return None if is_port and re.match("(tcp|udp|sctp)://", value or "") else value


def option(flag: str, *names: str, **details: Any) -> Callable[[F], F]:
    variable = "CHECKVALVE_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, *names, cls=_Option, envvar=variable, **details)


def together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    """Several options as one decorator. The help lists them in this order."""

    def add_all(command: F) -> F:
        for add in reversed(options):
            command = add(command)
        return command

    return add_all


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def operator() -> str:
    """The name that goes on record with a decision."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return ""


def size(text: str) -> int:
    found = re.fullmatch(r"([0-9]+)\s*([a-z]*)", text.lower())
    if not found or found[2] not in _SIZE_UNITS or not int(found[1]):
        raise ValueError(f"{text!r} is no size; write 512KiB, 16MiB or 1GiB")
    return int(found[1]) * _SIZE_UNITS[found[2]]


def duration(text: str) -> float:
    if not (seconds := parse_duration(text)):
        raise ValueError("it cannot be zero")
    return seconds


def webhook(text: str) -> str:
    """The message leaves the URL out, as it is a secret."""
    text = text.strip()
    with contextlib.suppress(ValueError):
        url = urlsplit(text.removeprefix("slack+"))
        is_whole = url.scheme in ("http", "https") and url.hostname and url.port != 0
        if is_whole and text.isascii() and text.isprintable() and not re.search(r"[ \\]", text):
            return text
    raise ValueError("it must be an http:// or https:// URL, in ASCII and with no spaces")


def namespace_name(text: str) -> str:
    """It becomes part of a hash tag, and of the patterns in an ACL."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", text := text.strip()):
        raise ValueError("write 1 to 64 letters, digits, - _ or ., the first a letter or digit")
    return text


namespace_option = option(
    "--namespace", type=namespace_name, metavar="NAME", help="A separate set of keys in that Redis."
)

policy_options = together(
    option(
        "--policies", multiple=True, type=click.Path(), help="A policy file or folder. Repeatable."
    ),
    option("--pack", "packs", multiple=True, metavar="NAME", help="A shipped policy. Repeatable."),
)

server_options = together(
    policy_options,
    option(
        "--upstream",
        "upstreams",
        multiple=True,
        metavar="API=URL",
        help="Send an API's calls here.",
    ),
    option("--upstream-ca", metavar="FILE", help="Also trust this CA for upstreams."),
    option(
        "--upstream-proxy",
        metavar="URL|env",
        help="Reach every upstream through this proxy; env follows HTTPS_PROXY and NO_PROXY.",
    ),
    option("--redis", metavar="URL", help="Keep state in Redis. Default: a SQLite file."),
    namespace_option,
    option("--host", metavar="ADDRESS", help="Where to listen. Default: 127.0.0.1."),
    *(
        option(
            f"--{name}-port",
            type=click.IntRange(0, 65535),
            metavar="PORT",
            help=f"Default: {port}.",
        )
        for name, port in DEFAULT_PORTS.items()
    ),
    option(
        "--unknown-hosts",
        type=click.Choice(["pass", "block"]),
        help="For hosts that no policy names. Default: pass.",
    ),
    option("--require-auth", is_flag=True, help="Every call needs its agent's token."),
    option("--no-auth", is_flag=True, help="Allow a --host beyond loopback without that."),
    option("--transparent", is_flag=True, help="Also take connections that nftables redirects."),
    option(
        "--run-from",
        multiple=True,
        type=run_source,
        metavar="SOURCE",
        help="A child run per value of header:NAME, baggage:KEY, trace or request. Repeatable.",
    ),
    option(
        "--conversations",
        is_flag=True,
        help="Read the traffic of model APIs, and give each conversation a child run.",
    ),
    option(
        "--brief",
        is_flag=True,
        help="Also tell the model of refusals, decisions and changes. Implies --conversations.",
    ),
    option("--shadow", is_flag=True, help="Record each verdict, but send every call as it is."),
    option(
        "--workers", type=click.IntRange(1, 64), metavar="N", help="Processes per door. Default: 1."
    ),
    option("--max-body", type=size, help="The largest body to inspect. Default: 16MiB."),
    option(
        "--max-depth", type=click.IntRange(1, 250), metavar="N", help="Its nesting. Default: 100."
    ),
    option(
        "--max-values",
        type=click.IntRange(1000),
        metavar="N",
        help="Its JSON values or form fields. Default: 100000.",
    ),
    option(
        "--max-holds",
        type=click.IntRange(1),
        metavar="N",
        help="One agent's holds at a time. Default: 10000.",
    ),
    option("--max-held", type=size, help="The size of their requests in all. Default: 64MiB."),
    option("--retention", type=duration, help="How long events are kept. Default: 30d."),
    option(
        "--max-calls",
        type=click.IntRange(1),
        metavar="N",
        help="Calls open at once, for each worker. Default: 4096.",
    ),
    option("--max-buffered", type=size, help="Memory for their bodies. Default: 256MiB."),
    option("--no-watch", is_flag=True, help="Reload the policies only on SIGHUP."),
    option("--notify", type=webhook, metavar="URL", help="A webhook to tell of the queue's items."),
    option(
        "--notify-on",
        multiple=True,
        type=click.Choice([*OPEN_NOTICES, *END_NOTICES, "all"]),
        metavar="TYPE|all",
        help="What to tell, such as item.denied. Repeatable. Default: the types of open items.",
    ),
    option(
        "--console-url",
        type=webhook,
        metavar="URL",
        help="Where reviewers reach the admin port, for the links in notices.",
    ),
    option("--log-format", type=click.Choice(["text", "json"]), help="Default: text."),
    option("--log-calls", is_flag=True, help="Log a line for each call."),
)


def settings_from(options: dict[str, Any]) -> Settings:
    given = {name: value for name, value in options.items() if value not in (None, ())}
    if given.get("require_auth") and given.get("no_auth"):
        raise UsageError("give only one of --require-auth and --no-auth")
    if given.get("transparent") and sys.platform != "linux":
        raise UsageError("--transparent needs Linux")
    upstreams = {}
    for pair in given.pop("upstreams", ()):
        api, _, url = pair.partition("=")
        if not url or "/" in api:
            raise UsageError("--upstream takes API=URL, such as stripe=http://127.0.0.1:8420")
        upstreams[api] = url
    policies, packs = (list(given.pop(name, ())) for name in ("policies", "packs"))
    return Settings(policies, packs, upstreams, **given)


def require_policies(settings: Settings) -> None:
    if not settings.policies and not settings.packs:
        raise UsageError("give --policies PATH or --pack NAME")
