"""Drafts an allow-list from the hosts that agents called and no policy named."""

import contextlib
import json
from collections.abc import Callable, Collection, Iterator

from checkvalve.authoring.draft.naming import unused
from checkvalve.core.address import BaseUrl
from checkvalve.core.verdicts import Verdict
from checkvalve.eventlog.events import UNKNOWN_HOST, CallEvent, from_json
from checkvalve.history.source import Log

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
    def __init__(self) -> None:
        self._passed: dict[BaseUrl, bool] = {}  # whether any call to it did

    @property
    def allowed(self) -> list[str]:
        return sorted({url.origin for url, has_passed in self._passed.items() if has_passed})

    def read(self, log: Log, run: str | None, since: float | None) -> Iterator[CallEvent]:
        """The log's calls. The hosts are noted on the way, as a long log is slow to read."""
        for event in map(from_json, log.export(None, since)):
            if run and not f"{event.run}.".startswith(f"{run}."):
                continue
            if isinstance(event, CallEvent):
                yield event
            elif event.kind == UNKNOWN_HOST:
                self._add(event.host or "", event.verdict == Verdict.ALLOWED)

    def _add(self, host: str, has_passed: bool) -> None:
        if "*" not in host:  # in a policy it would be a wildcard
            with contextlib.suppress(ValueError):
                url = BaseUrl.parse(host)
                self._passed[url] = has_passed or self._passed.get(url, False)

    def keep(self, is_wanted: Callable[[BaseUrl], bool]) -> None:
        self._passed = {url: passed for url, passed in self._passed.items() if is_wanted(url)}

    def allow_list(self, taken: Collection[str]) -> dict[str, bytes]:
        """A policy's files, under a name that is not taken. A blocked host is only a comment."""
        if not (allowed := self.allowed):
            return {}
        blocked = sorted({url.origin for url in self._passed} - set(allowed))
        lines = [f"  - {json.dumps(origin)}" for origin in allowed]
        lines += [f"  # - {json.dumps(origin)}  # was blocked" for origin in blocked]
        api = unused("allowed-hosts", taken)
        policy = _POLICY.format(api=api, hosts="\n".join(lines))
        return {f"{api}.yaml": policy.encode(), f"{api}.test.yaml": _TESTS.encode()}
