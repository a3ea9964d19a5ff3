"""A server that `run` uses as an agent would: through its gateway, with an agent's token."""

import contextlib
import http.client
import json
import os
from typing import Any
from urllib.parse import urlsplit

from checkvalve.admin_client import AdminClient, Forbidden, NoServer
from checkvalve.core.address import authority
from checkvalve.core.call import DEFAULT_AGENT
from checkvalve.core.errors import CheckvalveError, UsageError
from checkvalve.core.launching import SERVER_PATH, SUMMARY_PATH

_NO_FILES: dict[str, list[str]] = {"policy_paths": [], "secret_paths": [], "module_paths": []}


class Remote:
    def __init__(self, host: str, port: int, token: str, agent: str) -> None:
        if not (token.isascii() and token.isprintable()):
            raise UsageError("CHECKVALVE_TOKEN must be one line of ASCII")
        self._host, self._port = host, port
        self.token = token
        self.gateway = f"http://{authority(host, port)}"
        # A call that names no agent takes its token's.
        self._agent = "" if agent == DEFAULT_AGENT else agent

    @staticmethod
    def find(gateway_url: str | None, agent: str) -> "Remote | None":
        """None unless a gateway is named, or the admin port finds the token to be an agent's."""
        token = os.environ.get("CHECKVALVE_TOKEN", "").strip()
        if gateway_url:
            return Remote(*_address(gateway_url), token, agent)
        if token:
            with contextlib.suppress(NoServer):
                admin = AdminClient.find()
                try:
                    admin.get("server")
                except Forbidden as refusal:
                    if not refusal.gateway_port:
                        raise
                    host = urlsplit(admin.url).hostname or ""
                    return Remote(host, refusal.gateway_port, token, agent)
        return None

    def about(self) -> dict[str, Any]:
        about = self._get(SERVER_PATH, {})
        proxy = f"http://{authority(self._host, about['proxy_port'])}"
        return about | _NO_FILES | {"proxy": proxy, "gateway": self.gateway}

    def summary(self, run: str, since: float) -> dict[str, Any]:
        return self._get(f"{SUMMARY_PATH}?since={since}", {"Checkvalve-Run": run})

    def _get(self, path: str, headers: dict[str, str]) -> dict[str, Any]:
        headers = {"Checkvalve-Token": self.token, "Checkvalve-Agent": self._agent, **headers}
        connection = http.client.HTTPConnection(self._host, self._port, timeout=60)
        try:
            connection.request("GET", path, headers=headers)
            with connection.getresponse() as response:
                body = response.read()
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or error
            raise CheckvalveError(f"no answer from the gateway {self.gateway}: {cause}") from None
        finally:
            connection.close()
        with contextlib.suppress(ValueError, KeyError, TypeError):
            found: dict[str, Any] = json.loads(body)
            if response.status != 200:
                asked = "with the token in" if self.token else "with no"
                raise CheckvalveError(
                    f"the gateway {self.gateway}, asked {asked} CHECKVALVE_TOKEN, "
                    f"says: {found['message']}"
                )
            if ("proxy_port" if path == SERVER_PATH else "waiting") in found:
                return found
        raise CheckvalveError(
            f"{self.gateway} answered {response.status}; is that Checkvalve's gateway port?"
        )


def _address(url: str) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url.strip())
        is_bare = not (parts.path.strip("/") or parts.query or "@" in parts.netloc)
        if parts.scheme == "http" and parts.hostname and is_bare:
            parts.hostname.encode("idna")
            return parts.hostname, parts.port or 80
    raise UsageError("--gateway-url takes http://HOST:PORT, such as http://checkvalve:8081")
