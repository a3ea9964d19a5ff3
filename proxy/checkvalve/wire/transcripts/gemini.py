"""Gemini's generateContent. It takes each name in camel case or with underscores."""

from typing import Any

import msgspec
from msgspec import Raw

from checkvalve.core.values import ABSENT, dig
from checkvalve.wire.transcripts.base import (
    Entry,
    Format,
    Proposal,
    Reader,
    Transcript,
    as_text,
    changed,
    fields,
    listed,
    text_of,
    word,
)

CALL = ("functionCall", "function_call")
_RESULT = ("functionResponse", "function_response")
SIGNATURE = ("thoughtSignature", "thought_signature")
_SYSTEM = ("systemInstruction", "system_instruction")
_ONE_ALPHABET = str.maketrans("-_", "+/", "=")  # clients send a signature back in either base64


def either(data: Any, names: tuple[str, str]) -> Any:
    return data.get(names[0]) or data.get(names[1])


def _proposals(parts: list[Any]) -> list[Proposal]:
    return [
        Proposal(
            word(call.get("id")),
            word(call["name"]),
            call.get("args"),
            word(either(part, SIGNATURE)).translate(_ONE_ALPHABET)[-200:],
        )
        for part in parts
        if (call := either(part, CALL))
    ]


class _Result(Entry):
    """Its content is data, and is made into text only when that is asked for."""

    @property
    def text(self) -> str:
        return as_text(self.content)


class _Reader(Reader):
    def whole(self, reply: Any) -> None:
        """A stream that was not asked for as events is a list of them."""
        for event in reply if isinstance(reply, list) else [reply]:
            self.event(event)
        self.is_finished = True

    def event(self, event: Any) -> None:
        for candidate in listed(event.get("candidates")):
            if not candidate.get("index"):
                parts = listed((candidate.get("content") or {}).get("parts"))
                self.pieces += map(text_of, parts)
                self.proposals += _proposals(parts)
                self.is_finished |= bool(candidate.get("finishReason"))


class Gemini(Format):
    name, history, reader = "generateContent", "contents", _Reader
    endings = (":generateContent", ":streamGenerateContent")

    def transcript(self, body: Any) -> Transcript:
        system = either(body, _SYSTEM)
        entries = [Entry("system", system.get("parts"))] if system else []
        for at, message in enumerate(listed(body["contents"])):
            parts = listed(message.get("parts"))
            if message.get("role") == "model":
                entries.append(Entry("model", parts, at, _proposals(parts)))
                continue
            for result in filter(None, (either(part, _RESULT) for part in parts)):
                answers, tool = word(result.get("id")), word(result.get("name"))
                entries.append(_Result("result", result.get("response"), at, id=answers, tool=tool))
                entries[-1].is_error = dig(result, "response.error") not in (None, ABSENT)
            if rest := [part for part in parts if not either(part, _RESULT)]:
                entries.append(Entry("user", rest, at))
        return Transcript(entries)

    def with_note(self, message: Raw, note: str) -> list[Any]:
        """Inside the last result, as a user's text would start a new turn."""

        def into_result(result: Raw) -> dict[str, Any]:
            found = fields(result)
            response = fields(found["response"]) if "response" in found else {}
            return {**found, "response": {**response, "checkvalve": note}}

        def add(given: Raw) -> list[Any]:
            parts = msgspec.json.decode(given, type=list[Raw])
            for at in reversed(range(len(parts))):
                for name in fields(parts[at]).keys() & _RESULT:
                    parts[at] = changed(parts[at], name, into_result)
                    return parts
            return [*parts, {"text": note}]

        return [changed(message, "parts", add)]
