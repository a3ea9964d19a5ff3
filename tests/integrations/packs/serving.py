import json
import re

from checkvalve.policy.sources import pack_file
from tests.support.proxy import Proxy


def serve_packs(folder, *args, **upstreams):
    """The packs as shipped, each in front of its loopback URL, with no wait for a reviewer."""
    for name, url in upstreams.items():
        (folder / f"{name}.yaml").write_text(pack_file(name).read_text() + "holds: {wait: 0s}\n")
        args += ("--policies", folder / f"{name}.yaml", "--upstream", f"{name}={url}")
    return Proxy(folder, {}, *args)


def named_call(text, verdict):
    """The id in a refusal's message, which must have this verdict."""
    found = re.search(r"\(Checkvalve: (\w+), call (\w+)\)", str(text))
    assert found and found[1] == verdict, text
    return found[2]


def roll_back(proxy, run):
    """By `checkvalve rollback`: each call's action and status, the newest first; and the report."""
    done = proxy.cli("rollback", run, "--yes", "--json")
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert done.returncode == (not report["complete"])
    return [(call["action"], call["status"]) for call in report["calls"]], report
