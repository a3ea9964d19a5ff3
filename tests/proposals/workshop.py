"""An agent with tools of its own, in this process, and a provider that checks what it is sent."""

import functools
import json

from checkvalve.core.http import Bounds
from checkvalve.engine.admin.items import revision
from checkvalve.policy.loader import load
from checkvalve.policy.sources import Source
from checkvalve.wire.transcripts.replies import Incoming
from tests.conversations import desk
from tests.support.model import follow_plan

HEAD = "version: 1\napi: local\nupstream: model\n"
SHELL = """
holds: {wait: 0s}
actions:
  shell:
    match: tool shell
    schema: {type: object, required: [command], properties: {command: {type: string}}}
    rules:
      - {block: "args.command.contains('wipe')", reason: Nothing is wiped.}
      - {hold: "args.command.contains('push')", reason: A push needs a person.}
"""


def shell(command):
    return "shell", {"command": command}


@functools.cache
def _policy(texts):
    files = [(f"{a}.yaml", desk._MODEL_POLICY.format(a, port)) for a, port in desk.MODELS.items()]
    files.append(("desk.yaml", desk.POLICY + "credentials: {headers: {}}"))
    for at, text in enumerate(texts):
        files.append((f"{at}.yaml", HEAD.replace("local", "local" + "2" * at) + text))
    return load([Source(name, text.encode()) for name, text in files])


class Workshop(desk.Desk):
    def __init__(self, *policies, script=follow_plan, **options):
        super().__init__(script, **options)
        self._policy = _policy(policies or (SHELL,))

    async def approve(self, call):
        shown = revision(await self.ctx.ledger.get(call))
        await self.review.approve(call, "ana", "", proven=True, shown=shown)

    async def held(self):
        return [item.id for item in await self.review.items()]

    async def kinds(self):
        """Of the events of each call to a tool."""
        calls = {}
        for event in await self.events():
            if event.get("api", "").startswith("local"):
                calls.setdefault(event["call"], []).append(event["kind"])
        return list(calls.values())


class Talk(desk.Chat):
    """Goes by the whole reply that it was given. `ran` has the tools that it has run."""

    def __init__(self, *given, **options):
        super().__init__(*given, **options)
        self.ran, self.result = [], "fine"
        self.desk.wholes = _Replies(self.whole_of)

    def whole_of(self, body):
        return json.loads(body)

    async def act(self):
        self.ran += [(name, args) for _, name, args in self.pending]
        self.results([self.result] * len(self.pending))

    @property
    def said(self):
        return self.last.body.decode()


class _Replies(dict):
    def __init__(self, pop):
        self.pop = pop


def heard(form, reply):
    """The text and the calls of a reply, streamed or not."""
    incoming = Incoming(form, reply.headers, Bounds())
    incoming.feed(reply.body)
    incoming.end()
    return incoming.reader.text, [(call.name, call.args) for call in incoming.reader.proposals]
