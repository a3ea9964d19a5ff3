"""Starts bubblewrap, and carries connections between its network and this one."""

import contextlib
import functools
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from checkvalve.core.address import CONFINED_SOURCE
from checkvalve.core.errors import CheckvalveError, UsageError
from checkvalve.launch.confine import inside, mounts

# A new session, since a process can type into the terminal that controls it.
_APART = (
    *("--unshare-user", "--unshare-net", "--unshare-pid", "--unshare-ipc", "--unshare-uts"),
    *("--cap-drop", "ALL", "--new-session", "--die-with-parent"),
)
# With the value that forbids user namespaces, and one that allows them.
_SETTINGS = {
    "kernel.unprivileged_userns_clone": ("0", "1"),
    "user.max_user_namespaces": ("0", "15000"),
    "kernel.apparmor_restrict_unprivileged_userns": ("1", "0"),
}
_MOST_CONNECTIONS = 400  # each takes two files and two threads


def find_bubblewrap() -> str:
    """Raises unless it is there and works."""
    if sys.platform != "linux":
        raise UsageError("--confine needs Linux")
    # An earlier command could write to the project's folders and to relative ones, so they go last.
    folders = sorted(
        os.get_exec_path(),
        key=lambda f: not os.path.isabs(f) or mounts.is_in_project(Path(f, "bwrap")),
    )
    if not (program := shutil.which("bwrap", path=os.pathsep.join(folders))):
        raise CheckvalveError(
            "--confine needs bubblewrap, and `bwrap` is not on PATH; install it with "
            "`apt install bubblewrap`, or from conda-forge. The command was not started"
        )
    trial = [program, *_APART, "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"]
    trial += [sys.executable, "-I", "-S", "-c", ""]
    tried = subprocess.run(trial, input=b"", capture_output=True, check=False)
    if tried.returncode:
        said = tried.stderr.decode(errors="replace").strip()
        raise CheckvalveError(
            f"--confine cannot make its sandbox, so the command was not started ({said}). "
            + _advice()
        )
    return program


def _advice() -> str:
    for name, (forbids, allows) in _SETTINGS.items():
        with contextlib.suppress(OSError):
            if Path("/proc/sys", name.replace(".", "/")).read_text().strip() == forbids:
                return f"{name} is {forbids}; allow user namespaces with `sysctl {name}={allows}`"
    return (
        f"It needs user namespaces: look at {', '.join(_SETTINGS)}, and in a container at its "
        "seccomp and AppArmor profiles"
    )


def listen_on(published: str) -> socket.socket:
    host, _, port = published.rpartition(":")
    if not (port.isdecimal() and 0 < int(port) < 65536):
        raise UsageError("--publish takes PORT, or ADDRESS:PORT to listen beyond loopback")
    host = host.strip("[]") or "127.0.0.1"
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, int(port)), family=family, backlog=1024)
    except OSError as error:
        cause = (error.strerror or "").partition(" (while")[0]
        raise CheckvalveError(f"cannot publish {published}: {cause}") from None


class Sandbox:
    def __init__(
        self,
        program: str,
        about: dict[str, Any],
        doors: Sequence[str],
        published: Sequence[socket.socket],
        hidden: Sequence[str],
        writable: Sequence[str],
    ) -> None:
        """`about` is the server's description of itself, and `doors` are its two URLs."""
        if "policy_paths" not in about:
            raise CheckvalveError("--confine needs a newer server; end it with `checkvalve stop`")
        self._doors = [(url.hostname or "", url.port or 80) for url in map(urlsplit, doors)]
        self._is_local = self._doors[0][0] in ("127.0.0.1", "localhost")
        if not (self._is_local or about["transparent"] or about["unknown_hosts"] == "block"):
            raise UsageError("--confine needs a server on 127.0.0.1, or --unknown-hosts block")
        secrets = [*about["secret_paths"], *hidden]
        files = mounts.arguments(about["policy_paths"], secrets, writable, about["module_paths"])
        self._prefix = [program, *_APART, *files, "--chdir", os.getcwd()]
        self._published = published
        self._asking = threading.Lock()

    def start(self, command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        """Like Popen. Signals go to the command, and not to bubblewrap."""
        self._control, theirs = socket.socketpair()
        ports = ",".join(str(port) for _, port in self._doors)
        first = [sys.executable, "-I", "-S", inside.__file__, str(theirs.fileno()), ports]
        options |= {"close_fds": True, "pass_fds": [theirs.fileno()], "start_new_session": True}
        with theirs:
            process = _Confined([*self._prefix, *first, *command], **options)
        process.control = self._control
        for door in self._doors:
            if listener := self._receive():  # if not, bubblewrap has failed, and has said why
                _thread(_accept, listener, functools.partial(self._to_door, door))
        for listener in self._published:
            _thread(_accept, listener, functools.partial(self._inwards, listener.getsockname()[1]))
        return process

    def _receive(self) -> socket.socket | None:
        _, numbers, _, _ = socket.recv_fds(self._control, 1, 1)
        return socket.socket(fileno=numbers[0]) if numbers else None

    def _to_door(self, door: tuple[str, int]) -> socket.socket:
        source = (CONFINED_SOURCE, 0) if self._is_local else None
        return socket.create_connection(door, source_address=source)

    def _inwards(self, port: int) -> socket.socket:
        for order, address in (inside.IPV4, "127.0.0.1"), (inside.IPV6, "::1"):
            with self._asking:
                self._control.send(order)
                made = self._receive()
            if made and not made.connect_ex((address, port)):
                return made
            if made:
                made.close()
        raise ConnectionRefusedError


class _Confined(subprocess.Popen[bytes]):
    control: socket.socket

    def send_signal(self, sig: int) -> None:
        if sig == signal.SIGKILL:
            super().send_signal(sig)
        else:
            with contextlib.suppress(OSError):
                self.control.send(bytes([sig]))


def _thread(work: Callable[..., None], *args: Any) -> threading.Thread:
    (thread := threading.Thread(target=work, args=args, daemon=True)).start()
    return thread


def _accept(listener: socket.socket, connect: Callable[[], socket.socket]) -> None:
    room = threading.Semaphore(_MOST_CONNECTIONS)

    def carry(near: socket.socket) -> None:
        with contextlib.suppress(OSError), near, connect() as far:
            for each in near, far:
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            back = _thread(_copy, far, near)
            _copy(near, far)
            back.join()
        room.release()

    while room.acquire() and listener.fileno() >= 0:
        try:
            _thread(carry, listener.accept()[0])
        except OSError:
            room.release()
            threading.Event().wait(0.1)  # out of files, until a connection ends


def _copy(source: socket.socket, sink: socket.socket) -> None:
    how = socket.SHUT_RDWR
    with contextlib.suppress(OSError):
        while piece := source.recv(2**16):
            sink.sendall(piece)
        how = socket.SHUT_WR
    with contextlib.suppress(OSError):
        sink.shutdown(how)
