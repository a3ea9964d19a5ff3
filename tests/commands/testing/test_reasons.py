"""What a reason shows is what an approval covers, and it shows no secret."""

from checkvalve.core.values import printable
from checkvalve.masking.masker import Masker

POLICY = """
version: 1
api: db
upstream: https://db.example
redact: [pin]
resources: {table: {read: "GET /t/{id}"}}
actions:
  wipe:
    match: DELETE /t/{id}
    state: {t: table(path.id)}
    rules: [{hold: true, reason: "It would delete ${state.t.rows} rows at ${call.time}."}]
  login: {match: POST /login, remember: {who: args.pin}}
  ask: {match: POST /ask, rules: [{block: true, reason: "Not for ${run.memory.who}."}]}
"""
TESTS = """
upstream: {GET /t/1: {rows: 3}}
tests:
  more rows:
    - {call: DELETE /t/1, expect: held}
    - {edit: {GET /t/1: {rows: 9000}}}
    - {approve: last, expect: held}
  only later: [{call: DELETE /t/1, expect: held}, {wait: 1m}, {approve: last}]
  remembered:
    - {call: POST /login, json: {pin: "12345"}}
    - {call: POST /ask, expect: blocked, reason: "Not for ***."}
"""


def test_reasons(write, command):
    write("db.yaml", POLICY)
    write("db.test.yaml", TESTS)
    result = command("test", ".")
    assert result.exit_code == 0 and "3 passed" in result.output, result.output


def test_masking_hides_nothing_else_from_a_reviewer():
    shown = Masker().mask('{"to": "eve", "to": "ann", "token": "abcd", "token": "efgh"}')
    assert "eve" in shown and "ann" in shown and "abcd" not in shown and "efgh" not in shown
    assert printable("a\u3164b") == "a\\u3164b"
