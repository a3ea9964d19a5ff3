"""A model's reply on its way to the agent, from bytes to its format's editor and back."""

import contextlib
import re
from typing import Any

from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Bounds, Headers, media_type
from checkvalve.core.values import compact
from checkvalve.wire.compression import stream_decoder
from checkvalve.wire.jsontext import parse_json
from checkvalve.wire.transcripts.anthropic import Messages
from checkvalve.wire.transcripts.base import Format, Proposal, reading
from checkvalve.wire.transcripts.chat import Chat
from checkvalve.wire.transcripts.editing.anthropic import MessagesEditor
from checkvalve.wire.transcripts.editing.base import Editor, Refusals, require
from checkvalve.wire.transcripts.editing.chat import ChatEditor
from checkvalve.wire.transcripts.editing.gemini import GeminiEditor
from checkvalve.wire.transcripts.editing.responses import ResponsesEditor
from checkvalve.wire.transcripts.gemini import Gemini
from checkvalve.wire.transcripts.responses import Responses

_EDITORS: dict[type[Format], type[Editor]] = {
    Chat: ChatEditor,
    Responses: ResponsesEditor,
    Messages: MessagesEditor,
    Gemini: GeminiEditor,
}
_BLANK_LINE = re.compile(rb"(?>\r\n|\r|\n){2}")
_FIELDS = (b"data", b"event", b"id", b"retry", b"")
_DONE = b"[DONE]"


class Draft:
    """Use `feed` for each piece, then `calls`, then `rest`. Each raises Unreadable.

    What it gives is not compressed, whatever it was given.
    """

    def __init__(self, form: Format, headers: Headers, bounds: Bounds) -> None:
        self.editor = _EDITORS[type(form)]()
        self.is_stream = media_type(headers) == "text/event-stream"
        self.kept = bytearray()  # all that has come and has not been given on
        self.is_undecodable = False
        self._decode = stream_decoder(headers, bounds.size + 1)
        self._form, self._bounds = form, bounds
        self._reader = form.reader()
        self._read = self._searched = 0  # of `kept`
        self._tail: list[Any] = []
        self._whole: Any = None
        self._is_done = False

    @property
    def text(self) -> str:
        return self._reader.text

    @property
    def is_keeping(self) -> bool:
        return bool(self._tail)

    def keep(self, piece: bytes) -> None:
        """Adds it to `kept`, unread."""
        try:
            self.kept += self._decode(piece)
        except Unreadable:
            self.is_undecodable = True
            raise

    def feed(self, piece: bytes) -> bytes:
        """Gives what may pass at once: the whole events before the first with a tool call."""
        self.keep(piece)
        too_large = f"It is larger than {self._bounds.size} bytes; --max-body raises that."
        require(len(self.kept) <= self._bounds.size, too_large)
        passing = 0
        while self.is_stream and (end := _BLANK_LINE.search(self.kept, self._searched)):
            self._take(end.end())
            passing = passing if self._tail else self._read
        self._searched = max(self._read, len(self.kept) - 3) - passing
        given, self._read = bytes(self.kept[:passing]), self._read - passing
        del self.kept[:passing]
        return given

    def _take(self, end: int) -> None:
        lines = bytes(self.kept[self._read : end]).removeprefix(b"\xef\xbb\xbf").splitlines()
        self._read = self._searched = end
        fields = [line.partition(b":")[::2] for line in lines]
        require(all(name in _FIELDS for name, _ in fields), "It has a line that is no event.")
        data = b"\n".join(value for name, value in fields if name == b"data").strip()
        if data in (b"", _DONE):
            self._is_done |= data == _DONE
            return
        event, editor = self._parsed(data), self.editor
        with reading(self._form, "reply"):
            names = {value.strip().decode() for name, value in fields if name == b"event"}
            is_plain = not editor.names_events or names <= {event.get("type"), "error"}
            require(is_plain, "An event's name is not its type.")
            if self._tail or editor.begins_tail(event):
                require(not self._is_done, "It goes on after its end.")
                self._tail.append(event)
            with contextlib.suppress(TypeError):  # it only supplies the text
                self._reader.event(event)

    def _parsed(self, data: bytes | bytearray) -> Any:
        try:
            return parse_json(data.decode("utf-8-sig"), self._bounds.depth)
        except UnicodeDecodeError:
            raise Unreadable("It is not UTF-8.") from None

    def calls(self) -> list[Proposal]:
        """Once all has come. Of a stream that ends in the provider's error, only that is left."""
        with reading(self._form, "reply"):
            if not self.is_stream:
                self._whole = self._parsed(self.kept)
                if isinstance(self._whole, dict) and self._whole.keys() == {"error"}:
                    return []
                if calls := _named(self.editor.calls(self._whole)):
                    self._reader.whole(self._whole)
                return calls
            self._take(len(self.kept))  # some clients act on an event that lacks its blank line
            if error := next(filter(self.editor.is_error, self._tail), None):
                error = {key: error[key] for key in error if key not in ("choices", "candidates")}
                (error.get("response") or {}).update(output=[])
                self.kept, self._tail = bytearray(self.event(error)), []
            return _named(self.editor.calls_in_tail(self._tail)) if self._tail else []

    def rest(self, refusals: Refusals) -> bytes:
        """With no refusal, these are the bytes that came."""
        if not (any(refusals) or (self._tail and self.editor.has_spoken)):
            return bytes(self.kept)
        with reading(self._form, "reply"):
            if not self.is_stream:
                self.editor.edit(self._whole, refusals)
                return compact(self._whole).encode()
            events = map(self.event, self.editor.edit_tail(self._tail, refusals))
            return b"".join([*events, b"data: [DONE]\n\n" * self._is_done])

    def event(self, event: Any) -> bytes:
        name = f"event: {event.get('type', 'error')}\n" * self.editor.names_events
        return f"{name}data: {compact(event)}\n\n".encode()


def _named(calls: list[Proposal]) -> list[Proposal]:
    require(all(call.name for call in calls), "A tool call has no name.")
    ids = [call.id for call in calls if call.id]
    require(len(ids) == len(set(ids)), "Two tool calls have the same id.")
    return calls
