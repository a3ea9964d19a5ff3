"""Where in a conversation a value was seen, as rules, reviewers and the log know it."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol

from msgspec import Struct

# `relayed` text has the user's role, but a model or the client wrote it.
Speaker = Literal["user", "system", "relayed", "proposal", "result"]
FieldPath = tuple[str | None, ...]  # None is a step into a list


class Place(Struct, frozen=True, omit_defaults=True):
    by: Speaker
    tool: str = ""
    path: FieldPath = ()
    is_part: bool = False  # the field holds more than the value
    is_echo: bool = False  # the model had written the value before, or may have


class Origin(Struct, omit_defaults=True):
    """The answer about one scalar, for one list of sources."""

    value: Any
    sources: list[str]
    came: bool
    places: list[Place] = []
    # Why there may be more places: there are too `many`, a part was `dropped`, there is no
    # `conversation`, or the `value` cannot be looked for.
    gap: str = ""


class Origins(Protocol):
    """One call's questions about its conversation."""

    @property
    def answers(self) -> list[Origin]: ...

    def came_from(self, value: Any, sources: Sequence[str]) -> bool: ...
