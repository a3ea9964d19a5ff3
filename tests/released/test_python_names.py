"""The Python names that programs may use, with the types that they take and give."""

import dataclasses
import inspect
import pkgutil

import pytest

import checkvalve
from checkvalve.core.call import Call
from checkvalve.core.http import Headers, Request
from checkvalve.core.ids import digest
from checkvalve.core.spine import Machine
from checkvalve.core.values import canonical
from checkvalve.core.verdicts import Facts, Verdict
from checkvalve.policy.decide import decide
from checkvalve.policy.loader import load
from checkvalve.policy.sources import Source

PARAMETERS = {
    "cli:main": "",
    "policy.loader:load": "sources upstreams environ shadow",
    "policy.sources:Source": "file content",
    "policy.sources:read_sources": "paths pack_names",
    "policy.decide:decide": "policy call facts",
    "policy.model:Policy": "apis hash secret_variables limits workflows",
    "core.call:Call": "id time agent api request method path base run identity action effect "
    "operation needs_no_action inputs run_facts shadow misfit fingerprint sent_at other_readings",
    "core.call:Operation": "protocol name effect args slot label plumbing",
    "core.http:Request": "method origin target headers body",
    "core.spine:Machine": "workflow key state entered_at flow visits history overdue",
    "core.spine:Share": "counter limit per amount reading",
    "core.spine:Step": "machine transition reading",
    "core.verdicts:Facts": "now state other_states fetched beliefs when_held machines used "
    "blind_writes unapproved_model",
    "core.verdicts:Decision": "verdict reason findings fired scopes shares machines steps "
    "overruled needs_more intents",
    "core.verdicts:Ref": "api resource params values",
    "core.verdicts:Belief": "watched read_at call",
    "core.verdicts:Finding": "id reason reviewers approvals",
    "core.verdicts:Fired": "name verdict reason source shadow",
}
METHODS = {
    "admin_client:AdminClient": "attached find get lent_token lines post",
    "home:Home": "admin_token announce create lock secret_key servers write",
}


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameters_keep_their_names_and_places_and_new_ones_are_optional(name):
    released = PARAMETERS[name].split()
    now = inspect.signature(pkgutil.resolve_name(f"checkvalve.{name}")).parameters
    assert list(now)[: len(released)] == released
    assert all(added.default is not added.empty for added in list(now.values())[len(released) :])


@pytest.mark.parametrize("name", METHODS)
def test_methods_stay(name):
    assert set(METHODS[name].split()) <= set(dir(pkgutil.resolve_name(f"checkvalve.{name}")))


def test_verdicts_and_the_version():
    released = "allowed replayed blocked denied frozen invalid mismatch stale held unavailable"
    assert all(Verdict[word.upper()] == word for word in f"{released} unknown unverified".split())
    assert checkvalve.__version__[0].isdigit()


def test_a_program_loads_a_policy_and_decides():
    text = b"""
    version: 1
    api: shop
    upstream: https://shop.test
    actions: {pay: {match: POST /pay, rules: [{hold: args.n > 1, reason: "Pay ${args.n}?"}]}}
    workflows:
      order: {key: args.n, initial: new, transitions: [{action: pay, from: new, to: paid}]}
    """
    policy, request = load([Source("shop.yaml", text)]), Request("POST", "", "/pay", Headers())
    call = Call("c", 0, "agent", "shop", request, "POST", "/pay", "", action="pay")
    call.inputs = {"args": {"n": 2}}
    assert decide(policy, call, Facts(0)).needs_more
    facts = Facts(0, machines={("order", "2"): Machine("order", "2", "new")})
    decision = decide(policy, call, facts)
    assert (decision.verdict, decision.reason) == (Verdict.HELD, "Pay 2?")
    # A stored approval names the finding, so its id is part of the store's format.
    assert dataclasses.astuple(decision.findings[0]) == (
        "10b88d0e4c4c730715a54a68e045e7c0e92ab94e",
        "Pay 2?",
        (),
        1,
    )


def test_the_bytes_that_fingerprints_rest_on():
    value = {"b": [1.5, 1e100, 2**70, True, None], "a": "é😀\ud800\n"}
    assert (
        canonical(value)
        == r'{"a":"\u00e9\ud83d\ude00\ud800\n","b":[1.5,1e+100,1180591620717411303424,true,null]}'
    )
    assert digest(value, "x", 1) == "47746350266eacf3dd2fa041c55fb9e1d037b50e"
