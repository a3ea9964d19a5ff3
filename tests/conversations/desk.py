"""A support desk in this process: the engine, a scripted model, a ticket API, and chat clients."""

import asyncio
import copy
import functools
import json
from urllib.parse import urlsplit

from checkvalve.authoring.testing.bench import Agent
from checkvalve.authoring.testing.clock import MemoryStore
from checkvalve.core.call import Caller
from checkvalve.core.http import Bounds, Headers, Reply, Request
from checkvalve.core.run_sources import Dividing
from checkvalve.engine.admin.review import Review
from checkvalve.engine.build import Engine
from checkvalve.engine.recovery import Recovery
from checkvalve.history.reading import pages
from checkvalve.policy.loader import load
from checkvalve.policy.sources import Source
from checkvalve.store.vault import Vault
from tests.support.model import ScriptedModel, follow_plan
from tests.support.virtual import World

DESK = "http://127.0.0.1:9"
MODELS = {"openai": 10, "anthropic": 11, "gemini": 12}
POLICY = f"""
version: 1
api: desk
upstream: {DESK}
holds: {{wait: 0s}}
resources:
  ticket: {{read: "GET /tickets/{{id}}", watch: [status]}}
actions:
  update:
    match: PATCH /tickets/{{id}}
    state: {{ticket: ticket(path.id)}}
  credit:
    match: POST /tickets/{{id}}/credits
    state: {{ticket: ticket(path.id)}}
    rules:
      - {{block: args.amount > 1000, reason: That is too much.}}
      - {{hold: args.amount > 100, reason: A large credit.}}
    undo: {{send: "DELETE /credits/${{response.body.id}}"}}
  note:
    match: POST /tickets/{{id}}/notes
    state: {{ticket: ticket(path.id)}}
"""
_MODEL_POLICY = """
version: 1
api: {0}
upstream: http://127.0.0.1:{1}
transcript: {0}
approved_models: [small]
actions:
  generate: {{match: "POST /{{rest...}}", model: "response.body.?model.orValue('small')"}}
"""
TOOLS = {
    "get_ticket": lambda id: ("GET", f"/tickets/{id}", None),
    "set_status": lambda id, status: ("PATCH", f"/tickets/{id}", {"status": status}),
    "credit": lambda id, amount: ("POST", f"/tickets/{id}/credits", {"amount": amount}),
    "note": lambda id, text: ("POST", f"/tickets/{id}/notes", {"text": text}),
}


def virtual(test):
    """Runs a coroutine on the virtual clock."""

    @functools.wraps(test)
    def run(**given):
        with World() as world:
            world.run(test(**given))

    return run


@functools.cache
def _vault():
    return Vault("the key of a desk in process")


@functools.cache
def _policy(text):
    models = [(f"{a}.yaml", _MODEL_POLICY.format(a, port)) for a, port in MODELS.items()]
    return load([Source(name, rest.encode()) for name, rest in [("desk.yaml", text), *models]])


class Pieces:
    def __init__(self, status, kind, pieces, pause=0.0):
        self.head, self._pieces, self._pause = Reply(status, Headers()), list(pieces), pause
        self.head.headers["Content-Type"] = kind
        if kind == "application/json":
            self.head.headers["Content-Length"] = str(len(pieces[0]))

    async def read(self):
        await asyncio.sleep(self._pause)
        return self._pieces.pop(0) if self._pieces else b""

    def close(self):
        pass


class Desk:
    """It is also the engine's upstream. `writes` has those that reached the ticket API."""

    def __init__(self, script=follow_plan, policy=POLICY, bounds=None, **dividing):
        self.model, self._policy = ScriptedModel(script), _policy(policy)
        self._dividing, self._bounds = Dividing(conversations=True, **dividing), bounds or Bounds()
        self.tickets, self.writes, self.questions = {}, [], []
        self.wholes = {}  # by the bytes of a reply, streamed or not
        self.delay = lambda request: 0.01
        self.instead = None  # gives a reply in place of the upstream's, or None

    async def __aenter__(self):
        self.store = MemoryStore(1_800_000_000)
        await self.store.open()
        self.engine, self.other = (
            Engine(self._policy, self.store, _vault(), self, self._bounds) for _ in range(2)
        )
        self.ctx = self.engine.context
        self.ctx.dividing = self.other.context.dividing = self._dividing
        Recovery(self.engine).start()
        self.review = Review(self.ctx)
        return self

    async def __aexit__(self, *_):
        for engine in (self.engine, self.other):
            await engine.context.background.stop(0)
        await self.store.close()

    async def open(self, request, connect_timeout):
        body = request.body
        body = body if isinstance(body, bytes) else b"".join([piece async for piece in body])
        assert int(request.headers.get("Content-Length", len(body))) == len(body)
        await asyncio.sleep(self.delay(request))
        self.questions += [body] if request.origin != DESK else []
        if self.instead and (reply := self.instead(request)):
            return reply
        if request.origin != DESK:
            answer = await self.model.answer(request.path, request.headers, json.loads(body))
            self.wholes[b"".join(answer[1])] = self.model.whole
            return Pieces(200, *answer, pause=0.001)
        data = self.answer(request.method, request.path, json.loads(body or "null"))
        return Pieces(200, "application/json", [json.dumps(data).encode()])

    def answer(self, method, path, body):
        _, kind, name, *rest = [*path.split("/"), ""]
        self.writes += [(method, path, body)] if method != "GET" else []
        if kind != "tickets" or any(rest):
            return {"id": f"made_{len(self.writes)}"}
        ticket = self.tickets.setdefault(name, {"id": name, "status": "open"})
        ticket.update(body or {})
        return ticket

    async def call(self, method, url, body=None, headers=(), *, run="shop", stamp="", agent=None):
        """Models and tools go through different replicas, which share only the store."""
        parts, agent = urlsplit(url if "//" in url else DESK + url), agent or Agent()
        body = (
            body if isinstance(body, bytes) else b"" if body is None else json.dumps(body).encode()
        )
        origin, target = (
            f"http://{parts.netloc}",
            parts.path + "?" * bool(parts.query) + parts.query,
        )
        own = {"Content-Type": "application/json", "Authorization": f"Bearer key-{parts.port}"}
        request = Request(method, origin, target, Headers(own | dict(headers)), body)
        engine = self.engine if origin == DESK else self.other
        await engine.handle(request, Caller("agent", run, request=stamp), agent)
        return agent.reply

    async def events(self):
        await asyncio.sleep(0.1)
        return [event async for page in pages(self.store, None, None, None) for event in page]

    async def event(self, reply):
        name = reply.headers["Checkvalve-Call"]
        return next(e for e in await self.events() if e.get("call") == name and "policy" in e)

    async def run_of(self, reply):
        return (await self.event(reply))["run"]


def verdict(reply):
    return reply.headers["Checkvalve-Verdict"]


def plan(*calls, words="Please"):
    """A user's message that makes the scripted model propose these calls, one after the other."""
    return f"{words}: {json.dumps([call if isinstance(call, list) else [call] for call in calls])}"


class Chat:
    """A client that keeps the history. It takes the model's reply from the script, not the wire."""

    def __init__(self, desk, form="chat", *, stream=False, headers=(), **caller):
        self.desk, self.form, self.stream, self.caller = desk, form, stream, caller
        self.headers, self.items, self.extra = dict(headers), [], {}
        self.pending, self.replies, self.swallows = [], [], False

    def fork(self):
        other = copy.copy(self)
        other.items, other.replies = copy.deepcopy(self.items), []
        return other

    def user(self, text):
        part = {"parts": [{"text": text}]} if self.form == "gemini" else {"content": text}
        self.items.append({"role": "user", **part})

    async def ask(self, text=None, **options):
        """One request. Leaves the reply's proposals in `pending`."""
        if text:
            self.user(text)
        how = "streamGenerateContent" if self.stream else "generateContent"
        api, path, field = {
            "chat": ("openai", "/chat/completions", "messages"),
            "responses": ("openai", "/responses", "input"),
            "anthropic": ("anthropic", "/v1/messages", "messages"),
            "gemini": ("gemini", f"/v1beta/models/small:{how}", "contents"),
        }[self.form]
        body = {"model": "small", field: self.items, "stream": self.stream, **self.extra}
        url = f"http://127.0.0.1:{MODELS[api]}{path}"
        self.last = await self.desk.call("POST", url, body, self.headers, **self.caller, **options)
        self.pending = []
        if self.last.status == 200:
            self._take(self.desk.wholes.pop(self.last.body))
        return self.last

    def _take(self, whole):
        self.whole = whole
        if self.form == "chat":
            self.items.append(message := whole["choices"][0]["message"])
            calls = [{**call["function"], **call} for call in message.get("tool_calls", ())]
            self.pending = [(c["id"], c["name"], json.loads(c["arguments"])) for c in calls]
        elif self.form == "responses":
            self.items += whole["output"]
            calls = [item for item in whole["output"] if "call_id" in item]
            self.pending = [(c["call_id"], c["name"], json.loads(c["arguments"])) for c in calls]
        elif self.form == "anthropic":
            self.items.append({"role": "assistant", "content": whole["content"]})
            calls = [block for block in whole["content"] if "input" in block]
            self.pending = [(c["id"], c["name"], c["input"]) for c in calls]
        else:
            self.items.append(content := whole["candidates"][0]["content"])
            calls = [part["functionCall"] for part in content["parts"] if "functionCall" in part]
            self.pending = [(c.get("id"), c["name"], c["args"]) for c in calls]

    def results(self, texts):
        pairs = [
            (id_, name, text) for (id_, name, _), text in zip(self.pending, texts, strict=True)
        ]
        if self.form == "chat":
            self.items += [{"role": "tool", "tool_call_id": i, "content": t} for i, _, t in pairs]
        elif self.form == "responses":
            kind = {"type": "function_call_output"}
            self.items += [{**kind, "call_id": i, "output": t} for i, _, t in pairs]
        elif self.form == "anthropic":
            blocks = [{"type": "tool_result", "tool_use_id": i, "content": t} for i, _, t in pairs]
            self.items.append({"role": "user", "content": blocks})
        else:
            parts = [{"functionResponse": {"name": n, "response": {"out": t}}} for _, n, t in pairs]
            self.items.append({"role": "user", "parts": parts})

    async def act(self):
        """Carries the pending proposals out, and adds their results."""
        calls = (
            self.desk.call(*TOOLS[name](**args), **self.caller) for _, name, args in self.pending
        )
        self.replies += (replies := await asyncio.gather(*calls))
        hidden = "An error occurred while running the tool."
        self.results(
            [hidden if self.swallows and r.status >= 400 else r.body.decode() for r in replies]
        )
        return replies[-1]

    async def do(self, *calls, words="Please"):
        """A whole exchange. Gives the reply to its last call."""
        await self.ask(plan(*calls, words=words))
        while self.pending:
            await self.act()
            await self.ask()
        return self.replies[-1] if self.replies else self.last

    @property
    def notes(self):
        """Those in the latest request that reached the model."""
        return self.desk.model.asked[-1].texts("note")


def read(ticket):
    return "get_ticket", {"id": ticket}


def credit(ticket, amount):
    return "credit", {"id": ticket, "amount": amount}


def note(ticket, text):
    return "note", {"id": ticket, "text": text}


def set_status(ticket, status):
    return "set_status", {"id": ticket, "status": status}
