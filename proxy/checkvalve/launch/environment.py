"""The variables that steer a command's HTTP clients to the proxy and make them trust its CA."""

import contextlib
import json
import os
import ssl
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from urllib.parse import quote

import certifi

SHIMS = Path(__file__).parent / "shims"
STEERING = "CHECKVALVE_STEERING"  # the shims read it too

# curl reads only the lower-case name for http://.
_PROXY = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "https_proxy", "all_proxy")
_CA_BUNDLE = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO"),
    *("AWS_CA_BUNDLE", "HTTPLIB2_CA_CERTS", "NODE_EXTRA_CA_CERTS"),
)
# An inherited NO_PROXY would send clients round the proxy.
_REMOVED = (
    *("NO_PROXY", "no_proxy"),
    *("CHECKVALVE_TOKEN", "CHECKVALVE_SECRET_KEY", "CHECKVALVE_REDIS", "CHECKVALVE_ADMIN_URL"),
    *("CHECKVALVE_NOTIFY", "CHECKVALVE_NOTIFY_SECRET"),  # with these, it could forge a notification
    *("CHECKVALVE_UPSTREAM_PROXY", "CHECKVALVE_CONFINE", "CHECKVALVE_NAMESPACE"),
    "CHECKVALVE_GATEWAY_URL",
)


def ca_bundle(own_ca: str, environ: Mapping[str, str]) -> bytes:
    """Checkvalve's CA beside all that was trusted before, which tunnelled hosts still need."""
    files: list[str | None] = [certifi.where(), ssl.get_default_verify_paths().cafile]
    files += [environ.get(name) for name in _CA_BUNDLE]
    bundle = [own_ca.encode()]
    for file in dict.fromkeys(os.path.realpath(file) for file in files if file):
        with contextlib.suppress(OSError):
            bundle.append(Path(file).read_bytes())
    return b"\n".join(bundle)


def agent_environment(
    environ: Mapping[str, str],
    proxy: str,
    agent: str,
    run: str,
    bundle: Path,
    private: Iterable[str],
    token: str = "",
) -> dict[str, str]:
    removed = {*_REMOVED, *private, STEERING}
    env = {name: value for name, value in environ.items() if name not in removed}
    # urllib sends the user name only if there is a password.
    user = f"{quote(agent, safe='')}+{quote(run, safe='')}:{quote(token, safe='') or '-'}"
    env |= dict.fromkeys(_PROXY, proxy.replace("://", f"://{user}@", 1))
    env |= dict.fromkeys(_CA_BUNDLE, str(bundle))
    env["GIT_HTTP_PROXY_AUTHMETHOD"] = "basic"  # else git names itself only after a 407
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SHIMS), environ.get("PYTHONPATH")]))
    # First, so that the user's own preloads are steered too.
    env["NODE_OPTIONS"] = f"{_node_preload()} {environ.get('NODE_OPTIONS', '')}".rstrip()
    return env


@dataclass
class Steering:
    """What it takes to steer one more process into a run, such as an MCP server that it starts."""

    proxy: str
    gateway: str
    agent: str
    run: str
    token: str = field(repr=False)
    bundle: str
    stdio: dict[str, list[str]]  # the APIs with `upstream: stdio`, each with its `command`
    # With -E, as the variables of a server's Python are not meant for Checkvalve's.
    launcher: Sequence[str] = (sys.executable, "-E", "-P", "-m", "checkvalve", "mcp", "child", "--")
    # The guarded hosts with their ports, if calls to them are to name the request that caused them.
    stamped: Sequence[tuple[str, int | None]] | None = None

    @staticmethod
    def inherited() -> "Steering | None":
        return Steering(**json.loads(text)) if (text := os.environ.get(STEERING)) else None

    def environment(
        self, environ: Mapping[str, str], private: Iterable[str] = ()
    ) -> dict[str, str]:
        who = self.proxy, self.agent, self.run
        env = agent_environment(environ, *who, Path(self.bundle), private, self.token)
        return env | {STEERING: json.dumps(asdict(self))}


def _node_preload() -> str:
    escaped = str(SHIMS / "preload.cjs").replace("\\", "\\\\").replace('"', '\\"')
    return f'--require "{escaped}"'
