"""From the bytes of a model's reply, whole or streamed, to its format's reader."""

from checkvalve.core.http import Bounds, Headers, media_type
from checkvalve.wire.compression import stream_decoder, too_large
from checkvalve.wire.jsontext import parse_json
from checkvalve.wire.protocols.sse import EventReader
from checkvalve.wire.transcripts.base import Format, reading


class Incoming:
    """Every method raises Unreadable."""

    def __init__(self, form: Format, headers: Headers, bounds: Bounds) -> None:
        self.reader = form.reader()
        self._form, self._bounds = form, bounds
        self._decode = stream_decoder(headers, bounds.size + 1)
        self._events = EventReader() if media_type(headers) == "text/event-stream" else None
        self._body, self._size = bytearray(), 0

    def feed(self, piece: bytes) -> None:
        data = self._decode(piece)
        self._size += len(data)
        if self._size > self._bounds.size:
            raise too_large(self._bounds.size)
        if self._events is None:
            self._body += data
            return
        for event in self._events.feed(data):
            if event.strip() not in (b"", b"[DONE]"):
                with reading(self._form, "reply"):
                    self.reader.event(self._parsed(event))

    def end(self) -> None:
        if self._events is None:
            with reading(self._form, "reply"):
                self.reader.whole(self._parsed(self._body))

    def _parsed(self, text: bytes | bytearray) -> object:
        return parse_json(text.decode(errors="replace"), self._bounds.depth)
