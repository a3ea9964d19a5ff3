"""What every format gives, and what it must be able to do."""

import contextlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import msgspec
from msgspec import Raw

from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Bounds
from checkvalve.core.ids import new_token
from checkvalve.core.values import compact
from checkvalve.wire.jsontext import parse_json

_SURROGATE = re.compile(rb"\\u(?=[dD])")

Role = Literal["system", "user", "model", "result"]


@dataclass
class Proposal:
    id: str  # empty where the provider gives none
    name: str
    given: Any  # the arguments, as data or as JSON text
    other_id: str = ""  # the id of its item, or its signature

    @cached_property
    def args(self) -> dict[str, Any] | None:
        """None unless they are a JSON object with exactly one meaning."""
        value = self.given or {}
        with contextlib.suppress(Unreadable):
            value = parse_json(value, Bounds().depth) if isinstance(value, str) else value
        return value if isinstance(value, dict) else None


@dataclass
class Entry:
    """One message, or one tool's result."""

    role: Role
    content: Any
    at: int = -1  # the index of its message in the request's list
    proposals: list[Proposal] = field(default_factory=list)
    id: str = ""  # the provider's id of a model's message, or of the proposal that a result answers
    tool: str = ""  # of a result, where the format says it
    is_error: bool = False  # likewise

    @cached_property
    def text(self) -> str:
        return text_of(self.content)


@dataclass
class Transcript:
    entries: list[Entry]
    previous: str = ""  # the reply that this goes on from, if the provider keeps the history
    thread: str = ""  # the provider's or the client's name for the conversation
    is_partial: bool = False  # the provider keeps the history
    is_background: bool = False  # the reply is fetched by another request

    def __post_init__(self) -> None:
        """Some formats split one reply into several messages."""
        merged: list[Entry] = []
        for entry in self.entries:
            if entry.role == "model" and merged and (last := merged[-1]).role == "model":
                last.content, last.id = [last.content, entry.content], entry.id or last.id
                last.proposals += entry.proposals
            else:
                merged.append(entry)
        self.entries = merged

    @cached_property
    def news(self) -> list[Entry]:
        """What has been added since the model last spoke."""
        spoke = [at for at, entry in enumerate(self.entries, 1) if entry.role == "model"]
        return self.entries[max(spoke, default=0) :]


class Reader(ABC):
    """Puts one reply together. A proposal is listed as soon as a client could act on it."""

    def __init__(self) -> None:
        self.id = ""  # by which a later request may name this reply
        self.item_ids: list[str] = []  # or its parts
        self.pieces: list[str] = []
        self.proposals: list[Proposal] = []
        self.is_finished = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @abstractmethod
    def whole(self, reply: Any) -> None: ...

    @abstractmethod
    def event(self, event: Any) -> None:
        """One event of a stream."""


class Format(ABC):
    """Its methods and its reader's take the shapes on trust. Call them within `reading`."""

    name: str
    endings: tuple[str, ...]  # of the paths that take it
    history: str  # the request's field that lists the messages
    reader: type[Reader]

    @abstractmethod
    def transcript(self, body: Any) -> Transcript: ...

    @abstractmethod
    def with_note(self, message: Raw, note: str) -> list[Any]:
        """The messages that take this one's place, so that the note follows it."""

    def messages(self, listed: Raw) -> list[Raw]:
        return msgspec.json.decode(listed, type=list[Raw])

    def with_notes(self, body: bytes, notes: Sequence[tuple[int, str]]) -> bytes:
        """Each note follows the message at its index. Every other value keeps its bytes."""

        def add(messages: list[Any]) -> list[Any]:
            for at, note in sorted(notes, reverse=True):
                messages[at : at + 1] = self.with_note(messages[at], note)
            return messages

        return self.with_messages(body, add)

    def with_messages(self, body: bytes, change: Callable[[list[Raw]], list[Any]]) -> bytes:
        # Clients that cut a text in two send half a surrogate pair, which msgspec refuses.
        disguise = b"\\u0000" + new_token().encode()
        valid = _SURROGATE.sub(lambda _: disguise, body)
        found = fields(Raw(valid))
        messages = change(self.messages(found.get(self.history, Raw(b"[]"))))
        return msgspec.json.encode(found | {self.history: messages}).replace(disguise, b"\\u")


def fields(data: Raw) -> dict[str, Raw]:
    return msgspec.json.decode(data, type=dict[str, Raw])


def changed(data: Raw, name: str, change: Callable[[Raw], Any]) -> Raw:
    """The JSON object, with one field changed."""
    found = fields(data)
    return Raw(msgspec.json.encode(found | {name: change(found[name])}))


def text_of(content: Any) -> str:
    """Of a text, or of a list of parts. Images, files and reasoning have none."""
    if isinstance(content, list):
        return "\n".join(filter(None, map(text_of, content)))
    if isinstance(content, dict):
        content = None if content.get("thought") else content.get("text")
    return content if isinstance(content, str) else ""


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else compact(value)


def word(value: Any) -> str:
    """For an id or a name, which may be missing."""
    if not isinstance(value, str | None):
        raise TypeError("an id or a name is no text")
    return value or ""


def listed(value: Any) -> list[Any]:
    if not isinstance(value, list | None):
        raise TypeError("a list was expected")
    return value or []


@contextlib.contextmanager
def reading(form: Format, what: str) -> Iterator[None]:
    """Turns a shape that the format does not have into Unreadable. It quotes none of the text."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else "a field has the wrong type"
        raise Unreadable(f"The {what} does not have the shape of {form.name}: {cause}.") from None
