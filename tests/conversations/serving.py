import contextlib
import json
import subprocess

from tests.support.proxy import CHECKVALVE, clean_environment
from tests.support.waiting import accepts, until


@contextlib.contextmanager
def service(proxy, run, port, command, **env):
    """A command under `checkvalve run`, once it listens."""
    line = [*CHECKVALVE, "run", "--run", run, "--", *map(str, command)]
    with subprocess.Popen(line, env=clean_environment(proxy.home, **env)) as process:
        try:
            until(lambda: accepts(port) or process.poll() is not None, 150)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def events(proxy, run):
    reply = proxy.admin.get("/v1/log", params={"run": run})
    return [json.loads(line) for line in reply.text.splitlines()] if reply.is_success else []
