"""Messages. The refusals are one text block before the calls, as no text may follow a call."""

from typing import Any

from checkvalve.core.values import compact
from checkvalve.wire.transcripts.base import Proposal, listed, word
from checkvalve.wire.transcripts.editing.base import (
    Editor,
    Refusals,
    paragraphs,
    require,
    require_end,
)

_START, _DELTA, _STOP = "content_block_start", "content_block_delta", "content_block_stop"
_SIGNED = ("thinking", "redacted_thinking")
_TEXT_START = {"type": _START, "content_block": {"type": "text", "text": ""}}
_PINGS_LAST = 240.0  # Claude Code's idle limit is 300 seconds, and only deltas surely reset it
_WAITING = "(Checkvalve is keeping a tool call back until it has a verdict.)"


def _text_delta(text: str) -> dict[str, Any]:
    return {"type": _DELTA, "delta": {"type": "text_delta", "text": text}}


def _is_call(block: Any) -> bool:
    return bool(block["type"] == "tool_use")


def _proposal(block: Any, streamed: str = "") -> Proposal:
    given = block.get("input", {})
    require(not (streamed and given), "A tool call has its input twice.")
    return Proposal(word(block["id"]), word(block["name"]), streamed or compact(given))


def _staying(blocks: list[Any], refusals: Refusals) -> list[int]:
    """Of the blocks from the first call on. A signature covers what came before, and so is void."""
    verdicts = iter(refusals)
    return [
        at
        for at, block in enumerate(blocks)
        if not (next(verdicts) if _is_call(block) else block["type"] in _SIGNED)
    ]


def _blocks(tail: list[Any]) -> list[list[Any]]:
    """The events of each. Clients find a block by its index, or take the one that is open."""
    blocks: list[list[Any]] = []
    for event in tail:
        require(event["type"] != "message_start", "It begins a second message.")
        if event["type"] in (_START, _DELTA, _STOP):
            is_open = bool(blocks) and blocks[-1][-1]["type"] != _STOP
            blocks += [[]] * (event["type"] == _START)
            is_in_place = event["index"] == tail[0]["index"] + len(blocks) - 1
            require(is_in_place and is_open != (event["type"] == _START), "Its blocks overlap.")
            blocks[-1].append(event)
    has_stop = any(event["type"] == "message_stop" for event in tail)
    require_end(has_stop and blocks[-1][-1]["type"] == _STOP)
    return blocks


def _end_turn(holder: Any, refusals: Refusals) -> None:
    if all(refusals) and holder.get("stop_reason") == "tool_use":
        holder["stop_reason"] = "end_turn"


class MessagesEditor(Editor):
    names_events = True

    def __init__(self) -> None:
        self._has_text, self._count = False, 0

    def calls(self, reply: Any) -> list[Proposal]:
        return [_proposal(block) for block in listed(reply["content"]) if _is_call(block)]

    def edit(self, reply: Any, refusals: Refusals) -> None:
        blocks = reply["content"]
        first = next(at for at, block in enumerate(blocks) if _is_call(block))
        text = paragraphs(refusals, follows_text=any(b["type"] == "text" for b in blocks[:first]))
        staying = [blocks[first + at] for at in _staying(blocks[first:], refusals)]
        blocks[first:] = [{"type": "text", "text": text}, *staying]
        _end_turn(reply, refusals)

    def begins_tail(self, event: Any) -> bool:
        if event["type"] == "message_start":
            blocks = listed(event["message"].get("content"))
            require(not any(map(_is_call, blocks)), "It has a tool call in its first event.")
            self._count = len(blocks)
        if event["type"] != _START:
            return False
        if is_call := _is_call(block := event["content_block"]):
            require(event["index"] == self._count, "Its blocks overlap.")
        self._has_text |= block["type"] == "text"
        self._count += 1
        return is_call

    def calls_in_tail(self, tail: list[Any]) -> list[Proposal]:
        found = []
        for start, *events, _ in _blocks(tail):
            if _is_call(start["content_block"]):
                deltas = [event["delta"] for event in events]
                is_json = all(delta["type"] == "input_json_delta" for delta in deltas)
                require(is_json, "A tool call has a piece of another kind.")
                streamed = "".join(delta["partial_json"] for delta in deltas)
                found.append(_proposal(start["content_block"], streamed))
        return found

    def edit_tail(self, tail: list[Any], refusals: Refusals) -> list[Any]:
        blocks, text = _blocks(tail), paragraphs(refusals, follows_text=self._has_text)
        said = [_TEXT_START] * (not self.has_spoken)
        said += [_text_delta(text)] * any(refusals) + [{"type": _STOP}]
        staying = _staying([events[0]["content_block"] for events in blocks], refusals)
        numbered = enumerate([said, *(blocks[at] for at in staying)], tail[0]["index"])
        rest = [event for event in tail if event["type"] not in (_START, _DELTA, _STOP)]
        for event in rest:
            _end_turn(event.get("delta", {}), refusals)
        return [{**event, "index": at} for at, events in numbered for event in events] + rest

    def empty_event(self) -> Any:
        return {"type": "ping"}

    def keep_alive(self, waited: float) -> list[Any]:
        """A delta needs an open block, and the provider takes no empty one back in a history."""
        if waited < _PINGS_LAST:
            return super().keep_alive(waited)
        events = [_text_delta("")]
        if not self.has_spoken:
            events = [_TEXT_START, _text_delta(paragraphs([_WAITING], follows_text=self._has_text))]
            self.has_spoken = self._has_text = True
        return [{**event, "index": self._count - 1} for event in events]  # the first call's place

    def error_event(self, code: str, text: str) -> Any:
        return {"type": "error", **super().error_event(code, text)}
