"""Looks for a value in a conversation, from its start."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from msgspec import Struct

from checkvalve.core.origins import FieldPath, Origin, Place, Speaker
from checkvalve.policy.origins import sources as named
from checkvalve.policy.origins.matching import Scalar, Wanted, lower, to_trace

MOST_VALUES = 500  # of one call; each costs a pass over the conversation
MOST_PLACES = 12
WRAPPERS = ("result", "output", "content")  # Gemini takes a result only as an object
_BREAKS = re.compile(r"\\[nrt]|[?#&=~]|:(?=\d)")


class Piece(Struct, omit_defaults=True, dict=True):
    """A message has one field, with no path. All text is as `matching.spelt` gives it."""

    by: Speaker
    fields: list[tuple[FieldPath, str]]
    tool: str = ""
    names: str = ""  # of its fields, in which a value can be seen but never counts
    is_cut: bool = False

    @cached_property
    def texts(self) -> list[str]:
        """The model has also written a value that it has put into a URL, a path or a script."""
        texts = [text for _, text in self.fields]
        if self.by == "proposal":
            decoded = [unquote(text) for text in texts]
            split = [_BREAKS.sub(" ", text) for text in decoded]
            texts += [*decoded, *split, *(text.replace("/", " ") for text in split)]
        return list(dict.fromkeys(texts))

    @cached_property
    def text(self) -> str:
        """For a quick look at whether a value can be in it at all."""
        return lower("\n".join([*self.texts, self.names]))


class Conversation(Struct):
    pieces: Sequence[Piece]
    lacks_proposals: bool = False  # so any field may hold what the model wrote
    lacks_results: bool = False

    def places(self, wanted: Wanted) -> Iterator[Place]:
        is_echo = self.lacks_proposals
        for piece in self.pieces:
            if wanted.hint not in piece.text:
                continue
            if piece.by == "result":
                for path, text in piece.fields:
                    if wanted.is_all_of(text):
                        yield Place("result", piece.tool, path, is_echo=is_echo)
                    elif wanted.is_token_of(text):
                        yield Place("result", piece.tool, path, is_part=True)
                if wanted.is_token_of(piece.names):
                    yield Place("result", piece.tool, is_part=True)
            elif any(map(wanted.is_token_of, piece.texts)):
                is_echo |= piece.by == "proposal"
                yield Place(piece.by, piece.tool)


class Tracer:
    """A `core.origins.Origins`. With no conversation, it can only repeat the `earlier` answers."""

    def __init__(self, conversation: Conversation | None, earlier: Sequence[Origin] = ()) -> None:
        self._conversation = conversation
        self._earlier = {_key(origin.value, origin.sources): origin for origin in earlier}
        self._answers: dict[tuple[str, ...], Origin] = {}

    @property
    def answers(self) -> list[Origin]:
        return list(self._answers.values())

    def came_from(self, value: Any, sources: Sequence[str]) -> bool:
        """Goes on after the first miss, so that a reviewer is told of each."""
        came = True
        for scalar in to_trace(value):
            if (key := _key(scalar, sources)) not in self._answers:
                if len(self._answers) >= MOST_VALUES:
                    return False
                self._answers[key] = self._earlier.get(key) or self._trace(scalar, list(sources))
            came &= self._answers[key].came
        return came

    def _trace(self, value: Scalar | None, sources: list[str]) -> Origin:
        if (conversation := self._conversation) is None:
            return Origin(value, sources, False, gap="conversation")
        if value is None:
            return Origin(value, sources, True)
        wanted = Wanted(value)
        if not wanted.hint:
            return Origin(value, sources, False, gap="value")
        places = list(dict.fromkeys(conversation.places(wanted)))
        proof = next((place for place in places if named.counts(place, sources)), None)
        is_cut = conversation.lacks_results or any(piece.is_cut for piece in conversation.pieces)
        gap = "dropped" if is_cut or conversation.lacks_proposals else ""
        if len(places) > MOST_PLACES:
            first = places[: MOST_PLACES - 1]
            places, gap = [*first, *([proof] if proof and proof not in first else ())], "many"
        return Origin(value, sources, proof is not None, places, gap)


def _key(value: Any, sources: Sequence[str]) -> tuple[str, ...]:
    return repr(value), *sources
