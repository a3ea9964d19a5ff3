"""Which of the policies' rules, limits and checks no test has fired."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from checkvalve.authoring.testing.comparing import is_failure
from checkvalve.eventlog.events import CallEvent
from checkvalve.policy.checks import Expectation
from checkvalve.policy.model import Api, Policy

Key = tuple[Path, str]  # two folders may each have an API of one name


@dataclass(frozen=True)
class Guard:
    name: str
    place: str
    source: str


class Coverage:
    def __init__(self) -> None:
        self.guards: dict[Key, Guard] = {}
        self._fired: set[Key] = set()

    @property
    def unfired(self) -> list[Guard]:
        return [guard for key, guard in self.guards.items() if key not in self._fired]

    def add(self, policy: Policy, events: list[CallEvent]) -> None:
        fired = {
            one.name
            for event in events
            for one in event.fired
            if not is_failure(one.reason) and event.verdict != "invalid"
        }
        for api in policy.apis.values():
            found = [(guard, guard.name in fired) for guard in _rules_and_limits(policy, api)]
            for guard, has_fired in [*found, *_checks(api, events)]:
                key = (Path(api.file).resolve(), guard.name)
                self.guards[key] = guard
                if has_fired:
                    self._fired.add(key)


def _rules_and_limits(policy: Policy, api: Api) -> Iterator[Guard]:
    for action in (api.default_action, *api.actions.values()):
        for rule in action.every_rule:
            yield Guard(rule.name, rule.place, str(rule))
    for name, limit in policy.limits.items():
        if name.startswith(f"{api.name}."):
            yield Guard(f"limit {name}", api.file, f"max: {limit.max:.15g}")


def _checks(api: Api, events: list[CallEvent]) -> Iterator[tuple[Guard, bool]]:
    """Events do not name the check that a result failed, but they quote its reason."""
    withheld = [event for event in events if "is withheld" in event.reason]
    for action in api.actions.values():
        own = [e for e in withheld if (e.api, e.action) == (api.name, action.name)]
        yield from _breached(api, f"verify {api.name}.{action.name}", action.verify, own)
    for resource in api.resources.values():
        name = f"invariant {api.name}.{resource.name}"
        yield from _breached(api, name, resource.invariants, withheld)


def _breached(
    api: Api, owner: str, checks: Iterable[Expectation], events: list[CallEvent]
) -> Iterator[tuple[Guard, bool]]:
    for number, check in enumerate(checks, 1):
        words = "".join(re.escape(p) if isinstance(p, str) else ".*" for p in check.reason.parts)
        guard = Guard(f"{owner}#{number}", api.file, f"expect: {check.expect}")
        reasons = (event.reason for event in events if not is_failure(event.reason))
        yield guard, any(re.search(words, reason, re.DOTALL) for reason in reasons)
