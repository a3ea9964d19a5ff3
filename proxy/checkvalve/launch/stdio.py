"""The wrapper of `mcp run`. It decides nothing: all lines go to the gateway and come from there.

It uses threads and http.client, which load quickly. If the link breaks, the server is stopped.
"""

import contextlib
import http.client
import json
import os
import queue
import re
import shlex
import shutil
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any
from urllib.parse import quote, urlsplit

from checkvalve.core import stdio
from checkvalve.core.errors import CheckvalveError
from checkvalve.core.ids import digest
from checkvalve.core.values import printable
from checkvalve.launch.command import Start, run_command
from checkvalve.launch.environment import Steering

_GRACE = 3.0  # for the server to exit, after its input has closed and again after SIGTERM
_LAST_ANSWERS = 10.0
# The variables that say as whom a server acts, and on what.
_OF_ACCOUNT = re.compile(
    r"(?!CHECKVALVE_)(.*_)?(TOKEN|(API)?KEY|SECRET|PASSWORD|CREDENTIALS|PAT|UR[IL]|DSN|HOST|PROFILE)"
)


def words_of(command: Sequence[str]) -> list[str]:
    """Some clients take a whole command line as `command`."""
    if len(command) == 1 and not shutil.which(command[0]):
        with contextlib.suppress(ValueError):
            return shlex.split(command[0]) or list(command)
    return list(command)


def wrap(
    api: str,
    command: Sequence[str],
    steering: Steering,
    env: Mapping[str, str],
    start: Start = subprocess.Popen,
) -> int:
    """Serves MCP on standard input and output until the command ends. Gives its exit status."""
    keys = sorted(item for item in env.items() if _OF_ACCOUNT.fullmatch(item[0].upper()))
    link = _Link(api, steering, digest(list(command), os.getcwd(), keys))

    def start_linked(command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        process = start(command, **options, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        link.carry(process)
        return process

    status = run_command(command, env, start_linked, detached=start is not subprocess.Popen)
    return link.finish(status)


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(sys.stderr.fileno(), f"checkvalve: {printable(text)}\n".encode())


def _thread(work: Callable[..., None], *args: Any) -> threading.Thread:
    (thread := threading.Thread(target=work, args=args, daemon=True)).start()
    return thread


class _Link:
    def __init__(self, api: str, steering: Steering, server: str) -> None:
        self._api = api
        connection = self._connection = http.client.HTTPConnection(
            urlsplit(steering.gateway).netloc, timeout=30
        )
        names = {"Agent": steering.agent, "Run": steering.run, "Token": steering.token}
        try:
            connection.putrequest("POST", stdio.LINK_PATH + quote(api, safe=""))
            for name, value in names.items():
                connection.putheader(f"Checkvalve-{name}", value.encode())
            connection.putheader(stdio.SERVER_HEADER, server)
            connection.putheader("Transfer-Encoding", "chunked")
            connection.endheaders()
            self._socket = connection.sock
            self._reply = connection.getresponse()
            if self._reply.status != 200:
                raise CheckvalveError(json.load(self._reply)["message"])
            self._longest = int(self._reply.headers[stdio.LONGEST_HEADER])
        except (OSError, http.client.HTTPException, ValueError, KeyError) as error:
            cause = getattr(error, "strerror", None) or "it did not answer as one"
            raise CheckvalveError(f"no link to the gateway {steering.gateway}: {cause}") from None
        self._socket.settimeout(None)
        self._sending = threading.Lock()
        # A server that hangs stops reading, and the client must still get its refusal.
        self._for_server: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._threads: tuple[threading.Thread, threading.Thread] | None = None
        self._is_ending = self._has_input_ended = self._is_lost = False

    def carry(self, process: subprocess.Popen[bytes]) -> None:
        self._process = process
        self._threads = _thread(self._from_server), _thread(self._from_gateway)
        _thread(self._from_client)
        _thread(self._to_server)

    def finish(self, status: int) -> int:
        self._is_ending = True
        if self._threads:
            how = f"was ended by signal {status - 128}" if status > 128 else None
            how = how or f"exited with status {status}"
            self._threads[0].join(0.5)  # a child of the server may keep its output open
            self._send(stdio.EXITED, how.encode() + b"\n")
            self._threads[1].join(_LAST_ANSWERS)
            if not self._has_input_ended and not self._is_lost:
                _say(f"the server of {self._api} {how}")
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        return 1 if self._is_lost else status

    def _send(self, mark: bytes, line: bytes) -> None:
        with self._sending, contextlib.suppress(OSError):  # the reading thread sees that too
            self._socket.sendall(b"%x\r\n%b%b\r\n" % (len(line) + 1, mark, line))

    def _pump(self, source: IO[bytes], mark: bytes, too_long: bytes) -> None:
        with contextlib.suppress(OSError):
            while line := source.readline(self._longest + 1):
                if line.endswith(b"\n") or len(line) <= self._longest:
                    self._send(mark, line if line.endswith(b"\n") else line + b"\n")
                    continue
                start, end = line[: stdio.EXCERPT], line[-stdio.EXCERPT :]
                while not end.endswith(b"\n") and (more := source.readline(2**16)):
                    end = (end + more)[-stdio.EXCERPT :]
                self._send(too_long, start + end.rstrip(b"\n") + b"\n")

    def _from_client(self) -> None:
        # Not sys.stdin, which Python would wait for at exit.
        with open(0, "rb", closefd=False) as source:
            self._pump(source, stdio.CLIENT, stdio.CLIENT_TOO_LONG)
        self._has_input_ended = True
        self._send(stdio.INPUT_ENDED, b"\n")

    def _from_server(self) -> None:
        assert self._process.stdout
        self._pump(self._process.stdout, stdio.SERVER, stdio.SERVER_TOO_LONG)
        _thread(self._stop)

    def _from_gateway(self) -> None:
        try:
            with open(1, "wb", closefd=False) as client:
                while (line := self._reply.readline()).endswith(b"\n"):
                    mark, rest = line[:1], line[1:]
                    if mark == stdio.CLIENT:
                        client.write(rest)
                        client.flush()
                    elif mark == stdio.SERVER:
                        self._for_server.put(rest)
                    elif mark == stdio.INPUT_ENDED:
                        self._for_server.put(None)
                        _thread(self._stop)
                    elif mark == stdio.NOTE:
                        _say(rest.decode(errors="replace").strip())
        except BrokenPipeError:  # the client has gone, so what follows must not count as heard
            self._has_input_ended = self._is_ending = True
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
        except (OSError, http.client.HTTPException):
            pass
        if not self._is_ending:
            self._is_lost = True
            _say(f"Checkvalve's server has gone, so the server of {self._api} is stopped")
        self._for_server.put(None)
        _thread(self._stop)

    def _to_server(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError), self._process.stdin as server:
            while (line := self._for_server.get()) is not None:
                server.write(line)
                server.flush()

    def _stop(self) -> None:
        for harder in (self._process.terminate, self._process.kill):
            try:
                self._process.wait(_GRACE)
                return
            except subprocess.TimeoutExpired:
                harder()
