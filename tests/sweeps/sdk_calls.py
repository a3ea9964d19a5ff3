"""The calls that generated Python SDKs can make, read from their source."""

import importlib.util
import re
from pathlib import Path
from typing import NamedTuple


class Call(NamedTuple):
    method: str
    path: str
    name: str  # of the SDK's function
    parameters: frozenset
    about: str = ""  # the start of its description

    @property
    def step(self):
        """A request for it, as a policy test would write one."""
        if self.method == "graphql":
            return {"call": str(self), "args": {"input": {}}}
        return {"call": re.sub(r"\{[^}]*\}", "1", str(self))}

    def __str__(self):
        return f"{self.method} {self.path}"


def folder(package):
    return Path(importlib.util.find_spec(package).origin).parent


def functions(files):
    """Each method's name, signature and body. Parsing them all would take many times as long."""
    for file in files:
        for text in re.split(r"\n    (?:async )?def ", file.read_text())[1:]:
            signature, _, body = text.partition(") ->")
            yield signature.partition("(")[0], signature, body


def _keywords(signature):
    names = set(re.findall(r"^ {8}(\w+):", signature, re.MULTILINE))
    return frozenset(names - {"extra_headers", "extra_query", "extra_body", "timeout"})


def _merged(calls):
    found = {}
    for call in calls:
        first = found.setdefault(str(call), call)
        found[str(call)] = first._replace(parameters=first.parameters | call.parameters)
    return sorted(found.values())


def model_calls(package):
    """Of `openai` or `anthropic`."""
    sending = re.compile(
        r'self\._(get|post|put|patch|delete)\w*\(\s*(?:path_template\(\s*)?"(/[^"?]*)'
    )
    return _merged(
        # A few lists are asked for by POST.
        Call(
            "POST" if 'method="post"' in body else method.upper(), path, name, _keywords(signature)
        )
        for name, signature, body in functions((folder(package) / "resources").rglob("*.py"))
        for method, path in sending.findall(body)
    )


def stripe_calls():
    root = folder("stripe")
    typed = {}
    for file in (root / "params").rglob("*_params.py"):
        if top := re.search(
            r"^class (\w+)\(.*?\):\n(.*?)(?=^class |\Z)", file.read_text(), re.M | re.S
        ):
            fields = re.sub(r'""".*?"""', "", top[2], flags=re.DOTALL)
            typed.setdefault(top[1], set()).update(re.findall(r"^ {4}(\w+):", fields, re.MULTILINE))
    sending = re.compile(r'self\._request\w*\(\s*"(\w+)",\s*"(/[^"]*)"')
    return _merged(
        Call(
            method.upper(),
            path,
            name,
            frozenset(p for kind in re.findall(r'"(\w+Params)"', signature) for p in typed[kind]),
        )
        for name, signature, body in functions(root.rglob("*_service.py"))
        for method, path in sending.findall(body)
    )


def slack_calls():
    sending = re.compile(r'self\.api_call\(\s*"([\w.]+)"')
    return _merged(
        Call(
            "POST", f"/{method}", name, _keywords(signature), body.partition('"""')[2].strip()[:80]
        )
        for name, signature, body in functions([folder("slack_sdk") / "web/client.py"])
        for method in sending.findall(body)
    )
