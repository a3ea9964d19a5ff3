"""A proposal, under `upstream: model`. Its body is its arguments, and its reply is its result."""

from collections.abc import Sequence
from typing import Any

from checkvalve.core import tools
from checkvalve.core.call import Operation
from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Bounds, Headers, Reply, Request
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.wire.jsontext import parse_json
from checkvalve.wire.payload import Payload
from checkvalve.wire.protocols.base import Answer, Message

_FAILED = 500


def result_reply(text: str, *, is_error: bool) -> Reply:
    return Reply(_FAILED if is_error else 200, Headers(), text.encode(errors="replace"))


class ToolMessage(Message):
    def __init__(self, request: Request, payload: Payload) -> None:
        if not (name := tools.name_in(request)):
            reason = "This policy is for the tool calls in a model's replies, and takes no request."
            self.problem = Refusal(Verdict.BLOCKED, reason)
            return
        try:
            if not isinstance(args := payload.body(), dict):
                raise Unreadable("A tool's arguments must be a JSON object.")
        except Unreadable as error:
            self.problem, args = error, {}
        self.operations = [Operation(tools.PROTOCOL, name, "write", args)]

    def meaning(self, payload: Payload, ignore: Sequence[str]) -> Any:
        return [self.operations[0].name, payload.meaning(ignore)]

    def answer(self, reply: Reply, bounds: Bounds, operation: Operation | None) -> Answer:
        text, is_error = reply.body.decode(), reply.status == _FAILED
        try:
            body = parse_json(text, bounds.depth)
        except Unreadable:
            return Answer(reply, text, is_error)
        return Answer(reply, body, is_error, is_data=not is_error, value=body)
