"""Loads only those of mitmproxy's addons that the interceptor names."""

import importlib.util
import sys

import mitmproxy


def skip_the_others() -> None:
    """Before any is imported. Their package would load them all, and with them Flask and LDAP."""
    spec = importlib.util.find_spec("mitmproxy.addons")
    if spec and spec.name not in sys.modules:
        package = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        vars(mitmproxy)["addons"] = package
