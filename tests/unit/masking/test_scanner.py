import base64
import json
from urllib.parse import quote, quote_plus

import pytest

from checkvalve.masking.formats import FORMATS
from checkvalve.masking.masker import Masker
from checkvalve.masking.scanner import Scanner, secret_parts
from tests.support.made_up import KEYS

OWN = "correct/horse+battery"
STRIPE = KEYS["stripe-key"]


def b64(text):
    return base64.b64encode(text.encode()).decode()


SPELLINGS = {
    "alone": lambda key: key,
    "in a sentence": lambda key: f"Voilà, use {key}.",
    "in JSON text": lambda key: json.dumps({"note": f"one\n{key}\ntwo"}),
    "in a URL": lambda key: f"https://a.example/?q={quote(f'is {key}', safe='')}&b=1",
    "in a form": lambda key: f"q={quote_plus(f'is {key}')}",
    "every byte escaped": lambda key: "".join(f"%{byte:02x}" for byte in key.encode()),
    "escaped twice": lambda key: quote(quote(f"is {key}", safe=""), safe=""),
    "base64": b64,
    "base64 after one byte": lambda key: b64(f" {key} more"),
    "base64 after two bytes": lambda key: b64(f"a={key}\n"),
    "base64 in a path": lambda key: "/ab/" + base64.urlsafe_b64encode(key.encode()).decode(),
    "base64 after an odd prefix": lambda key: f"/abc/{b64(key).rstrip('=')}",
    "base64 in lines": lambda key: base64.encodebytes(f"{'-' * 49} {key}".encode()).decode(),
    "base64 in a URL": lambda key: quote(b64(f"???>>> {key}"), safe=""),
    "base64 twice": lambda key: b64(b64(key)),
}


@pytest.fixture(scope="module")
def scanner():
    scanner = Scanner()
    scanner.know([OWN, "short"])
    scanner.is_asked = True
    return scanner


def test_each_format_has_an_example():
    assert KEYS.keys() == FORMATS.keys()


@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
def test_each_kind_is_found_and_masked(scanner, spell):
    for kind, key in {**KEYS, "credential": OWN}.items():
        text = spell(key)
        assert scanner.kinds(text) == [kind], text
        masked = Masker((), scanner).free_text(text)
        assert f"***({kind})" in masked
        assert scanner.kinds(masked) == []
        assert key[-12:] not in masked


@pytest.mark.parametrize(
    "number", ["4242 4242 4242 4242", "5555-5555-5555-4444", "3782 822463 10005", 4111111111111111]
)
def test_cards_as_people_write_them(scanner, number):
    assert scanner.kinds({"a": [number]}) == ["card-number"]
    assert Masker().mask({"a": [number]}) == {
        "a": ["***(card-number)" + str(number).replace(" ", "")[-4:]]
    }


@pytest.mark.parametrize(
    "iban", ["DE12 4242 4242 4242 4242 00", "IT60 X054 4242 4242 4242 4242 456"]
)
def test_a_reviewer_sees_the_whole_of_an_iban(iban):
    assert Scanner().kinds(iban) == []
    assert Masker().mask({"to": iban}) == {"to": iban}


@pytest.mark.parametrize(
    "text",
    [
        "4242424242424241",
        "1712345678901238",  # microseconds, with a good check digit
        "0.4242424242424242",
        "4242424242424242.5",
        "94242424242424242",
        "ord_4242424242424242",
        "42424242-4242-4242-4242-424242424242",
        "1000 4242 4242 4242 4242",
        "task-admin-" + "long-name-" * 6,
        "sk_live_...",
        "-----BEGIN RSA PRIVATE" + " KEY-----",
        "-----BEGIN PUBLIC KEY-----\n" + "A" * 64,
        "x" + KEYS["google-key"],
        "a short one",
        "\ud800 100% + %zz",
    ],
)
def test_what_only_looks_like_one_is_left(scanner, text):
    assert scanner.kinds(text) == []


def test_the_words_around_a_secret_stay_for_the_reviewer(scanner):
    masker = Masker((), scanner)
    assert (
        masker.mask(f"curl {STRIPE} {b64(OWN)}; ls") == "curl ***(stripe-key) ***(credential); ls"
    )
    head, line, *_, end = KEYS["private-key"].split("\n")
    assert "; git push -f; " in masker.mask(f"{head}\n{line}\n; git push -f; {end}")


def test_names_are_masked_and_no_value_is_lost():
    assert list(Masker().mask({STRIPE: 1, STRIPE + "x": 2}).values()) == [1, 2]
    assert STRIPE not in str(Masker().mask({STRIPE: 1})) + str(Masker().headers([(STRIPE, "1")]))
    assert STRIPE not in Masker().target(f"/{STRIPE}?{STRIPE}&a={STRIPE}")


def test_a_secret_is_masked_before_its_text_is_cut():
    assert "sk_" not in Masker().mask(" " * 1990 + STRIPE)


def test_the_secret_parts_of_a_header():
    assert secret_parts(f"Bearer {OWN}") == secret_parts(OWN) == [OWN]
    assert OWN in secret_parts("Basic " + b64(f"ada:{OWN}"))
    assert OWN in secret_parts("Basic " + b64(f"{OWN}:"))
