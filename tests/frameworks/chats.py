"""Conversations with a service, in which the test speaks for both the customer and the model."""

import asyncio
import queue
import re
import uuid
from concurrent.futures import Future
from pathlib import Path

from aiohttp import web

from tests.support.model import Say

_HERE = Path(__file__).parent
_PYTHON = _HERE / ".venv/bin/python"
# Each takes PORT HELPDESK MODEL, and has the pack of the API that it speaks.
SERVICES = {
    "openai-agents": ("openai", [_PYTHON, _HERE / "services/on_openai_agents.py"]),
    "langgraph": ("anthropic", [_PYTHON, _HERE / "services/on_langgraph.py"]),
    "pydantic-ai": ("gemini", [_PYTHON, _HERE / "services/on_pydantic_ai.py"]),
    "ai-sdk": ("openai", ["node", _HERE.parent / "node/on_ai_sdk.mjs"]),
}
_chats = {}


async def script(asked):
    """The model's: it waits until the test says what to answer."""
    answer = Future()
    _chats[asked.texts("user")[0]].news.put((asked, answer))
    return await asyncio.wrap_future(answer)


class Chat:
    """Between the test's steps, it either waits for the model or has ended its turn."""

    def __init__(self, post, recipe=True):
        self.name, self.news = f"chat-{uuid.uuid4().hex[:8]}", queue.Queue()
        self._post, self._recipe = post, recipe
        self.asked = self.ended = self._answer = None
        _chats[self.name] = self

    def start_turn(self):
        message = "Go on." if self.asked else self.name
        reply = self._post({"conversation": self.name, "message": message, "recipe": self._recipe})
        reply.add_done_callback(self.news.put)
        return self

    def calls(self, tool, **args):
        self._answer.set_result(Say(calls=[(tool, args)]))
        return self

    def end_turn(self):
        self._answer.set_result(Say("Done."))
        return self

    def crash(self):
        self._answer.set_exception(web.HTTPBadRequest())
        return self

    def wait(self):
        news = self.news.get(timeout=90)
        if isinstance(news, Future):
            self.ended, self._answer = news.result(), None
        else:
            self.ended, (self.asked, self._answer) = None, news
        return self

    @property
    def verdict(self):
        """As the model was told it; `ok` for a result that is no refusal."""
        if self.ended is not None:
            return f"ended: {self.ended.text}"
        found = re.search(r"\(Checkvalve: (\w+)", self.asked.results[-1])
        return found[1] if found else "ok"


def together(chats):
    """Lets all of them take their step before it waits for any."""
    return [chat.wait() for chat in list(chats)]


def verdicts(chats):
    return [chat.verdict for chat in together(chats)]
