"""Gets a verdict for each proposal of a reply, by making it a call to the engine."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from checkvalve.core import tools
from checkvalve.core.call import Caller, Operation
from checkvalve.core.http import CALL_HEADER, VERDICT_HEADER, Reply, Request
from checkvalve.core.lifecycle import State
from checkvalve.core.links import Fit, Link, Proposed
from checkvalve.core.verdicts import Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.conversations import stored
from checkvalve.engine.conversations.asking import Asked
from checkvalve.engine.conversations.listening import cause_of
from checkvalve.engine.ports import Client, Nobody
from checkvalve.engine.proposals import handing
from checkvalve.policy.model import Api, Policy
from checkvalve.wire.transcripts.base import Proposal

Submit = Callable[[Request, Caller, Client], Awaitable[None]]  # `Engine.handle`

_HEAD_START = 0.5  # a proposal that takes longer is being held, and the next need not wait for it


@dataclass
class Ruling:
    proposal: Proposal
    calls: list[str] = field(default_factory=list)  # one in each policy that has let it go
    refusal: str = ""  # the text that takes its place


class _Hearing(Nobody):
    """The client of a proposal's call. It waits for as long as the agent does."""

    def __init__(self, agent: Client) -> None:
        self._agent = agent
        self.reply: Reply | None = None

    @property
    def connected(self) -> bool:  # type: ignore[override]
        return self._agent.connected

    async def send(self, reply: Reply) -> bool:
        self.reply = reply
        return True


def judges_of(policy: Policy, name: str) -> list[Api]:
    """The policies that have a say on a tool. Each must let it go."""
    operation, apis = Operation(tools.PROTOCOL, name, "write", {}), policy.tool_apis
    naming = [api.name for api in apis if api.action_router.find("", None, operation)]
    return [
        api
        for api in apis
        if api.name in naming
        or api.default_action.limits
        or api.default_action.rules
        or not (naming or api.unmatched["write"] == "allow")
    ]


@dataclass
class Judging:
    ctx: Context
    asked: Asked
    submit: Submit
    agent: Client

    async def rule_on(self, proposals: list[Proposal], said: str) -> list[Ruling]:
        rulings = list(map(Ruling, proposals))
        if proposals and self.asked.closing:  # it stores what the turn has shown the model
            await asyncio.wait([self.asked.closing])
        async with asyncio.TaskGroup() as group:
            for slot, ruling in enumerate(rulings):
                task = group.create_task(self._rule(ruling, slot, said))
                await asyncio.wait([task], timeout=_HEAD_START)
        return rulings

    async def _rule(self, ruling: Ruling, slot: int, said: str) -> None:
        ctx, turn, proposal = self.ctx, self.asked.turn, ruling.proposal
        apis = judges_of(ctx.policy, proposal.name)
        if not (apis := apis or ctx.policy.tool_apis[: proposal.args is None]):
            return
        link = Link(
            turn.callers_run,
            "proposal",
            [Fit(turn.run, turn.believer, turn.id, turn.place, [slot])],
            cause_of(ctx, turn, said, proposal),
            Proposed(proposal.id, proposal.name, proposal.args),
        )
        cause = stored.put(ctx, stored.judged_cause_key(turn.id, slot), link.cause)
        ctx.background.spawn(ctx.store.commit([cause]))
        caller = Caller(self.asked.sender.agent, turn.run, link=link)
        watched = turn.told.calls if turn.told else {}  # `--brief` tells what becomes of them
        for api in apis:
            request = tools.as_request(api.name, proposal.name, proposal.given)
            await self.submit(request, caller, hearing := _Hearing(self.agent))
            if not (reply := hearing.reply) or reply.headers[VERDICT_HEADER] != Verdict.ALLOWED:
                why = json.loads(reply.body)["message"] if reply else "The agent has left."
                ruling.refusal = f"The tool {proposal.name} was not run. {why}"
                if reply and reply.headers[VERDICT_HEADER] == Verdict.HELD:
                    watched[reply.headers[CALL_HEADER]] = f"tool {proposal.name}", State.HELD
                await self.take_back(ruling, f"The policy for {api.name} did not let it go.")
                return
            ruling.calls.append(reply.headers[CALL_HEADER])
            watched.pop(ruling.calls[-1], None)  # the model will have the tool's own result

    async def take_back(self, ruling: Ruling, why: str) -> None:
        while ruling.calls:
            await handing.take_back(self.ctx, ruling.calls.pop(), why)
