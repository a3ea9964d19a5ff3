"""Finds the requests of an action that an earlier action always takes first."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from checkvalve.core.call import Operation
from checkvalve.policy.model import Action, Api
from checkvalve.policy.routes import PARAMETER, PROTOCOLS, Pattern, Router

T = TypeVar("T")

# No pattern spells this out, so only a parameter or a wildcard can match it.
_ANYTHING = "\0"
_LENGTHS = (0, 1, 2, 3, 64)


def covering(router: Router[T], pattern: Pattern) -> list[T]:
    """The targets that match every request that the pattern does."""
    first, *others = ([target for target, _ in found] for found in _probes(router.find, pattern))
    return [t for t in first if all(any(t is o for o in other) for other in others)]


def _probes(
    find: Callable[..., list[tuple[T, dict[str, str]]]], pattern: Pattern
) -> Iterator[list[tuple[T, dict[str, str]]]]:
    if pattern.method in PROTOCOLS:
        for length in _LENGTHS:
            name = pattern.segments[0].replace("?", _ANYTHING).replace("*", _ANYTHING * length)
            if name:
                yield find("", None, Operation(pattern.method, name, "write", None))
        return
    rest = pattern.rest_at
    for star in (_ANYTHING, "") if "*" in "".join(pattern.segments) else ("",):
        parts = [
            PARAMETER.sub(_ANYTHING, segment).replace("*", star) or _ANYTHING
            for segment in pattern.segments
        ]
        if rest is None:
            yield find(pattern.method, tuple(parts))
            continue
        for length in _LENGTHS:
            yield find(pattern.method, (*parts[:rest], *[_ANYTHING] * length, *parts[rest + 1 :]))


def hidden_requests(api: Api) -> Iterator[tuple[Action, int, Action]]:
    """An action, the index of one of its requests, and the earlier action that takes it."""
    order = {name: number for number, name in enumerate(api.actions)}
    for action in api.actions.values():
        for index, pattern in enumerate(action.patterns):
            for other in covering(api.action_router, pattern):
                if order[other.name] < order[action.name] and _always_first(other, action):
                    yield action, index, other
                    break


def _always_first(earlier: Action, later: Action) -> bool:
    if earlier.when is None or earlier.when.source == "true":
        return True
    # The same words can mean two things if they name the path, the action or typed text.
    is_same = later.when is not None and later.when.source == earlier.when.source
    schemas = [action.validator and action.validator.schema for action in (earlier, later)]
    return is_same and not earlier.when.reads.keys() & {"path", "call"} and schemas[0] == schemas[1]
