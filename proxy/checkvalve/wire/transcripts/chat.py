"""OpenAI's Chat Completions. Of several choices, only the first is followed."""

from typing import Any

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


def _proposal(call: Any) -> Proposal:
    if custom := call.get("custom"):
        return Proposal(word(call.get("id")), word(custom["name"]), {"input": custom["input"]})
    function = call["function"]
    return Proposal(word(call.get("id")), word(function["name"]), function.get("arguments"))


def _proposals(message: Any) -> list[Proposal]:
    legacy = [{"function": message["function_call"]}] if message.get("function_call") else []
    return [_proposal(call) for call in listed(message.get("tool_calls")) or legacy]


class _Reader(Reader):
    def __init__(self) -> None:
        super().__init__()
        # By index: the id, and the pieces of the name and of the arguments.
        self._drafts: dict[Any, tuple[str, list[str], list[str]]] = {}
        self._custom: set[Any] = set()

    def whole(self, reply: Any) -> None:
        message = reply["choices"][0]["message"]
        self.pieces, self.proposals = [text_of(message.get("content"))], _proposals(message)
        self.is_finished = True

    def event(self, event: Any) -> None:
        for choice in listed(event.get("choices")):
            if choice.get("index") or self.is_finished:
                continue
            delta = choice.get("delta") or {}
            self.pieces.append(text_of(delta.get("content")))
            legacy = [{"function": delta["function_call"]}] if delta.get("function_call") else []
            for call in listed(delta.get("tool_calls")) or legacy:
                self._add(call)
            if choice.get("finish_reason"):  # until then, the calls' pieces may take turns
                self._finish()

    def _add(self, call: Any) -> None:
        slot, part = call.get("index", call.get("id")), call.get("function") or call.get("custom")
        _, name, args = self._drafts.setdefault(slot, (word(call.get("id")), [], []))
        if call.get("custom"):
            self._custom.add(slot)
        if part:
            name.append(word(part.get("name")))
            args.append(word(part.get("arguments") or part.get("input")))

    def _finish(self) -> None:
        for slot, (call_id, name, pieces) in self._drafts.items():
            args = {"input": "".join(pieces)} if slot in self._custom else "".join(pieces)
            self.proposals.append(Proposal(call_id, "".join(name), args))
        self.is_finished = True


class Chat(Format):
    name, endings, history, reader = "Chat Completions", ("/chat/completions",), "messages", _Reader

    def transcript(self, body: Any) -> Transcript:
        entries = []
        for at, message in enumerate(listed(body["messages"])):
            role, content = message["role"], message.get("content")
            if role == "assistant":
                entries.append(Entry("model", content, at, _proposals(message)))
            elif role in ("user", "system", "developer"):
                entries.append(Entry("user" if role == "user" else "system", content, at))
            else:  # `tool`, `function`, or a server's own name for them, such as `ipython`
                answers, tool = word(message.get("tool_call_id")), word(message.get("name"))
                entries.append(Entry("result", content, at, id=answers, tool=tool))
        return Transcript(entries)

    def with_note(self, message: Raw, note: str) -> list[Any]:
        return [message, {"role": "user", "content": note}]
