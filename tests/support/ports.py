"""Ports that no other test, and no other run of the tests, can get.

A port that the kernel picked is free only until its socket closes. A server that binds it seconds
later, as Gitea does, or again after a restart, may find another test's server there. So these come
from below the kernel's range, and each is locked for as long as this process lives.
"""

import fcntl
import os
import random
import socket
import tempfile
from pathlib import Path

_PORTS = range(20_000, 32_000)  # Linux picks from 32768 upwards, and macOS from 49152
_LOCKS = os.open(
    Path(tempfile.gettempdir()) / f"checkvalve-ports-{os.getuid()}", os.O_RDWR | os.O_CREAT
)
_order = iter(random.SystemRandom().sample(_PORTS, len(_PORTS)))


def free_port():
    for port in _order:
        try:
            fcntl.lockf(_LOCKS, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)  # one byte for each port
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return port
    raise RuntimeError("no port is left")
