"""Anthropic's Messages."""

import re
from typing import Any

import msgspec
from msgspec import Raw

from checkvalve.wire.transcripts.base import (
    Entry,
    Format,
    Proposal,
    Reader,
    Transcript,
    changed,
    listed,
    word,
)

# Claude Code names its session in `metadata.user_id`. Other clients name a person there.
_SESSION = re.compile(r'(?:_session_|"session_id":\s*")([\w-]{8,})')


def _proposal(block: Any) -> Proposal:
    return Proposal(word(block["id"]), word(block["name"]), block.get("input"))


def _blocks(content: Any) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else listed(content)


class _Reader(Reader):
    def __init__(self) -> None:
        super().__init__()
        self._drafts: dict[int, tuple[Proposal, list[str]]] = {}

    def whole(self, reply: Any) -> None:
        blocks = listed(reply["content"])
        self.pieces = [word(block["text"]) for block in blocks if block["type"] == "text"]
        self.proposals = [_proposal(block) for block in blocks if block["type"] == "tool_use"]
        self.is_finished = True

    def event(self, event: Any) -> None:
        kind, slot = event.get("type"), event.get("index")
        if kind == "content_block_start":
            if (block := event["content_block"])["type"] == "tool_use":
                self._drafts[slot] = _proposal(block), []
            elif block["type"] == "text":
                self.pieces.append(word(block.get("text")))
        elif kind == "content_block_delta":
            if slot in self._drafts:
                self._drafts[slot][1].append(word(event["delta"].get("partial_json")))
            else:
                self.pieces.append(word(event["delta"].get("text")))
        elif kind == "content_block_stop" and slot in self._drafts:
            proposal, pieces = self._drafts.pop(slot)
            proposal.given = "".join(pieces) or proposal.given
            self.proposals.append(proposal)
        elif kind == "message_stop":
            self.is_finished = True


class Messages(Format):
    name, endings, history, reader = "Messages", ("/messages",), "messages", _Reader

    def transcript(self, body: Any) -> Transcript:
        entries = [Entry("system", body["system"])] if body.get("system") else []
        for at, message in enumerate(listed(body["messages"])):
            role, blocks = message["role"], _blocks(message["content"])
            if role == "assistant":
                proposals = [_proposal(block) for block in blocks if block["type"] == "tool_use"]
                entries.append(Entry("model", blocks, at, proposals))
                continue
            rest = []
            for block in blocks:
                if block["type"] == "tool_result":
                    answers = word(block["tool_use_id"])
                    entries.append(Entry("result", block.get("content"), at, id=answers))
                    entries[-1].is_error = bool(block.get("is_error"))
                else:
                    rest.append(block)
            if rest:
                entries.append(Entry("user" if role == "user" else "system", rest, at))
        session = _SESSION.search(word((body.get("metadata") or {}).get("user_id")))
        return Transcript(entries, thread=session[1] if session else "")

    def with_note(self, message: Raw, note: str) -> list[Any]:
        def add(content: Raw) -> list[Any]:
            is_text = bytes(content).startswith(b'"')
            blocks: list[Any] = [{"type": "text", "text": content}]
            blocks = blocks if is_text else msgspec.json.decode(content, type=list[Raw])
            return [*blocks, {"type": "text", "text": note}]

        return [changed(message, "content", add)]
