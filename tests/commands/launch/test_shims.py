"""The shims beside other code that hooks into imports or connections."""

import os
import subprocess
import sys

import pytest

from checkvalve.launch.environment import SHIMS
from tests.support.proxy import free_port

# Like the shim's own finder, it asks all the others.
HOOK = """
import importlib.util, sys

class Hook:
    def find_spec(self, name, path=None, target=None):
        others = (finder for finder in sys.meta_path if finder is not self)
        return next(filter(None, (it.find_spec(name, path, target) for it in others)), None)

sys.meta_path.insert({place}, Hook())
import stripe
print(stripe.ca_bundle_path)
"""


@pytest.mark.parametrize("place", [0, 1])
def test_another_import_hook_may_ask_the_shim_in_turn(tmp_path, place):
    (tmp_path / "stripe.py").write_text("ca_bundle_path = 'shipped'")
    env = {"HTTPS_PROXY": f"http://127.0.0.1:{free_port()}", "SSL_CERT_FILE": "ours"}
    env["PYTHONPATH"] = f"{SHIMS}{os.pathsep}{tmp_path}"
    command = [sys.executable, "-c", HOOK.format(place=place)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.stdout == "ours\n", done.stderr[-300:]


def test_a_tunnel_whose_signal_is_aborted_already_ends_as_a_socket_does():
    script = """
        const { Tunnel } = require(process.argv[1]);
        const server = require("node:net").createServer().listen(0, "127.0.0.1", () => {
          const at = { host: "127.0.0.1", port: server.address().port };
          const tunnel = new Tunnel(at, { ...at, signal: AbortSignal.abort() });
          tunnel.on("error", (error) => {
            console.log(error.name, tunnel.connecting);
            process.exit();
          });
        });
    """
    command = ["node", "-e", script, SHIMS / "tunnel.cjs"]
    assert subprocess.check_output(command, text=True, timeout=60) == "AbortError false\n"
