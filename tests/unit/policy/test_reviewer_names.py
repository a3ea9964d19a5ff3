import pytest

from checkvalve.policy.loader import load
from checkvalve.policy.reading.document import PolicyError
from checkvalve.policy.sources import Source


def test_two_spellings_of_one_reviewer_cannot_give_two_approvals():
    rule = "{hold: true, approvals: 2, reviewers: [ann, Ann]}"
    actions = f"{{a: {{match: POST /a, rules: [{rule}]}}}}"
    text = f"{{version: 1, api: a, upstream: 'http://a', actions: {actions}}}"
    with pytest.raises(PolicyError, match="names fewer reviewers"):
        load([Source("a.yaml", text.encode())])
