"""Runs the agent's command as if it had been started directly."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from types import FrameType

from checkvalve.core.values import printable

Start = Callable[..., subprocess.Popen[bytes]]  # takes what Popen takes

_PASSED_ON = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
_FROM_THE_TERMINAL = (signal.SIGQUIT, signal.SIGWINCH)


def run_command(
    command: Sequence[str],
    env: Mapping[str, str],
    start: Start = subprocess.Popen,
    *,
    detached: bool = False,
) -> int:
    """The exit status, by the shell's rules. A `detached` command has no terminal."""
    process: subprocess.Popen[bytes] | None = None
    early: list[int] = []  # the command may be running before Popen has returned

    def pass_on(number: int, frame: FrameType | None) -> None:
        if process is None:
            early.append(number)
        elif detached or number != signal.SIGINT or not _in_foreground():  # else it has it already
            process.send_signal(number)

    passed = _PASSED_ON + _FROM_THE_TERMINAL if detached else _PASSED_ON
    previous = {number: signal.signal(number, pass_on) for number in passed}
    try:
        process = start(command, env=env, close_fds=False)
        for number in early:
            process.send_signal(number)
        status = process.wait()
    except OSError as error:
        return cannot_run(command[0], error)
    finally:
        for stopped, handler in previous.items():
            signal.signal(stopped, handler)
    return 128 - status if status < 0 else status


def cannot_run(program: str, error: OSError) -> int:
    """Says so, and gives the status that a shell would."""
    print(f"checkvalve: cannot run {printable(program)}: {error.strerror}", file=sys.stderr)
    return 127 if isinstance(error, FileNotFoundError) else 126


def _in_foreground() -> bool:
    try:
        with open("/dev/tty") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
