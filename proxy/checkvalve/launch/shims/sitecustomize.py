"""Runs in the agent's Python (3.8 or later), where Checkvalve is not installed.

It mends the clients that ignore proxy or CA variables, each when it is first imported.
"""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

_PROXY = os.environ.get("HTTPS_PROXY")
_BUNDLE = os.environ.get("SSL_CERT_FILE")
_STEERING = os.environ.get("CHECKVALVE_STEERING")


def _mend_stripe(stripe: Any) -> None:
    stripe.ca_bundle_path = _BUNDLE


def _mend_certifi(certifi: Any) -> None:
    certifi.where = lambda: _BUNDLE


def _mend_aiohttp(aiohttp: Any) -> None:
    # Not `trust_env`, which would also start sending the user's .netrc passwords.
    request = aiohttp.ClientSession._request

    @functools.wraps(request)
    def through_proxy(session: Any, *args: Any, **kwargs: Any) -> Any:
        chosen = kwargs.get("proxy") or getattr(session, "_default_proxy", None)
        if not chosen and isinstance(session.connector, aiohttp.TCPConnector):
            kwargs["proxy"] = _PROXY
        return request(session, *args, **kwargs)

    aiohttp.ClientSession._request = through_proxy


def _mend_urllib3(urllib3: Any) -> None:
    from urllib.parse import unquote

    urlopen = urllib3.PoolManager.urlopen
    login = unquote(urllib3.util.parse_url(_PROXY).auth or "")
    headers = urllib3.make_headers(proxy_basic_auth=login)

    @functools.wraps(urlopen)
    def through_proxy(manager: Any, *args: Any, **kwargs: Any) -> Any:
        if type(manager).__module__.startswith("urllib3.contrib") or manager.proxy is not None:
            return urlopen(manager, *args, **kwargs)
        if not hasattr(manager, "_checkvalve"):
            manager._checkvalve = urllib3.ProxyManager(
                _PROXY, proxy_headers=headers, **manager.connection_pool_kw
            )
        manager._checkvalve.headers = manager.headers
        return manager._checkvalve.urlopen(*args, **kwargs)

    urllib3.PoolManager.urlopen = through_proxy


def _mend_mcp(stdio: Any) -> None:
    """The SDK starts a server with a filtered environment, so Checkvalve starts it instead."""
    import copy
    import json

    stdio_client = stdio.stdio_client

    @functools.wraps(stdio_client)
    def through_checkvalve(server: Any, *args: Any, **kwargs: Any) -> Any:
        if _STEERING:
            program, *first = json.loads(_STEERING)["launcher"]
            server = copy.copy(server)
            server.command, server.args = program, [*first, server.command, *server.args]
            server.env = {**(server.env or {}), "CHECKVALVE_STEERING": _STEERING}
        return stdio_client(server, *args, **kwargs)

    stdio.stdio_client = through_checkvalve


_MENDS = {
    "mcp.client.stdio": _mend_mcp,
    "stripe": _mend_stripe,
    "certifi": _mend_certifi,
    "aiohttp": _mend_aiohttp,
    "urllib3": _mend_urllib3,
}


def _follow_requests() -> None:
    def in_turn(mends: list[Any]) -> Any:
        return lambda module: [mend(module) for mend in mends if mend]

    for name, mends in importlib.import_module("_checkvalve_requests").MENDS.items():
        _MENDS[name] = in_turn([_MENDS.get(name), *mends])


class _Finder:
    """Finds these modules as usual, and has each mended once it has loaded."""

    def __init__(self) -> None:
        self._sought: set[str] = set()  # another import hook may ask this one in turn

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _MENDS or name in self._sought:
            return None
        others = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        self._sought.add(name)
        try:
            spec = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        finally:
            self._sought.discard(name)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _MENDS[module.__name__](module)


def _run_the_users_own() -> None:
    here = os.path.dirname(os.path.realpath(__file__))
    rest = [entry for entry in sys.path if os.path.realpath(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", rest)
    if spec and spec.loader:
        module = importlib.util.module_from_spec(spec)
        sys.modules["_checkvalve_shim"] = sys.modules["sitecustomize"]
        sys.modules["sitecustomize"] = module
        spec.loader.exec_module(module)


if _PROXY and _BUNDLE:
    if '"stamped": [[' in (_STEERING or ""):  # without loading json for every Python
        _follow_requests()
    sys.meta_path.insert(0, _Finder())
    for _name in _MENDS.keys() & sys.modules.keys():  # a .pth file has imported it already
        _MENDS[_name](sys.modules[_name])
_run_the_users_own()
