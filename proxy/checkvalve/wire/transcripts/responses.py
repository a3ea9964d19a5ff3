"""OpenAI's Responses. The provider may keep the history, and a request then has only the rest."""

from typing import Any

import msgspec
from msgspec import Raw

from checkvalve.wire.transcripts.base import (
    Entry,
    Format,
    Proposal,
    Reader,
    Transcript,
    listed,
    text_of,
    word,
)

# The calls that the client carries out, each with the field that has its arguments.
_BUILT_IN = {
    "local_shell_call": "action",
    "shell_call": "action",
    "computer_call": "action",
    "apply_patch_call": "operation",
}
_ENVELOPE = ("type", "id", "call_id", "status")


def proposal_of(item: Any) -> Proposal | None:
    if (kind := item.get("type")) == "function_call":
        name, args = item["name"], item.get("arguments")
    elif kind == "custom_tool_call":
        name, args = item["name"], {"input": item.get("input")}
    elif kind in _BUILT_IN and item.get(_BUILT_IN[kind]):
        name, args = kind.removesuffix("_call"), item[_BUILT_IN[kind]]
    elif word(kind).endswith("_call") and (item.get("call_id") or kind in _BUILT_IN):
        name = kind.removesuffix("_call")  # the provider's own tools need no id for an output
        args = {key: value for key, value in item.items() if key not in _ENVELOPE}
    else:
        return None
    return Proposal(word(item.get("call_id")), word(name), args, word(item.get("id")))


class _Reader(Reader):
    def __init__(self) -> None:
        super().__init__()
        self._done = 0

    def whole(self, reply: Any) -> None:
        self.id = word(reply.get("id"))
        for item in listed(reply["output"])[self._done :]:
            self._add(item)
        self.is_finished = True

    def event(self, event: Any) -> None:
        if (kind := event.get("type")) == "response.created":
            self.id = word(event["response"].get("id"))
        elif kind == "response.output_item.done":
            self._add(event["item"])
        elif kind in ("response.completed", "response.incomplete"):
            self.whole({"id": self.id, "output": [], **event["response"]})

    def _add(self, item: Any) -> None:
        self._done += 1
        if proposal := proposal_of(item):
            self.proposals.append(proposal)
        elif item.get("type") == "message":
            self.pieces.append(text_of(item.get("content")))
        self.item_ids.append(word(item.get("id")))


class Responses(Format):
    name, endings, history, reader = "Responses", ("/responses",), "input", _Reader

    def transcript(self, body: Any) -> Transcript:
        entries = [Entry("system", body["instructions"])] if body.get("instructions") else []
        items = body.get("input")
        items = [{"role": "user", "content": items}] if isinstance(items, str) else listed(items)
        for at, item in enumerate(items):
            role, kind, own_id = item.get("role"), word(item.get("type")), word(item.get("id"))
            if proposal := proposal_of(item):
                entries.append(Entry("model", None, at, [proposal]))
            elif kind.endswith("_output"):
                answers = word(item.get("call_id")) or own_id
                entries.append(Entry("result", item.get("output"), at, id=answers))
                entries[-1].is_error = item.get("status") == "failed"
            elif role == "assistant" or (not role and kind in ("", "item_reference", "reasoning")):
                entries.append(Entry("model", item.get("content") if role else None, at, id=own_id))
            elif role:
                entries.append(Entry("user" if role == "user" else "system", item["content"], at))
        thread, previous = body.get("conversation"), word(body.get("previous_response_id"))
        thread = word(thread["id"] if isinstance(thread, dict) else thread)
        is_partial, is_background = bool(previous or thread), bool(body.get("background"))
        return Transcript(entries, previous, thread, is_partial, is_background)

    def messages(self, listed: Raw) -> list[Raw]:
        if bytes(listed).startswith(b'"'):
            return [Raw(msgspec.json.encode({"role": "user", "content": listed}))]
        return super().messages(listed)

    def with_note(self, message: Raw, note: str) -> list[Any]:
        return [message, {"role": "user", "content": note}]
