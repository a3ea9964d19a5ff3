"""Runs `checkvalve` with its upstream at an address that never changes.

A call's address is part of its fingerprint, so pinned values need a fixed one. Nothing listens
there: connections go to the port in UPSTREAM_PORT.
"""

import os
import sys

URL = "http://127.0.0.1:18431"
COMMAND = [sys.executable, __file__]

if __name__ == "__main__":
    del sys.path[0]  # this folder's modules must not hide libraries
    from checkvalve.cli import main
    from checkvalve.server.gateway.upstream import HttpUpstream

    written, port = HttpUpstream.url, int(os.environ["UPSTREAM_PORT"])
    HttpUpstream.url = staticmethod(lambda request: written(request).with_port(port))
    main()
