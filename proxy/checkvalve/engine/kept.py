"""The exact request of a held or unknown call, sealed with all it takes to pick it up again."""

from dataclasses import astuple
from typing import Any

import msgspec
from msgspec import Struct

from checkvalve.core.http import Headers, Request
from checkvalve.core.links import Link
from checkvalve.core.origins import Origin
from checkvalve.core.verdicts import Machine, MachineId, Ref
from checkvalve.engine.context import Context
from checkvalve.engine.stages import Judged
from checkvalve.engine.state import keys
from checkvalve.engine.state.claims import Waited
from checkvalve.engine.state.transaction import Transaction
from checkvalve.policy.staleness import Watched
from checkvalve.wire.compression import too_large


class Kept(Struct):
    """What a call was judged on. It is stored beside its request."""

    request: tuple[str, str, str, list[tuple[str, str]]]  # method, origin, target and headers
    base: str
    has_body: bool
    state: dict[str, Any]
    vars: dict[str, Any]
    watched: list[tuple[str, str, tuple[str, ...], Watched]]
    before: list[str] | None  # what the read-back found before the send
    policy: str  # the one that `steps` and `shares` point into
    machines: list[Machine]
    steps: list[tuple[MachineId, int, int]]
    shares: list[tuple[str, str, str, float | None, int]]
    callers_run: str = ""  # see `Account.run`
    memory_from: str = ""
    link: Link | None = None
    origins: list[Origin] = []
    waited: Waited | None = None

    @property
    def when_held(self) -> dict[Ref, Watched]:
        """The watched fields that its reviewer saw."""
        return {Ref(api, name, params): fields for api, name, params, fields in self.watched}


def keep(
    ctx: Context,
    plan: Judged,
    tx: Transaction,
    watched: dict[Ref, Watched],
    before: list[str] | None = None,
    waited: Waited | None = None,
) -> None:
    request = plan.call.request
    body = request.body if isinstance(request.body, bytes) else None
    if body is None and plan.api.hold_release == "send":  # else the agent brings it again
        raise too_large(ctx.bounds.size)
    kept = Kept(
        request=(request.method, request.origin, request.target, list(request.headers.items())),
        base=plan.call.base,
        has_body=body is not None,
        state=plan.facts.state,
        vars=plan.decision.vars,
        watched=[(ref.api, ref.resource, ref.params, fields) for ref, fields in watched.items()],
        before=before,
        policy=plan.policy.hash,
        machines=list(plan.facts.machines.values()),
        steps=list(map(astuple, plan.decision.steps)),
        shares=list(map(astuple, plan.decision.shares)),
        callers_run=plan.account.run,
        memory_from=plan.call.memory_from,
        link=plan.call.link,
        origins=plan.facts.origins.answers if plan.facts.origins else [],
        waited=waited,
    )
    tx.keep_while_open(ctx.vault.put(keys.request(plan.call.id), kept, body=body or b""))


async def load(ctx: Context, call_id: str) -> tuple[Request, Kept] | None:
    key = keys.request(call_id)
    (entry,) = await ctx.store.read([key])
    if entry is None:
        return None
    data, body = ctx.vault.open(key, entry.value)
    kept = msgspec.convert(data, Kept)
    method, origin, target, headers = kept.request
    return Request(method, origin, target, Headers(headers), body), kept
