import contextlib
import socket
import time

_pass_time = [time.sleep]


def sleep(seconds):
    """An engine in this process puts its own clock here."""
    _pass_time[-1](seconds)


@contextlib.contextmanager
def time_passes_by(function):
    _pass_time.append(function)
    try:
        yield
    finally:
        _pass_time.pop()


def until(condition, timeout=60.0):
    """The condition's first truthy value. The timeout only keeps a failing test from hanging."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        sleep(0.02)
    return value


def accepts(port):
    try:
        socket.create_connection(("127.0.0.1", port), 1).close()
    except OSError:
        return False
    return True
