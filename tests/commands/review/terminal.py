"""A command in a real pseudo-terminal."""

import os
import pty
import re
import select
import signal
import subprocess
import termios

from tests.support.proxy import CHECKVALVE, clean_environment

_STYLE = re.compile(r"\x1b\[[0-9;]*m")


class Terminal:
    def __init__(self, proxy, *args, **env):
        self._master, self._slave = pty.openpty()
        termios.tcsetwinsize(self._slave, (50, 200))
        self._modes = termios.tcgetattr(self._slave)
        self.raw = b""
        self._taken = 0
        self.process = subprocess.Popen(
            [*CHECKVALVE, *args],
            env=clean_environment(proxy.home, TERM="xterm", COLUMNS="200", **env),
            # As in the foreground, also if the tests run as a background job.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
            stdin=self._slave,
            stdout=self._slave,
            stderr=self._slave,
        )

    def expect(self, wanted):
        """What was printed since the last call, up to and with this text."""
        while wanted not in (
            text := _STYLE.sub("", self.raw.decode(errors="ignore"))[self._taken :]
        ):
            assert select.select([self._master], [], [], 30)[0], f"no {wanted!r} in {text}"
            self.raw += os.read(self._master, 65536)
        end = text.index(wanted) + len(wanted)
        self._taken += end
        return text[:end]

    def type(self, keys):
        os.write(self._master, keys.encode())

    def ends(self):
        """The exit status, given that it has left the terminal as it found it."""
        status = self.process.wait(30)
        assert termios.tcgetattr(self._slave) == self._modes
        return status

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._master)
        os.close(self._slave)
