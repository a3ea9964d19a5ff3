"""Chat Completions. A refusal is added to the message's content."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from checkvalve.core.values import compact
from checkvalve.wire.transcripts.base import Proposal, listed, word
from checkvalve.wire.transcripts.editing.base import (
    Editor,
    Refusals,
    as_json,
    paragraphs,
    require,
    require_end,
)

_LEGACY = "function_call"
_SIGNATURE = "extra_content"
_ONE_CHOICE = "It has tool calls in a choice other than its first; ask for one, with n: 1."


def _parts(message: Any) -> list[Any]:
    """The calls of a message, or the pieces of them in a delta."""
    message = message or {}
    calls, legacy = listed(message.get("tool_calls")), message.get(_LEGACY)
    require(not (calls and legacy), "It has both tool_calls and function_call.")
    return [{"function": legacy, "index": _LEGACY}] if legacy else calls


def _keep(message: Any, parts: list[Any]) -> None:
    if not parts:
        message.pop("tool_calls", None)
        message.pop(_LEGACY, None)
    elif message.get("tool_calls"):
        message["tool_calls"] = parts


def _pass_signature(parts: list[Any], staying: list[Any]) -> None:
    """Gemini signs only a step's first call, and wants that back on whichever is first."""
    if staying and (signature := next(filter(None, (p.get(_SIGNATURE) for p in parts)), None)):
        staying[0][_SIGNATURE] = staying[0].get(_SIGNATURE) or signature


def _add_text(message: Any, text: str) -> None:
    content = message.get("content") or ""
    more: Any = [{"type": "text", "text": text}] if isinstance(content, list) else text
    message["content"] = content + more


@dataclass
class _Call:
    id: str = ""
    name: str = ""
    is_custom: bool = False
    pieces: list[str] = field(default_factory=list)
    parts: list[Any] = field(default_factory=list)

    def add(self, part: Any) -> "_Call":
        """Of a name or an id that comes twice, some clients join the two, and some take one."""
        custom, function = part.get("custom"), part.get("function")
        is_mixed = self.parts and (function or custom) and bool(custom) != self.is_custom
        require(not ((custom and function) or is_mixed), "A tool call is of two kinds at once.")
        inner, own_id = custom or function or {}, word(part.get("id"))
        name, given = word(inner.get("name")), inner.get("input" if custom else "arguments")
        require(not (name and self.name), "A tool call is named more than once.")
        require(not own_id or self.id in ("", own_id), "Two tool calls share one index.")
        self.id, self.name = self.id or own_id, self.name or name
        self.is_custom |= bool(custom)
        self.pieces.append(given or "" if isinstance(given, str | None) else compact(given))
        self.parts.append(part)
        return self

    @property
    def proposal(self) -> Proposal:
        text = "".join(self.pieces)
        return Proposal(self.id, self.name, as_json({"input": text} if self.is_custom else text))


def _choices(tail: list[Any]) -> Iterator[Any]:
    for event in tail:
        for at, choice in enumerate(listed(event.get("choices"))):
            require(not _parts(choice.get("message")), "It has a tool call outside a delta.")
            if not (at or choice.get("index")):
                yield choice
            else:
                require(not _parts(choice.get("delta")), _ONE_CHOICE)


def _assembled(tail: list[Any]) -> list[_Call]:
    calls: dict[Any, _Call] = {}
    has_ended = False
    for choice in _choices(tail):
        for part in _parts(choice.get("delta")):
            require(not has_ended, "A tool call goes on after the reply's end.")
            slot = part.get("index", part.get("id"))
            require(slot is not None, "A piece of a tool call does not say whose it is.")
            calls.setdefault(slot, _Call()).add(part)
        has_ended |= bool(choice.get("finish_reason"))
    require_end(has_ended)
    return list(calls.values())


class ChatEditor(Editor):
    def __init__(self) -> None:
        self._has_text = False
        self._envelope: dict[str, Any] = {}

    def calls(self, reply: Any) -> list[Proposal]:
        first, *others = [choice.get("message") for choice in listed(reply["choices"])] or [None]
        require(not any(map(_parts, others)), _ONE_CHOICE)
        return [_Call().add(part).proposal for part in _parts(first)]

    def edit(self, reply: Any, refusals: Refusals) -> None:
        choice = reply["choices"][0]
        message = choice["message"]
        staying = [part for part, no in zip(_parts(message), refusals, strict=True) if not no]
        _pass_signature(_parts(message)[:1], staying)
        _keep(message, staying)
        _add_text(message, paragraphs(refusals, follows_text=bool(message.get("content"))))
        if all(refusals):
            choice["finish_reason"] = "stop"

    def begins_tail(self, event: Any) -> bool:
        self._envelope = {k: event[k] for k in ("id", "object", "created", "model") if k in event}
        deltas = [choice.get("delta") or {} for choice in _choices([event])]
        self._has_text |= any(delta.get("content") for delta in deltas)
        return any(map(_parts, deltas))

    def calls_in_tail(self, tail: list[Any]) -> list[Proposal]:
        return [call.proposal for call in _assembled(tail)]

    def edit_tail(self, tail: list[Any], refusals: Refusals) -> list[Any]:
        calls = _assembled(tail)
        staying = [call for call, no in zip(calls, refusals, strict=True) if not no]
        _pass_signature(calls[0].parts, staying[0].parts if staying else [])
        places = {id(part): at for at, call in enumerate(staying) for part in call.parts}
        choices = list(_choices(tail))
        for choice in choices:
            delta = choice.get("delta") or {}
            parts = [part for part in listed(delta.get("tool_calls")) if id(part) in places]
            _keep(delta, [{**part, "index": places[id(part)]} for part in parts])
            if choice.get("finish_reason") and not staying:
                choice["finish_reason"] = "stop"
        _add_text(choices[0]["delta"], paragraphs(refusals, follows_text=self._has_text))
        return tail

    def empty_event(self) -> Any:
        return {**self._envelope, "choices": [{"index": 0, "delta": {}, "finish_reason": None}]}
