"""Against a server that really executes GraphQL."""

import hashlib
import json

import graphql
import pytest
from aiohttp import web

from tests.support.proxy import call_id, verdict

POLICY = """
holds: {wait: 0s}
resources:
  account:
    read: graphql account
    args: {number: "{number}"}
    watch: [balance]
    fields: [owner.name]
actions:
  wipe: {match: graphql wipe*, rules: [{block: true, reason: No wiping.}]}
  pay:
    match: graphql pay
    state: {from: account(args.input.account)}
    rules:
      - {require: state.from != null, reason: No such account.}
      - {block: args.input.amount > state.from.balance, reason: "${state.from.owner.name} lacks"}
      - {hold: args.input.amount == 77}
  note: {match: graphql note}
  open: {match: graphql open, dedupe: {key: [args.title]}}
  search: {match: POST /search}
"""
SCHEMA = graphql.build_schema("""
type Owner { name: String }
type Account { balance: Int, owner: Owner }
input Payment { account: Int!, amount: Int! }
type Query { account(number: Int!): Account }
type Mutation { pay(input: Payment!): Int, note(text: String): Int, open(title: String): Int
  wipe: Int, other: Int }
""")
PAY = "mutation($a: Int = 1000) { pay(input: {account: 1, amount: $a}) }"


@pytest.fixture
def bank(api):
    accounts = {n: {"balance": 100, "owner": {"name": "Ada"}} for n in (1, 2)}
    effects = []

    def mutate(info, **args):
        effects.append(info.field_name)
        if "input" in args:
            accounts[args["input"]["account"]]["balance"] -= args["input"]["amount"]
        return len(effects)

    root = dict.fromkeys(SCHEMA.mutation_type.fields, mutate)
    root["account"] = lambda info, number: accounts.get(number)

    def execute(entry):
        result = graphql.graphql_sync(
            SCHEMA, entry["query"], root, None, entry.get("variables"), entry.get("operationName")
        ).formatted
        return result if result["data"] else {"errors": result["errors"]}

    async def answer(request):
        body = await request.json() if request.method == "POST" else request.query
        return web.json_response(
            list(map(execute, body)) if isinstance(body, list) else execute(body)
        )

    api.handlers["/graphql"] = answer
    return accounts, effects


def ask(agent, query, **more):
    return agent.post("/graphql", json={"query": query, **more})


def reason(response):
    body = response.json()
    return (body[0] if isinstance(body, list) else body)["errors"][0]["message"]


def test_a_forbidden_mutation_cannot_hide(api, agent):
    wipe = "mutation { wipe }"
    attempts = [
        ask(agent, "mutation { note: wipe }"),
        ask(
            agent,
            "mutation { note ...A } fragment A on Mutation { ... { ...B } } "
            " fragment B on Mutation { wipe }",
        ),
        ask(agent, "mutation { note, wipe @skip(if: true) }"),
        ask(agent, "query A { __typename } mutation B { wipe }", operationName="B"),
        agent.post("/graphql", json=[{"query": "mutation { note }"}, {"query": wipe}]),
        agent.get("/graphql", params={"query": wipe}),
        agent.post("/graphql", params={"query": wipe}),
        agent.post("/graphql", data={"query": wipe}),
        agent.post("/graphql", content=wipe, headers={"Content-Type": "application/graphql"}),
        agent.post("/graphql", files={"operations": (None, json.dumps({"query": wipe}))}),
        agent.post("/api//GraphQL/", json={"query": wipe}),
        agent.post("/search", json={"query": wipe}),
    ]
    for number, response in enumerate(attempts):
        assert (response.status_code, "No wiping." in reason(response)) == (403, True), number
    assert (len(attempts[4].json()), api.requests) == (2, [])


def test_queries_pass_and_only_the_chosen_operation_counts(agent, bank):
    query = "query A { account(number: 1) { balance } } mutation B { wipe }"
    replies = [ask(agent, query, operationName="A") for _ in "ab"]
    assert [(verdict(r), r.json()) for r in replies] == [
        ("allowed", {"data": {"account": {"balance": 100}}})
    ] * 2
    assert verdict(agent.post("/search", json={"query": "red shoes"})) == "allowed"
    assert "no action for graphql other" in reason(ask(agent, "mutation { note other }"))


def test_rules_see_variables_their_defaults_and_fresh_state(agent, bank):
    assert "Ada lacks" in reason(ask(agent, PAY))
    assert "Ada lacks" in reason(ask(agent, PAY, variables='{"a": 101}'))
    assert "No such account" in reason(ask(agent, PAY.replace("account: 1", "account: 9")))
    assert (ask(agent, PAY, variables={"a": 5}).json(), bank[1]) == ({"data": {"pay": 1}}, ["pay"])


def test_spelling_does_not_make_a_mutation_different(agent, bank):
    ask(agent, PAY, variables={"a": 5})
    again = ask(agent, "mutation Retry {\n  pay(input: {amount: 5, account: 1})  # again\n}")
    assert (verdict(again), again.json(), bank[1]) == ("replayed", {"data": {"pay": 1}}, ["pay"])


def test_each_of_several_mutations_is_judged_on_its_own_state(agent, proxy, bank):
    def pay(*payments):
        fields = [
            f"p{n}: pay(input: {{account: {a}, amount: {b}}})" for n, (a, b) in enumerate(payments)
        ]
        return ask(agent, f"mutation {{ {' '.join(fields)} }}")

    assert verdict(pay((1, 5), (2, 500))) == "blocked"
    assert "two writes to account(1)" in reason(pay((1, 60), (1, 50)))
    held = pay((1, 5), (2, 77))
    assert (held.status_code, bank[1]) == (428, [])
    assert proxy.decide("approve", call_id(held))["state"] == "applied"
    assert [account["balance"] for account in bank[0].values()] == [95, 23]


def test_an_intent_is_known_inside_a_larger_request(agent, bank):
    ask(agent, 'mutation { note open(title: "a") }')
    assert verdict(ask(agent, 'mutation { x: open(title: "b") y: open(title: "a") }')) == "mismatch"
    assert verdict(ask(agent, "mutation { x: note y: note }")) == "invalid"
    assert bank[1] == ["note", "open"]


def test_a_query_gives_a_belief(agent, bank):
    ask(agent, "{ __typename mine: account(number: 1) { balance } }")
    bank[0][1]["balance"] = 90
    ask(agent, "{ account(number: 1) { owner { name } } }", id=None)  # shows it no new balance
    stale = ask(agent, PAY, variables={"a": 5})
    assert (stale.status_code, "balance was 100 and is now 90" in reason(stale)) == (412, True)


def test_a_persisted_query_that_cannot_be_read_is_an_unmatched_write(api, agent, bank):
    query = "{ account(number: 1) { balance } }"

    def persisted(digest):
        return {"persistedQuery": {"version": 1, "sha256Hash": digest}}

    for response in (
        agent.post("/graphql", json={"extensions": persisted("ab")}),
        agent.get("/graphql", params={"extensions": json.dumps(persisted("cd"))}),
        ask(agent, query, extensions=persisted("ef")),
        ask(agent, query, documentId="7"),
    ):
        assert (verdict(response), "persisted" in reason(response)) == ("held", True)
    assert api.requests == []
    own = persisted(hashlib.sha256(query.encode()).hexdigest())
    assert verdict(ask(agent, query, extensions=own)) == "allowed"


def test_malformed_requests_are_invalid_in_graphqls_shape(api, agent):
    bomb = "".join(
        f"fragment F{n} on Q {{ a {{ ...F{n + 1} }} b {{ ...F{n + 1} }} }}" for n in range(40)
    )
    for response in (
        ask(agent, "mutation {"),
        ask(agent, 5),
        ask(agent, "{ a } { b }"),
        ask(agent, "query A { a } mutation A { wipe }", operationName="A"),
        ask(agent, "{ a }", operationName="B"),
        ask(agent, "{ ...A } fragment A on Q { ...A }"),
        ask(agent, "mutation { note(text: 1, text: 2) }"),
        ask(agent, "{ a }", Query="mutation { wipe }"),
        ask(agent, "{ a " * 2000 + "}" * 2000),
        ask(agent, "{ ...F0 } fragment F40 on Q { a }" + bomb),
        agent.post("/graphql?query={a}", json={"query": "mutation { note }"}),
        agent.post("/graphql", json=[]),
        agent.post("/graphql", content=b"{", headers={"Content-Type": "application/json"}),
    ):
        assert (verdict(response), "not sent" in reason(response)) == ("invalid", True)
    assert api.requests == []


@pytest.mark.parametrize(
    ("reply", "again"),
    [
        ({"errors": [{}]}, "allowed"),
        ({"errors": [{}], "data": None}, "unknown"),
        ({"errors": [{}], "data": {"note": None}}, "unknown"),
        ({"errors": [{}], "data": {"note": 1}}, "replayed"),
    ],
)
def test_what_errors_prove(api, agent, reply, again):
    async def answer(request):
        return web.json_response(reply)

    api.handlers["/graphql"] = answer
    assert [verdict(ask(agent, "mutation { note }")) for _ in "ab"][1] == again


def test_mutations_that_differ_only_by_a_file_or_a_condition_are_both_sent(api, agent):
    operations = (None, json.dumps({"query": "mutation { note }"}))
    for content in (b"a", b"b", b"b"):
        agent.post("/graphql", files={"operations": operations, "0": ("f", content)})
    for go in (False, True):
        ask(
            agent,
            "mutation($go: Boolean!) { ... @include(if: $go) { note } }",
            variables={"go": go},
        )
    assert len(api.effects) == 4
