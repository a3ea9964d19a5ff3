"""Finds the agent's Python, Node, curl and git, and the known clients that each has."""

import json
import os
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

from checkvalve.core.errors import CheckvalveError, UsageError
from checkvalve.launch.clients import CLIENTS, PYTHON_PRELUDE, Client, Runtime
from checkvalve.launch.environment import SHIMS

# Each takes the shims' folder and module names, and prints whether its shim ran and what it has.
_ASK_PYTHON = """
import importlib.util, json
files = [getattr(sys.modules.get(n), "__file__", "") for n in ("sitecustomize", "_checkvalve_shim")]
has = [n for n in sys.argv[2:] if getattr(importlib.util.find_spec(n), "origin", None)]
print("\\n" + json.dumps([any(str(file).startswith(sys.argv[1]) for file in files), has]))
"""
_ASK_NODE = """
const [shims, ...names] = process.argv.slice(1);
const has = names.filter((name) => { try { return require.resolve(name); } catch {} });
const shim = require.resolve(shims + "/preload.cjs") in require.cache;
console.log("\\n" + JSON.stringify([shim, has]));
"""
_ASK = {"python": ["-c", PYTHON_PRELUDE + _ASK_PYTHON], "node": ["-e", _ASK_NODE]}
# By the name that pip knows, since a module called `agents` may be anyone's.
_ASK_PIP = """
import importlib.metadata, json
has = [n for n in sys.argv[2:] if any(importlib.metadata.distributions(name=n))]
print("\\n" + json.dumps([True, has]))
"""


@dataclass(frozen=True)
class Found:
    client: Client
    program: str
    shim_missing: bool


def find_programs(python: str | None) -> dict[Runtime, str]:
    if python and not shutil.which(python):
        raise UsageError(f"--python: {python} is no program")
    local = [] if os.environ.get("VIRTUAL_ENV") else [".venv/bin/python", "venv/bin/python"]
    candidates: dict[Runtime, list[str]] = {
        "python": [python] if python else [*local, "python", "python3"],
        "node": ["node"],
        "curl": ["curl"],
        "git": ["git"],
    }
    return {
        runtime: os.path.abspath(path)
        for runtime, names in candidates.items()
        if (path := next(filter(None, map(shutil.which, names)), None))
    }


def find_clients(programs: Mapping[Runtime, str], env: Mapping[str, str]) -> list[Found]:
    found = []
    for runtime, program in programs.items():
        known = [client for client in CLIENTS if client.runtime == runtime]
        shim_ran, modules = True, list[str]()
        if runtime in _ASK:
            names = [client.module for client in known if client.module]
            shim_ran, modules = _ask([program, *_ASK[runtime], str(SHIMS), *names], env)
        found += [Found(c, program, not shim_ran) for c in known if c.module in ("", *modules)]
    return found


def find_packages(runtime: Runtime, program: str, names: list[str]) -> list[str]:
    """Those of these packages that Python or Node has. None of them is loaded."""
    question = ["-c", PYTHON_PRELUDE + _ASK_PIP] if runtime == "python" else _ASK[runtime]
    return _ask([program, *question, str(SHIMS), *names], os.environ)[1]


def _ask(command: list[str], env: Mapping[str, str]) -> tuple[bool, list[str]]:
    problem = f"cannot ask {command[0]} for its clients"
    try:
        answer = subprocess.run(
            command, env=env, input=b"", capture_output=True, timeout=60, check=False
        )
    except OSError as error:
        raise CheckvalveError(f"{problem}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise CheckvalveError(f"{problem}: it does not answer") from None
    try:
        shim_ran, modules = json.loads(answer.stdout.splitlines()[-1])
    except (ValueError, TypeError, IndexError):
        said = answer.stderr.decode(errors="replace").strip()[-500:]
        raise CheckvalveError(f"{problem}: {said or 'it gave no list'}") from None
    return shim_ran, modules
