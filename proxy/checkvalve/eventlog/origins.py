"""Where each value was seen, as it may be logged or shown; and a replay's answers from that."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from checkvalve.core.origins import Origin, Place
from checkvalve.eventlog.events import LoggedLink
from checkvalve.eventlog.lost import NotRecorded
from checkvalve.masking.masker import MASK
from checkvalve.policy.origins.matching import to_trace
from checkvalve.policy.origins.sources import counts
from checkvalve.policy.redactor import Redactor

_LONGEST_NAME = 80


def redacted(origins: Iterable[Origin], redactor: Redactor) -> list[Origin]:
    if not (origins := list(origins)):
        return []
    secrets = "\n".join(redactor.secrets()).lower()

    def value(given: object) -> object:
        return MASK if given and str(given).lower() in secrets else redactor.computed(given)

    def name(given: str) -> str:
        text = str(redactor.computed(given))
        return f"{text[:_LONGEST_NAME]}{MASK}" if len(text) > _LONGEST_NAME else text

    def place(given: Place) -> Place:
        path = tuple(step and name(step) for step in given.path)
        return replace(given, tool=name(given.tool), path=path)

    return [
        replace(
            each,
            value=value(each.value),
            sources=redactor.computed(each.sources),
            places=list(map(place, each.places)),
        )
        for each in origins
    ]


class RecordedOrigins:
    """A `core.origins.Origins`. Raises NotRecorded for a value that no rule asked about then."""

    def __init__(self, answers: list[Origin], link: LoggedLink | None) -> None:
        self.answers, self._link = answers, link

    def came_from(self, value: Any, sources: Sequence[str]) -> bool:
        if self._link and not (self._link.turn or self._link.among):
            return False  # it had no conversation
        came = [self._came(scalar, list(sources)) for scalar in to_trace(value)]
        if False not in came and None in came:
            raise NotRecorded("where a value came from")
        return all(came)

    def _came(self, value: Any, sources: list[str]) -> bool | None:
        found = [each for each in self.answers if repr(each.value) == repr(value)]
        if same := [each for each in found if each.sources == sources]:
            return same[0].came
        if self._link and self._link.among:  # only one of its conversations is in the log
            return None
        if value is None and self.answers:
            return self.answers[0].gap != "conversation"
        places = [place for each in found for place in each.places]
        if any(counts(place, sources) for place in places):
            return True
        is_masked = any(MASK in str((place.tool, place.path)) for place in places)
        return None if not found or is_masked or found[0].gap == "many" else False
