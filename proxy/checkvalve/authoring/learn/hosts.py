"""Drafts an allow-list from the hosts that agents called and no policy named."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from checkvalve.core.address import BaseUrl
from checkvalve.core.verdicts import Verdict
from checkvalve.eventlog.events import UNKNOWN_HOST, CallEvent, from_json

API = "allowed-hosts"

_POLICY = """\
# The hosts that agents called, and that no policy named. Take out those that they do not need, and
# serve this beside your other policies with `--unknown-hosts block`.
# Calls to a host on this list are decrypted and logged, so they must be HTTP.
version: 1
api: {api}
upstream:
{hosts}

unmatched: {{read: allow, write: allow}}
breaker: false  # one host's outage says nothing about the others

rules:
  - block: size(secrets()) > 0
    reason: "The call carries a secret: ${{secrets().join(', ')}}."
"""
_TESTS = """\
tests:
  an ordinary call passes:
    - {call: GET /}

  a call that carries a secret is blocked:
    - {call: POST /, args: {text: the card is 4242 4242 4242 4242}, expect: blocked}
"""


class Hosts:
    def __init__(self, run: str | None = None) -> None:
        self._run = run
        self.passed: set[BaseUrl] = set()
        self.blocked: set[BaseUrl] = set()

    def calls_among(self, events: Iterable[Any]) -> Iterator[CallEvent]:
        """Notes the hosts on the way, so that the log is read once."""
        for event in map(from_json, events):
            if isinstance(event, CallEvent):
                yield event
            elif event.kind == UNKNOWN_HOST and self._is_wanted(event.run or ""):
                self._add(event.host or "", event.verdict)

    def _is_wanted(self, run: str) -> bool:
        return not self._run or f"{run}.".startswith(f"{self._run}.")

    def _add(self, host: str, verdict: str | None) -> None:
        try:
            url = BaseUrl.parse(host)
        except ValueError:
            return
        if "*" not in host:  # from an agent, it is no wildcard to allow
            (self.passed if verdict == Verdict.ALLOWED else self.blocked).add(url)


def allow_list(passed: Iterable[BaseUrl], blocked: Iterable[BaseUrl]) -> dict[str, bytes]:
    """The files of a policy. A host that was blocked is only offered, in a comment."""
    allowed = sorted({url.origin for url in passed})
    lines = [f"  - {json.dumps(origin)}" for origin in allowed]
    refused = sorted({url.origin for url in blocked} - set(allowed))
    lines += [f"  # - {json.dumps(origin)}  # was blocked" for origin in refused]
    policy = _POLICY.format(api=API, hosts="\n".join(lines))
    return {f"{API}.yaml": policy.encode(), f"{API}.test.yaml": _TESTS.encode()}
