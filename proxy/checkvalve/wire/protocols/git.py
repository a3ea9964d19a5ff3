"""git over HTTP. Each ref of a push is one Operation; the objects that follow are never read."""

import contextlib
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from checkvalve.core.address import Segments
from checkvalve.core.call import Operation
from checkvalve.core.errors import TooLarge, Unreadable
from checkvalve.core.http import Bounds, Headers, Reply, Request, media_type
from checkvalve.core.lifecycle import State
from checkvalve.core.values import printable
from checkvalve.core.verdicts import Refusal
from checkvalve.policy.model import Api
from checkvalve.wire.compression import decompress
from checkvalve.wire.payload import Payload
from checkvalve.wire.protocols.base import Message, Proof, status_proof

# Far above the limit for other protocols, as `git push --tags` is ordinary. Every ref is judged.
MOST_REFS = 2000

_PUSH, _FETCH = "git-receive-pack", "git-upload-pack"
_FLUSH = b"0000"
_LENGTH = re.compile(rb"[0-9a-fA-F]{4}")
_ID = r"[0-9a-f]{40}|[0-9a-f]{64}"
_COMMAND = re.compile(rf"({_ID}) ({_ID}) ([^\x00-\x20\x7f]{{1,4096}})")
_SHALLOW = re.compile(rf"shallow (?:{_ID})")
_REPORT_BAND = b"\1"
_BANDS = (_REPORT_BAND, b"\2", b"\3")  # then progress, and a fatal error
_BAND_PIECE = 995  # fits the older, smaller side-band too
_LONGEST_REASON = 2000


def detect(api: Api, segments: Segments, request: Request, payload: Payload) -> Message | None:
    service = segments[-1].lower()
    if request.method != "POST":
        return None
    if service == _PUSH:
        return Push(request, payload)
    # A path alone must not make a read of another API's POST, so it has to carry nothing else.
    labelled = media_type(request.headers) == f"application/x-{_FETCH}-request"
    if service == _FETCH and labelled and not request.query:
        with contextlib.suppress(Unreadable):
            return Fetch() if _LENGTH.match(payload.start()) else None
    return None


class Fetch(Message):
    operations = (Operation("git", "", "read", {}, label="git fetch"),)

    def refusal(self, refusal: Refusal, text: str) -> Reply:
        return _result(_FETCH, _packet(f"ERR {_one_line(text)}\n".encode()))


class Push(Message):
    proves_by_body = True

    def __init__(self, request: Request, payload: Payload) -> None:
        self._updates: dict[str, tuple[str, str]] = {}  # by ref: old, new
        self._capabilities: set[str] = set()
        self._options: list[str] = []
        try:
            if request.query:
                raise Unreadable("A git push has no query.")
            self._read(io.BytesIO(payload.start()))
        except Unreadable as problem:
            self.problem = problem
            return
        # Before a large push, git sends an empty one to learn whether its credentials will do.
        probe = Operation("git", "", "read", {}, label="git push of nothing", plumbing=True)
        self.operations = [self._operation(ref) for ref in self._updates] or [probe]

    def _read(self, body: io.BytesIO) -> None:
        for line in map(_text, _section(body)):
            if not _SHALLOW.fullmatch(line):
                self._read_command(line)
        if len(self._updates) > MOST_REFS:
            raise TooLarge(f"The push has more than {MOST_REFS} refs; push them in parts.")
        if "push-options" in self._capabilities:
            self._options = [_text(line) for line in _section(body)]
        if not self._updates and body.read(1):
            raise Unreadable("The push names no ref, and yet carries data.")

    def _read_command(self, line: str) -> None:
        if not self._updates:
            line, _, capabilities = line.partition("\0")
            self._capabilities = set(capabilities.split())
        if line == "push-cert":
            raise Unreadable("A signed push cannot be checked; push with --no-signed.")
        if not (command := _COMMAND.fullmatch(line)):
            raise Unreadable("The push has a line that is no update of a ref.")
        old, new, ref = command.groups()
        if ref in self._updates:
            raise Unreadable(f"The push names {ref[:200]} twice.")
        self._updates[ref] = old, new

    def _operation(self, ref: str) -> Operation:
        old, new = self._updates[ref]
        deletes = not new.strip("0")
        args = {"ref": ref, "old": old, "new": new, "options": self._options}
        kind = {"creates": not old.strip("0") and not deletes, "deletes": deletes}
        return Operation("git", "", "write", {**args, **kind}, label=f"git push {ref}")

    @property
    def _wants_report(self) -> bool:
        return not self._capabilities.isdisjoint({"report-status", "report-status-v2"})

    @property
    def _wants_bands(self) -> bool:
        return not self._capabilities.isdisjoint({"side-band", "side-band-64k"})

    def meaning(self, payload: Payload, ignore: Sequence[str]) -> Any:
        """An id names its content, so how the objects were packed makes no difference."""
        is_atomic = "atomic" in self._capabilities
        return ["git", sorted(self._updates.items()), self._options, is_atomic, self._wants_report]

    def refusal(self, refusal: Refusal, text: str) -> Reply:
        """A 200 whose report rejects every ref: of any other status, git shows only the number."""
        if not self._wants_report:
            return Reply(
                refusal.status, Headers({"Content-Type": "text/plain"}), _one_line(text).encode()
            )
        if not self._updates:
            return self._report([f"unpack {_one_line(text)}".encode()])
        first, *others = self._updates
        lines = ["unpack ok", f"ng {first} {_one_line(text)}"]
        lines += [f"ng {ref} {refusal.verdict} with the whole push; see {first}" for ref in others]
        return self._report(line.encode() for line in lines)

    def _report(self, lines: Iterable[bytes]) -> Reply:
        report = b"".join(_packet(line + b"\n") for line in lines) + _FLUSH
        if self._wants_bands:
            pieces = (report[at : at + _BAND_PIECE] for at in range(0, len(report), _BAND_PIECE))
            report = b"".join(_packet(_REPORT_BAND + piece) for piece in pieces) + _FLUSH
        return _result(_PUSH, report)

    def proof(self, head: Reply, whole: Reply | None, bounds: Bounds) -> Proof:
        by_status = status_proof(head.status)
        if by_status.state is not State.APPLIED:
            return by_status
        if 300 <= head.status < 400:  # to a sign-in page, or to the repository's new name
            return Proof(State.FAILED)
        if not self._wants_report:
            return by_status
        lines = _report_lines(whole, bounds)[0] if whole else []
        said = [line.decode(errors="replace").split(" ", 2) for line in lines]
        taken = {words[1] for words in said if words[0] == "ok" and words[1:]}
        rejected = {words[1] for words in said if words[0] == "ng" and words[1:]}
        if not said or said[0][0] != "unpack":
            return Proof(State.UNKNOWN, "its report of the push is missing")
        unpacked = said[0] == ["unpack", "ok"]
        if unpacked and not rejected and taken >= self._updates.keys():
            return by_status
        if not taken and (not unpacked or rejected >= self._updates.keys()):
            return Proof(State.FAILED, "it rejected the push")
        # git shows which, and its next push names only the rest: nobody needs to look.
        is_complete = taken | rejected >= self._updates.keys()
        return Proof(State.UNKNOWN, "it took only some of the refs", quiet=is_complete)

    def from_store(self, reply: Reply) -> Reply:
        """The equal push may come from a client that asked for another framing."""
        with contextlib.suppress(Unreadable):
            lines, has_bands = _report_lines(reply, Bounds())
            known = [line for line in lines if not line.startswith(b"option ")]
            if "report-status-v2" in self._capabilities:
                known = lines
            if lines and (has_bands != self._wants_bands or known != lines):
                return replace(self._report(known), status=reply.status)
        return reply


def _section(stream: io.BytesIO) -> Iterator[bytes]:
    """The packets up to the next flush."""
    while (length := stream.read(4)) != _FLUSH:
        size = int(length, 16) - 4 if _LENGTH.fullmatch(length) else -1
        if size < 0 or len(data := stream.read(size)) < size:
            raise Unreadable("The list of refs is malformed, cut short, or too long to inspect.")
        yield data


def _report_lines(reply: Reply, bounds: Bounds) -> tuple[list[bytes], bool]:
    """A server's report, and whether it came in side-bands."""
    packets = list(_section(io.BytesIO(decompress(reply.body, reply.headers, bounds.size))))
    has_bands = bool(packets) and packets[0].startswith(_BANDS)
    if has_bands:
        report = b"".join(packet[1:] for packet in packets if packet.startswith(_REPORT_BAND))
        packets = list(_section(io.BytesIO(report))) if report else []
    return [packet.removesuffix(b"\n") for packet in packets], has_bands


def _text(packet: bytes) -> str:
    try:
        return packet.decode().removesuffix("\n")
    except UnicodeDecodeError:
        raise Unreadable("The push has a ref or an option that is not UTF-8.") from None


def _one_line(text: str) -> str:
    """Cut in the middle if need be, as the end says what to do next."""
    line, half = printable(" ".join(text.split())), _LONGEST_REASON // 2
    return line if len(line) <= _LONGEST_REASON else f"{line[:half]} … {line[-half:]}"


def _packet(data: bytes) -> bytes:
    return b"%04x" % (len(data) + 4) + data


def _result(service: str, body: bytes) -> Reply:
    headers = {"Content-Type": f"application/x-{service}-result", "Cache-Control": "no-store"}
    return Reply(200, Headers(headers), body)
