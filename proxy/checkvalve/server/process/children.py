"""The server's other processes, and the socket that ties each to the main one.

The main process writes orders, and the child answers each: one line of JSON either way. If the
socket closes, the main process is gone, and the child stops too.
"""

import asyncio
import contextlib
import itertools
import json
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from checkvalve.core.errors import CheckvalveError

log = logging.getLogger(__name__)

Config = dict[str, Any]
Orders = Mapping[str, Callable[[Any], Awaitable[Any]]]

_LONGEST_LINE = 2**30


class Gone(CheckvalveError):
    """The child ended before it answered."""


def _line(message: Any) -> bytes:
    return json.dumps(message).encode() + b"\n"


async def _next_message(reader: asyncio.StreamReader) -> Any:
    """None once the other end has gone."""
    with contextlib.suppress(OSError):
        if (line := await reader.readline()).endswith(b"\n"):
            return json.loads(line)
    return None


class Child:
    """Started at once, so that it loads its libraries while the main process loads its own."""

    def __init__(self, role: str, sockets: dict[str, socket.socket]) -> None:
        self.role = role
        self.restarts = 0
        self._descriptors = {name: listener.fileno() for name, listener in sockets.items()}
        self._finishing = False
        self._numbers = itertools.count()
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._listening: asyncio.Task[None] | None = None
        self._spawn()

    def _spawn(self) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                # -P: never import from the folder that the server was started in.
                [sys.executable, "-P", "-m", "checkvalve.worker", self.role],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                pass_fds=list(self._descriptors.values()),
            )

    async def start(self, config: Config) -> None:
        reader, self._writer = await asyncio.open_connection(
            sock=self._socket.dup(), limit=_LONGEST_LINE
        )
        self._listening = asyncio.create_task(self._listen(reader))
        try:
            await self.ask("start", {**config, "sockets": self._descriptors})
        except CheckvalveError as error:
            cause = "see above" if isinstance(error, Gone) else error
            raise CheckvalveError(f"the {self.role} did not start: {cause}") from None

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with contextlib.closing(self._writer):
            while answer := await _next_message(reader):
                if not (waiting := self._answers.pop(answer["number"])).done():
                    waiting.set_result(answer)
        while self._answers:
            if not (waiting := self._answers.popitem()[1]).done():
                waiting.set_result(None)

    async def ask(self, order: str, details: Any = None) -> Any:
        """Raises the child's CheckvalveError, or Gone."""
        answer = None
        if self._listening and not self._listening.done() and not self._writer.is_closing():
            number = next(self._numbers)
            self._answers[number] = waiting = asyncio.get_running_loop().create_future()
            self._writer.write(_line({"number": number, "order": order, "details": details}))
            answer = await waiting
        if answer is None:
            raise Gone(f"the {self.role} has ended")
        if "error" in answer:
            raise CheckvalveError(answer["error"])
        return answer["result"]

    async def keep_alive(self, config: Callable[[], Config], no_reload: asyncio.Lock) -> None:
        """Under the lock, a new process cannot miss a policy that comes while it starts."""
        while self._listening:
            await asyncio.wait([self._listening])
            await asyncio.sleep(0.5)
            async with no_reload:
                if self._finishing:
                    return
                self.kill()
                status = await asyncio.to_thread(self._process.wait)
                log.warning("the %s ended with status %s, and is started again", self.role, status)
                self.restarts += 1
                self._socket.close()
                self._spawn()
                try:
                    await self.start(config())
                except CheckvalveError as error:
                    log.warning("%s", error)

    def kill(self) -> None:
        self._process.kill()

    async def finish(self) -> None:
        self._finishing = True
        with contextlib.suppress(Gone, TimeoutError):
            await asyncio.wait_for(self.ask("finish"), 1)

    async def wait(self, timeout: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self._process.wait, timeout)

    def end(self) -> None:
        with self._socket, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        try:
            self._process.wait(5 if self._listening else 0)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


class Parent:
    """The child's end of the socket."""

    def __init__(self) -> None:
        # Ctrl-C and service managers signal the whole group; the main process orders the stop.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        self._socket = socket.socket(fileno=os.dup(sys.stdin.fileno()))
        self._start: dict[str, Any] = {}
        self._working: set[asyncio.Task[None]] = set()

    async def connect(self) -> tuple[Config, dict[str, socket.socket]]:
        self._reader, self._writer = await asyncio.open_connection(
            sock=self._socket.dup(), limit=_LONGEST_LINE
        )
        if not (start := await _next_message(self._reader)):
            raise SystemExit(0)
        self._start, config = start, start["details"]
        return config, {name: socket.socket(fileno=fd) for name, fd in config["sockets"].items()}

    def give_up(self, cause: str) -> None:
        """In place of `obey`. Needs no event loop."""
        if self._start:
            with contextlib.suppress(OSError):
                self._socket.sendall(_line({"number": self._start["number"], "error": cause}))

    async def obey(self, orders: Orders) -> None:
        """Says that the child is ready. Returns on "finish", or once the main process is gone."""
        self._answer(self._start, result=None)
        self._start = {}
        while order := await _next_message(self._reader):
            if order["order"] == "finish":
                self._answer(order, result=None)
                return
            task = asyncio.create_task(self._carry_out(order, orders))
            self._working.add(task)
            task.add_done_callback(self._working.discard)

    async def _carry_out(self, order: dict[str, Any], orders: Orders) -> None:
        try:
            self._answer(order, result=await orders[order["order"]](order["details"]))
        except CheckvalveError as error:
            self._answer(order, error=str(error))
        except Exception:
            log.exception("the order to %s failed", order["order"])
            self._answer(order, error="a worker had an internal error")

    def _answer(self, order: dict[str, Any], **answer: Any) -> None:
        if not self._writer.is_closing():
            self._writer.write(_line({"number": order["number"], **answer}))

    async def until_gone(self) -> None:
        while await _next_message(self._reader):
            pass
