"""Responses. Each refused call becomes a message, which `stand_ins` can turn back into the call."""

from collections import defaultdict
from typing import Any

from checkvalve.wire.transcripts.base import Proposal, listed, word
from checkvalve.wire.transcripts.editing.base import (
    Editor,
    Refusals,
    as_json,
    paragraphs,
    require,
    require_end,
)
from checkvalve.wire.transcripts.editing.stand_ins import StandIn
from checkvalve.wire.transcripts.responses import proposal_of

_ADDED, _DONE = "response.output_item.added", "response.output_item.done"
_ENDINGS = ("response.completed", "response.incomplete")
_PIECES = ("response.function_call_arguments.", "response.custom_tool_call_input.")
_MOST_ITEMS = 10_000
_DISAGREES = "Its events disagree on a tool call."


def _calls(items: list[Any]) -> dict[int, Proposal]:
    """By index. One that has its output beside it has been run by the provider."""
    ran = {item.get("call_id") for item in items if word(item.get("type")).endswith("_output")}
    found = {}
    for at, item in enumerate(items):
        is_plain = item.get("type") in ("function_call", "custom_tool_call")
        if (call := proposal_of(item)) and (is_plain or call.id not in ran):
            found[at] = Proposal(call.id, call.name, as_json(call.given), call.other_id)
    return found


def _output(event: Any) -> list[Any]:
    return listed((event.get("response") or {}).get("output"))


def _check_events(item: Any, events: list[Any]) -> None:
    """A client may take a call from its first event and its pieces, or from any later event."""
    call = proposal_of(item)
    assert call
    text, pieces = item.get("arguments", item.get("input")), []
    for event in events:
        if event["type"] == _ADDED:
            added = proposal_of(event["item"])
            require(added and (added.id, added.name) == (call.id, call.name), _DISAGREES)
            begun = event["item"].get("arguments", event["item"].get("input"))
            require(not begun or begun == text, _DISAGREES)
        elif event["type"].startswith(_PIECES):
            pieces += [event["delta"]] if event["type"].endswith(".delta") else []
            require(event.get("arguments", event.get("input", text)) == text, _DISAGREES)
            require(event.get("name") in (None, call.name), _DISAGREES)
            require(event.get("item_id") in (None, item.get("id")), _DISAGREES)
    require("".join(pieces) in ("", text), _DISAGREES)


def _message_events(message: Any, at: int) -> list[Any]:
    (part,) = message["content"]
    inside = {"item_id": message["id"], "content_index": 0}
    steps = {
        "output_item.added": {"item": {**message, "status": "in_progress", "content": []}},
        "content_part.added": {**inside, "part": {**part, "text": ""}},
        "output_text.delta": {**inside, "delta": part["text"], "logprobs": []},
        "output_text.done": {**inside, "text": part["text"], "logprobs": []},
        "content_part.done": {**inside, "part": part},
        "output_item.done": {"item": message},
    }
    return [{"type": f"response.{k}", "output_index": at, **more} for k, more in steps.items()]


class ResponsesEditor(Editor):
    names_events = True

    def __init__(self) -> None:
        self.stand_ins: list[StandIn] = []
        self.id = ""  # the response's
        self._response: Any = {}
        self._has_text, self._number = False, 0

    def calls(self, reply: Any) -> list[Proposal]:
        self.id = word(reply.get("id"))
        return list(_calls(listed(reply["output"])).values())

    def _stand_in(self, item: Any, refusal: str) -> Any:
        self.stand_ins.append(made := StandIn.of(item, refusal))
        follows_text, self._has_text = self._has_text, True
        return made.message(paragraphs([refusal], follows_text=follows_text))

    def edit(self, reply: Any, refusals: Refusals) -> None:
        items = reply["output"]
        self._has_text = any(item.get("type") == "message" for item in items)
        for at, refusal in zip(_calls(items), refusals, strict=True):
            items[at] = self._stand_in(items[at], refusal) if refusal else items[at]

    def begins_tail(self, event: Any) -> bool:
        items = [*_output(event), *filter(None, [event.get("item")])]
        if word(event.get("type")).startswith(_PIECES) or any(map(proposal_of, items)):
            return True
        self._response = event.get("response") or self._response
        self._number = event.get("sequence_number") or 0
        self._has_text |= any(item.get("type") == "message" for item in items)
        return False

    def _agreed(self, tail: list[Any]) -> list[Any]:
        """The whole output, once the events are seen to agree on each call in it."""
        endings = [event for event in tail if event["type"] in _ENDINGS]
        require_end(len(endings) == 1)
        self.id = word(endings[0]["response"].get("id") or self._response.get("id"))
        events, done = defaultdict[Any, list[Any]](list), {}
        for event in tail:
            events[at := event.get("output_index")].append(event)
            require(event is endings[0] or not _calls(_output(event)), _DISAGREES)
            if event["type"] == _DONE:
                require(at in range(_MOST_ITEMS) and at not in done, _DISAGREES)
                done[at] = event["item"]
        # Some servers leave the output out of the last event, and some send nothing else.
        output = _output(endings[0]) or [
            done.get(at, {}) for at in range(max(done, default=-1) + 1)
        ]
        items = {at: item for at, item in enumerate(output) if proposal_of(item)}
        for at, own in events.items():
            if at in items:
                require(proposal_of(done.get(at, items[at])) == proposal_of(items[at]), _DISAGREES)
                _check_events(items[at], own)
            else:
                has_call = any(proposal_of(event.get("item") or {}) for event in own)
                has_piece = any(event["type"].startswith(_PIECES) for event in own)
                require(not (has_call or has_piece), _DISAGREES)
        return output

    def calls_in_tail(self, tail: list[Any]) -> list[Proposal]:
        return list(_calls(self._agreed(tail)).values())

    def edit_tail(self, tail: list[Any], refusals: Refusals) -> list[Any]:
        items = self._agreed(tail)
        refused = [(at, no) for at, no in zip(_calls(items), refusals, strict=True) if no]
        messages = {at: self._stand_in(items[at], refusal) for at, refusal in refused}
        unsaid, edited = dict(messages), []
        for event in tail:
            is_last, own = event["type"] in _ENDINGS, event.get("output_index")
            for at in [at for at in unsaid if is_last or at == own]:
                edited += _message_events(unsaid.pop(at), at)
            if is_last and (output := _output(event)):
                output[:] = [messages.get(at, item) for at, item in enumerate(output)]
            edited += [] if own in messages else [event]
        return [{**e, "sequence_number": at} for at, e in enumerate(edited, self._number + 1)]

    def empty_event(self) -> Any:
        event = {"type": "response.in_progress", "sequence_number": self._number}
        return {**event, "response": self._response}

    def error_event(self, code: str, text: str) -> Any:
        own = {"type": "error", "code": code, "message": text, "sequence_number": self._number + 1}
        return own | super().error_event(code, text)
