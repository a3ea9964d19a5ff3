"""Undoes Content-Encoding, with a ceiling on the result."""

import functools
import sys
import zlib
from collections.abc import Callable
from typing import Any

import brotli

from checkvalve.core.errors import TooLarge, Unreadable
from checkvalve.core.http import Headers

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# Brotli before 1.2 has no output limit; a step this short cannot grow past some tens of megabytes.
_BROTLI_STEP = 16
_MOST_FRAMES = 1000  # in one piece, as each one copies the rest of it


def too_large(limit: int) -> TooLarge:
    return TooLarge(
        f"The body is larger than the {limit} bytes that Checkvalve inspects; "
        "--max-body raises that."
    )


def encodings(headers: Headers) -> list[str]:
    names = ",".join(headers.getall("Content-Encoding", ())).lower().split(",")
    return [name.strip() for name in names if name.strip() not in ("", "identity")]


def decompress(body: bytes, headers: Headers, limit: int) -> bytes:
    for name in reversed(encodings(headers)) if body and "Content-Encoding" in headers else ():
        decoder = _Decoder(name)
        if len(body := decoder.feed(body, limit + 1)) > limit:
            raise too_large(limit)
        if not decoder.is_finished:
            raise decoder.invalid()
    return body


def stream_decoder(headers: Headers, limit: int) -> Callable[[bytes], bytes]:
    """Gives what each piece holds, up to about the limit. It raises Unreadable."""
    decoders = [_Decoder(name) for name in reversed(encodings(headers))]
    return lambda piece: functools.reduce(lambda data, d: d.feed(data, limit), decoders, piece)


class _Decoder:
    """One coding, of a body that may be several frames in a row."""

    def __init__(self, name: str) -> None:
        self._name, self._frames = name, 0
        self._frame: Any = None

    def invalid(self) -> Unreadable:
        return Unreadable(f"The body is not valid {self._name}.")

    @property
    def is_finished(self) -> bool:
        return self._frame is None

    def feed(self, data: bytes, most: int) -> bytes:
        out, self._frames = bytearray(), 0
        try:
            while data and len(out) < most:
                self._frame = self._frame or self._begin(data)
                out += self._frame.decompress(data, most - len(out))
                if not self._frame.eof:
                    break
                data, self._frame = self._frame.unused_data, None
        except (zlib.error, brotli.error, zstd.ZstdError):
            raise self.invalid() from None
        return bytes(out)

    def _begin(self, data: bytes) -> Any:
        self._frames += 1
        if self._frames > _MOST_FRAMES:
            raise self.invalid()
        match self._name:
            case "gzip" | "x-gzip":
                return zlib.decompressobj(16 + zlib.MAX_WBITS)
            case "deflate":  # some clients leave out the zlib header
                has_header = data[0] & 0x0F == 8 and (
                    len(data) < 2 or int.from_bytes(data[:2]) % 31 == 0
                )
                return zlib.decompressobj(zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS)
            case "zstd":
                return zstd.ZstdDecompressor()
            case "br":
                return _Brotli()
        raise Unreadable(f"The content encoding {self._name[:40]!r} is unknown.")


class _Brotli:
    """With the interface of the others."""

    unused_data, eof = b"", False

    def __init__(self) -> None:
        self._decoder = brotli.Decompressor()

    def decompress(self, data: bytes, most: int) -> bytes:
        out = bytearray()
        for start in range(0, len(data), _BROTLI_STEP):
            if len(out) < most:
                out += self._decoder.process(data[start : start + _BROTLI_STEP])
        self.eof = self._decoder.is_finished()
        return bytes(out)
