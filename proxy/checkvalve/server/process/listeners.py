"""Binds the ports, before anything slow is loaded and for all processes to share."""

import contextlib
import errno
import resource
import socket

from checkvalve.core.address import authority, is_loopback
from checkvalve.core.errors import CheckvalveError, UsageError
from checkvalve.settings import DEFAULT_PORTS, Settings

_BACKLOG = 2048

_OWN_FILES = 128
_FEWEST_CONNECTIONS = 1024


def make_room(max_calls: int) -> tuple[int, int]:
    """Raises the limit on open files. Returns how many calls and connections a process can have.

    Each connection may need a second socket, and there are twice as many as calls.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(65536, 4 * max_calls + _OWN_FILES)
    for files in (wanted if hard == resource.RLIM_INFINITY else min(hard, wanted), 24576, 10240):
        with contextlib.suppress(ValueError, OSError):  # macOS allows less than it says
            if 0 <= soft < files:
                resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
                soft = files
    spare = max(8, (wanted if soft == resource.RLIM_INFINITY else soft) - _OWN_FILES)
    calls = min(max_calls, spare // 4)
    return calls, min(max(2 * calls, _FEWEST_CONNECTIONS), spare // 2)


def bind_all(settings: Settings) -> dict[str, socket.socket]:
    if not is_loopback(settings.host) and not (settings.require_auth or settings.no_auth):
        raise UsageError(
            f"on {settings.host}, whoever reaches the ports can use the proxy under any agent's "
            "name; add --require-auth, or --no-auth if the network keeps others out"
        )
    sockets = {}
    for name, default in DEFAULT_PORTS.items():
        port = getattr(settings, f"{name}_port")
        try:
            sockets[name] = _bind(settings.host, default if port is None else port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                cause = (error.strerror or "").partition(" (while")[0]
                raise CheckvalveError(
                    f"cannot listen on {settings.host} for the {name}: {cause}"
                ) from None
            if port is not None or not settings.on_demand:
                raise CheckvalveError(
                    f"port {port or default} is taken; choose another with --{name}-port"
                ) from None
            sockets[name] = _bind(settings.host, 0)
    sockets["private"] = _bind("127.0.0.1", 0)
    return sockets


def _bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=_BACKLOG)


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{authority({'0.0.0.0': '127.0.0.1', '::': '::1'}.get(host, host), port)}"
