"""Every policy in the docs."""

import textwrap

import pytest
import yaml

from checkvalve.authoring.testing.policies import load_offline
from checkvalve.policy.reading.document import Document
from checkvalve.policy.reading.shape import check_shape, schema_text
from checkvalve.policy.sources import Source
from tests.docs.pages import PAGES, blocks


def policies():
    """Whole ones, and parts of one with the keys that they stand under."""
    schema = yaml.safe_load(schema_text())
    head = "version: 1\napi: a\nupstream: http://127.0.0.1:9\n"
    for page in PAGES:
        for number, (kind, text) in enumerate(blocks(page.read_text()), 1):
            data = Document(page.name, text.encode()).data if kind == "yaml" else None
            keys, name = set(data) if isinstance(data, dict) else set(), f"{page.name}-{number}"
            if "version" in keys and "api" in keys:
                yield pytest.param(text, True, id=name)
            elif keys and keys <= schema["properties"].keys() and "upstream" not in keys:
                yield pytest.param(head + text, False, id=name)
            elif keys and keys <= schema["$defs"]["action"]["properties"].keys():
                action = ("" if "match" in keys else "match: POST /\n") + text
                whole = f"{head}actions:\n  a:\n{textwrap.indent(action, '    ')}"
                yield pytest.param(whole, False, id=name)


@pytest.mark.parametrize(("text", "is_whole"), list(policies()))
def test_a_policy_in_the_docs_loads_and_a_part_of_one_has_the_right_shape(text, is_whole):
    document = Document("docs", text.encode())
    assert check_shape(document) and not document.mistakes
    if is_whole:
        assert load_offline([Source("docs", text.encode())], {}).apis
