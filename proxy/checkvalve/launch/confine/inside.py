"""Runs inside the sandbox, with the standard library alone: CONTROL-FD PORT,PORT COMMAND…

A socket belongs to the network in which it was made, whoever holds it. So this makes sockets and
hands them out: one that listens for each port, and one for each connection to a published port.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading

IPV4, IPV6 = b"\xf4", b"\xf6"  # ask for a socket; any other byte is a signal's number


def _obey(control: socket.socket, group: int) -> None:
    while order := control.recv(1):
        if order not in (IPV4, IPV6):
            with contextlib.suppress(OSError):
                os.killpg(group, order[0])
            continue
        try:
            with socket.socket(socket.AF_INET if order == IPV4 else socket.AF_INET6) as made:
                socket.send_fds(control, [order], [made.fileno()])
        except OSError:
            control.send(order)


def main() -> int:
    control, command = socket.socket(fileno=int(sys.argv[1])), sys.argv[3:]
    for port in sys.argv[2].split(","):
        with socket.create_server(("127.0.0.1", int(port)), backlog=1024) as listener:
            socket.send_fds(control, [IPV4], [listener.fileno()])
    try:
        process = subprocess.Popen(command, process_group=0)
    except OSError as error:
        print(f"checkvalve: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_obey, args=(control, process.pid), daemon=True).start()
    status = process.wait()
    return 128 - status if status < 0 else status


if __name__ == "__main__":
    sys.exit(main())
