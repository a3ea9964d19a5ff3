"""generateContent. The refusals are one part before the calls."""

from collections.abc import Iterator
from typing import Any

from checkvalve.core.values import compact
from checkvalve.wire.transcripts.base import Proposal, listed, text_of, word
from checkvalve.wire.transcripts.editing.base import (
    Editor,
    Refusals,
    paragraphs,
    require,
    require_end,
)
from checkvalve.wire.transcripts.gemini import CALL, SIGNATURE, either

_ONE_CANDIDATE = "It has tool calls in a candidate other than its first; ask for only one."
_OF_A_WHOLE_CALL = {"id", "name", "args"}


def _parts(candidate: Any) -> list[Any]:
    return listed((candidate.get("content") or {}).get("parts"))


def _is_call(part: Any) -> bool:
    return any(part.get(name) is not None for name in CALL)


def _candidates(events: list[Any]) -> Iterator[Any]:
    for event in events:
        for at, candidate in enumerate(listed(event.get("candidates"))):
            if not (at or candidate.get("index")):
                yield candidate
            else:
                require(not any(map(_is_call, _parts(candidate))), _ONE_CANDIDATE)


def _calls(events: list[Any]) -> list[Any]:
    return [part for each in _candidates(events) for part in _parts(each) if _is_call(part)]


def _proposal(part: Any) -> Proposal:
    require(not all(name in part for name in CALL), "A part has two tool calls.")
    call = either(part, CALL)
    is_whole = not any(call[name] for name in call.keys() - _OF_A_WHOLE_CALL)
    require(is_whole, "A tool call comes in pieces; turn streamFunctionCallArguments off.")
    args = call.get("args")
    return Proposal(word(call.get("id")), word(call["name"]), compact({} if args is None else args))


def _events(reply: Any) -> list[Any]:
    """A stream that was not asked for as events is a list of them."""
    return reply if isinstance(reply, list) else [reply]


class GeminiEditor(Editor):
    def __init__(self) -> None:
        self._has_text = False

    def calls(self, reply: Any) -> list[Proposal]:
        return list(map(_proposal, _calls(_events(reply))))

    def edit(self, reply: Any, refusals: Refusals) -> None:
        any(map(self.begins_tail, _events(reply)))
        self.edit_tail(_events(reply), refusals)

    def begins_tail(self, event: Any) -> bool:
        self._has_text |= any(text_of(_parts(each)) for each in _candidates([event]))
        return bool(_calls([event]))

    def calls_in_tail(self, tail: list[Any]) -> list[Proposal]:
        require_end(any(each.get("finishReason") for each in _candidates(tail)))
        return self.calls(tail)

    def edit_tail(self, tail: list[Any], refusals: Refusals) -> list[Any]:
        calls = _calls(tail)
        staying = [part for part, no in zip(calls, refusals, strict=True) if not no]
        if staying and not either(staying[0], SIGNATURE):  # a step's first call must have it
            staying[0].update({name: calls[0][name] for name in SIGNATURE if name in calls[0]})
        for candidate in (each for each in _candidates(tail) if _parts(each)):
            parts = []
            for part in _parts(candidate):
                if part is calls[0]:
                    parts.append({"text": paragraphs(refusals, follows_text=self._has_text)})
                if not _is_call(part) or any(part is other for other in staying):
                    parts.append(part)
            candidate["content"]["parts"] = parts or [{"text": ""}]
        return tail

    def empty_event(self) -> Any:
        return {"candidates": [{"index": 0, "content": {"role": "model", "parts": [{"text": ""}]}}]}

    def error_event(self, code: str, text: str) -> Any:
        return {"error": {"code": 424, "status": "FAILED_PRECONDITION", "message": text}}
