"""The binary event streams in which Bedrock answers."""

import struct

from checkvalve.core.errors import Unreadable

MEDIA_TYPE = "application/vnd.amazon.eventstream"

# A frame is its length, its headers' length, a checksum, the headers, the payload and a checksum.
_PRELUDE, _CHECKSUM = struct.Struct(">III"), 4


class FrameReader:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._unread = bytearray()
        self._is_broken = False

    def feed(self, piece: bytes) -> list[bytes]:
        """The payload of each frame that this piece completes."""
        if self._is_broken:
            raise Unreadable("The event stream has a frame that cannot be read.")
        self._unread += piece
        payloads = []
        while len(self._unread) >= _PRELUDE.size:
            length, headers, _ = _PRELUDE.unpack_from(self._unread)
            start = _PRELUDE.size + headers
            self._is_broken = not start + _CHECKSUM <= length <= self._limit
            if self._is_broken or length > len(self._unread):
                break
            payloads.append(bytes(self._unread[start : length - _CHECKSUM]))
            del self._unread[:length]
        return payloads
