"""The authoring commands, run in this process."""

import json
from pathlib import Path

import yaml
from click.testing import CliRunner

from checkvalve.cli import cli


def run(*args):
    result = CliRunner().invoke(cli, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def drafted(out, *args):
    """Each policy that the command writes, by API. Its tests pass, and fire every rule."""
    files = json.loads(run(*args, "--out", out, "--json"))["files"]
    run("test", out, "--all-rules")
    policies = [yaml.safe_load(Path(f).read_text()) for f in files if ".test." not in f]
    for policy in policies:  # the same in each, and tested in test_protection.py
        policy.get("actions", {}).pop("any_websocket", None)
    return {policy["api"]: policy for policy in policies}


def all_text(folder):
    return "".join(file.read_text() for file in folder.iterdir())


def held(policy):
    actions = policy["actions"].items()
    return {n for n, a in actions if any(rule["hold"] is True for rule in a.get("rules", ()))}
