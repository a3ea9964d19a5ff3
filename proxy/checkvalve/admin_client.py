"""How commands reach a server. It uses http.client, which is quick to load and knows no proxy."""

import contextlib
import http.client
import json
import os
import threading
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, urlsplit

from checkvalve.core.errors import CheckvalveError, UsageError
from checkvalve.core.launching import GATEWAY_PORT_HEADER
from checkvalve.home import Home

_LENT_FOR = 3600.0
_RENEW_EVERY = 60.0


class NoServer(CheckvalveError):
    pass


class Forbidden(CheckvalveError):
    """The token does not open that route."""

    gateway_port: int | None = None  # where to go instead, if it is an agent's


class AdminClient:
    def __init__(self, url: str, token: str) -> None:
        self.url = url.rstrip("/")
        try:
            self._parts = urlsplit(self.url)
        except ValueError:
            self._parts = urlsplit("")
        self._token = token
        if self._parts.scheme not in ("http", "https") or not self._parts.hostname:
            raise UsageError("CHECKVALVE_ADMIN_URL must be a URL such as http://127.0.0.1:8082")
        if not (token.isascii() and token.isprintable()):
            raise UsageError("CHECKVALVE_TOKEN must be one line of ASCII")

    @staticmethod
    def find() -> "AdminClient":
        """The server that CHECKVALVE_ADMIN_URL names, or else the newest local one."""
        url = os.environ.get("CHECKVALVE_ADMIN_URL")
        token = os.environ.get("CHECKVALVE_TOKEN", "").strip()
        for server in Home().servers():
            if not url or url.rstrip("/") == server["admin"]:
                return AdminClient(server["admin"], token or server["token"])
        if url:
            return AdminClient(url, token)
        raise NoServer("no server is up; start one with `checkvalve serve`")

    def get(self, *path: str, query: str = "", timeout: float = 60) -> Any:
        return self._call("GET", path, query, None, timeout)

    def is_stopping(self) -> bool:
        try:
            return bool(self.get("server")["stopping"])
        except Forbidden:  # a reviewer cannot ask, and the server has just answered
            return False

    def post(self, *path: str, body: Any = None, timeout: float | None = 60) -> Any:
        return self._call("POST", path, "", body, timeout)

    def lines(self, *path: str, query: str = "") -> Iterator[bytes]:
        """A reply in JSON Lines, as it arrives. One that is cut short raises."""
        with self._open("GET", path, query, None, 60) as response:
            rest = b""
            try:
                while chunk := response.read1(2**16):
                    *whole, rest = (rest + chunk).split(b"\n")
                    yield from whole
            except (OSError, http.client.HTTPException):
                raise CheckvalveError(f"the reply from {self.url} was cut short") from None

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        with self._open("POST", ("server", "attach"), "", None, 60):
            yield

    @contextlib.contextmanager
    def lent_token(self, agent: str) -> Iterator[str]:
        """An agent's token for as long as the block lasts. If this process dies, it expires."""
        lifetime = {"expires_in": _LENT_FOR}
        made = self.post("tokens", body={"agent": agent, **lifetime})
        over = threading.Event()

        def renew() -> None:
            while not over.wait(_RENEW_EVERY):
                with contextlib.suppress(CheckvalveError):  # there are many more tries
                    self.post("tokens", made["id"], "renew", body=lifetime)

        threading.Thread(target=renew, daemon=True).start()
        try:
            yield made["token"]
        finally:
            over.set()
            with contextlib.suppress(CheckvalveError):  # revoked already, or left to expire
                self.post("tokens", made["id"], "revoke")

    def _call(
        self, method: str, path: tuple[str, ...], query: str, body: Any, timeout: float | None
    ) -> Any:
        with self._open(method, path, query, body, timeout) as response:
            try:
                return json.load(response)
            except (ValueError, OSError, http.client.HTTPException):
                raise CheckvalveError(
                    f"{self.url} did not answer as a Checkvalve admin port"
                ) from None

    @contextlib.contextmanager
    def _open(
        self, method: str, path: tuple[str, ...], query: str, body: Any, timeout: float | None
    ) -> Iterator[http.client.HTTPResponse]:
        secure = self._parts.scheme == "https"
        connect = http.client.HTTPSConnection if secure else http.client.HTTPConnection
        segments = "/".join(quote(part, safe="", errors="replace") for part in path)
        target = f"{self._parts.path}/v1/{segments}{query}"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        with contextlib.ExitStack() as stack:
            try:
                connection = connect(self._parts.netloc, timeout=timeout)
                stack.callback(connection.close)
                connection.request(method, target, body and json.dumps(body), headers)
                response = stack.enter_context(connection.getresponse())
            except (OSError, http.client.HTTPException) as error:
                cause = getattr(error, "strerror", None) or error
                raise NoServer(f"no answer from the server at {self.url}: {cause}") from None
            if response.status != 200:
                kind = {400: UsageError, 403: Forbidden}.get(response.status, CheckvalveError)
                problem = kind(self._problem(response))
                port = response.headers.get(GATEWAY_PORT_HEADER, "")
                if isinstance(problem, Forbidden) and port.isdecimal():
                    problem.gateway_port = int(port)
                raise problem
            yield response

    def _problem(self, response: http.client.HTTPResponse) -> str:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            if isinstance(problem := json.load(response)["error"], str):
                return problem
        return f"{self.url} answered {response.status}; is that Checkvalve's admin port?"
