"""What each format's editor must be able to do."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from checkvalve.core.errors import Unreadable
from checkvalve.core.values import compact
from checkvalve.wire.transcripts.base import Proposal

# For each of a reply's calls, the text that takes its place. It is empty for one that stays.
Refusals = Sequence[str]


class Editor(ABC):
    """For one reply. It takes the shapes on trust, so call it within `reading`.

    The *tail* of a stream is its events from the first that has a part of a call. A whole reply and
    the events of a tail are edited in place. Each proposal has its arguments as JSON text.
    """

    names_events = False  # a stream's events have their type as their name too
    has_spoken = False  # `keep_alive` has added to the reply, so that the tail must be edited

    @abstractmethod
    def calls(self, reply: Any) -> list[Proposal]: ...

    @abstractmethod
    def edit(self, reply: Any, refusals: Refusals) -> None: ...

    @abstractmethod
    def begins_tail(self, event: Any) -> bool:
        """Is given each event in turn, until it says yes."""

    @abstractmethod
    def calls_in_tail(self, tail: list[Any]) -> list[Proposal]: ...

    @abstractmethod
    def edit_tail(self, tail: list[Any], refusals: Refusals) -> list[Any]: ...

    @abstractmethod
    def empty_event(self) -> Any:
        """One that adds nothing to the reply, and shows that the stream is alive."""

    def keep_alive(self, waited: float) -> list[Any]:
        """The events to send once the tail has been kept for so many seconds."""
        return [self.empty_event()]

    def error_event(self, code: str, text: str) -> Any:
        return {"error": {"type": "invalid_request_error", "code": code, "message": text}}

    def is_error(self, event: Any) -> bool:
        return bool(event.get("error")) or event.get("type") in ("error", "response.failed")


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Unreadable(otherwise)


def require_end(has_ended: object) -> None:
    require(has_ended, "It ended before its tool calls were complete.")


def as_json(given: Any) -> str:
    """Of arguments that the format has as text. Some servers send them as data all the same."""
    return given or "{}" if isinstance(given, str | None) else compact(given)


def paragraphs(refusals: Refusals, *, follows_text: bool) -> str:
    return "\n\n" * follows_text + "\n\n".join(filter(None, refusals))
