"""The messages that stand in for the refused calls of a Responses reply, and the way back.

The provider remembers the call, and knows nothing of the message. It wants a reasoning item back
with the item that followed it, and an output for each call in a history that it keeps. So in later
requests the message becomes the call again, with the refusal as its output.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Raw, Struct

from checkvalve.core.ids import new_token
from checkvalve.wire.transcripts.base import text_of

_PREFIX = "msg_checkvalve"
_IDS = re.compile(rf'"({_PREFIX}[0-9a-f]+)"'.encode())
_SIGN = re.compile(r"\(Checkvalve: [a-z]+, call c_[0-9a-f]+\)")
_ONE_PIXEL = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK"
    "+kcQAAAABJRU5ErkJggg=="
)


class StandIn(Struct):
    id: str  # of the message
    call: dict[str, Any]
    refusal: str

    @staticmethod
    def of(call: dict[str, Any], refusal: str) -> "StandIn":
        return StandIn(_PREFIX + new_token(), call, refusal)

    def message(self, text: str) -> dict[str, Any]:
        part = {"type": "output_text", "text": text, "annotations": []}
        own = {"type": "message", "id": self.id, "role": "assistant", "status": "completed"}
        return {**own, "content": [part]}

    @property
    def output(self) -> dict[str, Any]:
        kind = self.call["type"]
        ended = {"stdout": "", "stderr": self.refusal, "outcome": {"type": "exit", "exit_code": 1}}
        own: dict[str, dict[str, Any]] = {
            "shell_call": {"output": [ended]},
            "apply_patch_call": {"output": self.refusal, "status": "failed"},
            "computer_call": {"output": {"type": "computer_screenshot", "image_url": _ONE_PIXEL}},
        }
        answers = {"type": f"{kind}_output", "call_id": self.call.get("call_id")}
        return answers | own.get(kind, {"output": self.refusal})


def ids_in(body: bytes) -> list[str]:
    return [found.decode() for found in dict.fromkeys(_IDS.findall(body))]


def may_have_any(body: bytes) -> bool:
    return _PREFIX.encode() in body or b"(Checkvalve: " in body


def restored(items: list[Raw], known: Mapping[str, StandIn], owed: Sequence[StandIn]) -> list[Any]:
    """`owed` are those in the history that the provider keeps, which need only their outputs."""
    outputs = [each.output for each in owed]
    result: list[tuple[Any, Any]] = []  # each as it is sent, and as data
    for raw, item in _without(items, {each.id for each in owed}):
        if stand_in := known.get(item.get("id")):
            result.append((stand_in.call, stand_in.call))
            outputs.append(stand_in.output)
            continue
        if _is_stand_in(item):  # its call is not known, so its reasoning has to go
            while result and _is_reasoning(result[-1][1]):
                result.pop()
            text = text_of(item.get("content"))
            result += [({"role": "assistant", "content": text}, {})] * bool(text)
            continue
        if not _is_models(item):
            result, outputs = [*result, *((output, {}) for output in outputs)], []
        result.append((raw, item))
    return [*(sent for sent, _ in result), *outputs]


def _without(items: list[Raw], ids: set[str]) -> Iterator[tuple[Raw, Any]]:
    decoded = ((raw, msgspec.json.decode(raw)) for raw in items)
    return ((raw, item) for raw, item in decoded if item.get("id") not in ids)


def _is_stand_in(item: Any) -> bool:
    """Some clients send a message back without its id."""
    if own_id := item.get("id"):
        return bool(own_id.startswith(_PREFIX))
    return item.get("role") == "assistant" and bool(_SIGN.search(text_of(item.get("content"))))


def _is_reasoning(item: Any) -> bool:
    """Without an id, it is not tied to the item that follows it."""
    return str(item.get("id")).startswith("rs_")


def _is_models(item: Any) -> bool:
    is_output = str(item.get("type")).endswith("_output")
    return item.get("role", "assistant") == "assistant" and not is_output
