"""A scripted conversation. It goes through the engine as a real one does, to a model of its own.

That model proposes whatever the test calls next. What it says otherwise is left out of the history.
"""

import itertools
import json
import re
from dataclasses import replace
from functools import cache
from typing import Any

from checkvalve.authoring.testing.bench import Agent, Bench, Got
from checkvalve.authoring.testing.upstream import Whole
from checkvalve.core.call import Caller
from checkvalve.core.http import Headers, Reply, Request
from checkvalve.core.values import compact
from checkvalve.core.verdicts import Verdict
from checkvalve.engine.ports import Response, Upstream
from checkvalve.policy.loader import load
from checkvalve.policy.model import Api, Policy
from checkvalve.policy.sources import Source
from checkvalve.wire.protocols.base import json_reply

MODEL = "checkvalve-scripted-model"

_ORIGIN = "http://scripted.invalid"
_POLICY = f"""
version: 1
api: {MODEL}
upstream: {_ORIGIN}
transcript: anthropic
actions: {{ask: {{match: POST /messages, effect: read, loops: false}}}}
"""
_SIGN = re.compile(r"\(Checkvalve: (\w+), call (\w+)\)$")


@cache
def _model_api() -> Api:
    return load([Source(MODEL, _POLICY.encode())]).apis[MODEL]


def with_model(policy: Policy) -> Policy:
    return replace(policy, apis={**policy.apis, MODEL: _model_api()})


class Model:
    """Stands in front of the test's upstream."""

    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        self.numbers = itertools.count(1)
        self.next: dict[str, Any] = {}  # the block that it answers with

    async def open(self, request: Request, connect_timeout: float) -> Response:
        if request.origin != _ORIGIN:
            return await self._upstream.open(request, connect_timeout)
        return Whole(json_reply({"content": [self.next]}))


class Talk:
    def __init__(self, bench: Bench, model: Model, agent: str, run: str) -> None:
        self._bench, self._model = bench, model
        self._name = f"talk-{next(model.numbers)}"
        self.caller = Caller(agent, run, request=self._name)  # which links its calls to it
        self.run = run  # the conversation's own, once it has begun
        self._system: list[dict[str, str]] = []
        self._messages: list[Any] = []
        self._open = ""

    async def say(self, role: str, text: str) -> None:
        if role == "system":
            self._system.append({"type": "text", "text": text})
        else:
            self._messages.append({"role": role, "content": text})
        await self._ask()

    async def propose(self, tool: str, args: Any) -> Got:
        """Gives what came of the proposal's call; with no id, if no policy has a say on it."""
        self._open, start = f"use_{next(self._model.numbers)}", len(self._bench.events)
        block = {"type": "tool_use", "id": self._open, "name": tool, "input": args}
        asked = await self._ask(block)
        if not asked.reply or asked.verdict != Verdict.ALLOWED:  # such as in a frozen run
            return asked
        events = [event for event in self._bench.events[start:] if event.api != MODEL]
        got = Got(events[-1].call if events else "", Verdict.ALLOWED, events)
        got.action = events[-1].action if events else None
        (answer,) = json.loads(asked.reply.body)["content"]
        if sign := _SIGN.search(answer.get("text", "")):
            got.verdict, got.id = sign.groups()
        else:
            self._messages.append({"role": "assistant", "content": [block]})
        return got

    async def report(self, result: Reply) -> None:
        """Of the latest proposal."""
        block = {"type": "tool_result", "tool_use_id": self._open, "is_error": result.status >= 400}
        self._messages.append(
            {"role": "user", "content": [block | {"content": result.body.decode()}]}
        )
        await self._ask()

    async def _ask(self, answer: dict[str, Any] | None = None) -> Got:
        self._model.next = answer or {"type": "text", "text": "I see."}
        headers = Headers({"Content-Type": "application/json", "Session-Id": self._name})
        body = compact({"system": self._system, "messages": self._messages}).encode()
        request = Request("POST", _ORIGIN, "/messages", headers, body)
        got = await self._bench.call(request, self.caller, Agent())
        self.run = got.events[0].run if got.events else self.run
        return got
