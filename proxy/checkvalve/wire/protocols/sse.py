"""Server-sent events, as far as MCP and the model APIs use them."""

import re

_LINE_END = re.compile(rb"\r\n|\r|\n")


class EventReader:
    def __init__(self) -> None:
        self.has_ids = False  # the client can resume the stream
        self._partial: list[bytes] = []
        self._data: list[bytes] = []
        self._after_cr = False

    def feed(self, piece: bytes) -> list[bytes]:
        """The data of each event that this piece completes."""
        if self._after_cr:
            piece = piece.removeprefix(b"\n")
        self._after_cr = piece.endswith(b"\r")
        *lines, rest = _LINE_END.split(piece)
        if lines:
            lines[0] = b"".join([*self._partial, lines[0]])
            self._partial = []
        self._partial.append(rest)
        events = []
        for line in lines:
            name, _, value = line.removeprefix(b"\xef\xbb\xbf").partition(b":")
            if name == b"data":
                self._data.append(value.removeprefix(b" "))
            elif name == b"id":
                self.has_ids = True
            elif not line and self._data:
                events.append(b"\n".join(self._data))
                self._data = []
        return events
