"""Constants, missing resources, `once` and `retry`, as a policy's author meets them."""

import pytest

from checkvalve.policy.expressions import Language
from checkvalve.policy.loader import load
from checkvalve.policy.reading.document import PolicyError
from checkvalve.policy.sources import Source

POLICY = """
    version: 1
    api: shop
    upstream: https://shop.example
    constants: {most: 100}
    resources:
      order: {read: "GET /orders/{id}"}
    actions:
      pay:
        match: POST /pay
        state: {open_order: order(args.order)}
        rules:
          - block: args.amount > state.open_order.total
          - hold: args.amount > constants.most
            reason: "Over ${constants.most}; see constants.most."
      tip:
        match: POST /tip
        rules: [{hold: run.writes == 0}]
        dedupe: {window: 10m, retry: 5m, then: hold}
      job: {match: "GET /jobs/{id}"}
    limits:
      cost: {actions: [job], sum: response.body.cost, once: path.id, max: 10, window: 1h}
"""


@pytest.mark.parametrize(
    "steps",
    [
        "{call: POST /pay, json: {order: a, amount: 100}},"
        "{call: POST /pay, json: {order: a, amount: 101}, expect: held,"
        " reason: Over 100; see constants.most.}",
        "{call: POST /pay, json: {order: b, amount: 1}, expect: blocked,"
        " reason: 'There is no such open order, and the policy needs it'}",
        "{call: GET /jobs/a, reply: {cost: 0}}, {again: allowed, reply: {cost: 6}, times: 3},"
        "{call: GET /jobs/b, reply: {cost: 6}}, {again: blocked, reason: 12 is used}",
        # The reply is first heard as the window ends, and the retry comes just after that.
        "{call: POST /tip, expect: held}, {approve: last}, {wait: 9m}, {again: replayed},"
        "{wait: 2m}, {again: replayed}, {sent: {POST /tip: 1}},"
        "{wait: 4m}, {again: allowed}",
    ],
    ids=["constant", "missing", "once", "retry"],
)
def test_what_the_agent_gets(command, write, steps):
    write("shop.yaml", POLICY)
    replies = "{GET /orders/a: {total: 500}, GET /orders/b: 404}"
    write("shop.test.yaml", f"upstream: {replies}\ntests: {{it: [{steps}]}}")
    result = command("test", "shop.test.yaml")
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize(
    "value", [-1, 0.5, "a\"'\\\n\u00e9", True, None, [1, "a", [2]], {"usd": 1, "eur": {"a": []}}]
)
def test_a_constant_keeps_its_value(value):
    language = Language(["args"]).knowing({"it": value})
    assert language.compile("constants.it").value({}) == value
    others = language.compile("'constants.it' + args.constants.it + args.?constants.it.value()")
    assert others.value({"args": {"constants": {"it": "!"}}}) == "constants.it!!"


def test_a_misspelt_constant_is_a_mistake():
    text = POLICY.replace("> constants.most", "> constants.moast")
    with pytest.raises(PolicyError, match="no constant 'moast'; there are: most"):
        load([Source("shop.yaml", text.encode())])
