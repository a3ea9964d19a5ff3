"""The tests that ship with the packs and examples, and the examples in the manual."""

import json
import re
import shlex
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from checkvalve.authoring.testing.shape import step_kinds
from checkvalve.policy.sources import packs

ROOT = Path(__file__).parents[3]
EXAMPLES = sorted(path for path in (ROOT / "policies/examples").iterdir() if path.is_dir())
MANUAL = (ROOT / "docs/testing.md").read_text()
PAYMENTS = (ROOT / "proxy/checkvalve/demo/payments.yaml").read_text()


@pytest.mark.parametrize("path", [*packs().values(), *EXAMPLES], ids=lambda path: path.stem)
def test_its_tests_pass_and_fire_every_rule(command, path):
    result = command("test", path, "--all-rules")
    assert result.exit_code == 0, result.output
    assert re.search(r"; ([1-9]\d*) of \1 rules fired", result.output)


def test_the_manual_shows_what_is_printed(command, write):
    write("policies/payments.yaml", PAYMENTS)
    write("policies/payments.test.yaml", re.search(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)[1])
    shown = re.findall(r"```\n\$ checkvalve (.*?[^\\])\n(.*?)```", MANUAL, re.DOTALL)
    assert len(shown) == 2
    for line, output in shown:
        assert command(*shlex.split(line.replace("\\\n", ""))).output == output


def test_the_schema_is_valid_and_the_manual_names_all_of_it(command):
    schema = json.loads(command("test", "--schema").output)
    Draft202012Validator.check_schema(schema)
    steps = [schema["$defs"][f"{kind}_step"] for kind in step_kinds()]
    keys = {key for part in (schema, *steps) for key in part["properties"]} - {"version"}
    assert [key for key in keys if not re.search(rf"[` ]{key}[`:]", MANUAL)] == []
