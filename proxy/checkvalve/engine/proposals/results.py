"""Pairs the results in a request to a model with the calls that its last reply handed over."""

from msgspec import Struct

from checkvalve.engine.context import Context
from checkvalve.engine.conversations import stored
from checkvalve.engine.conversations.asking import Asked
from checkvalve.engine.proposals import handing
from checkvalve.engine.proposals.judging import Ruling
from checkvalve.store.base import Delete, Op
from checkvalve.wire.protocols.tool import result_reply
from checkvalve.wire.transcripts.base import Entry


class _Handed(Struct):
    id: str
    name: str
    calls: list[str]


def _key(turn: str) -> str:
    return f"handed:{turn}"


def expected(ctx: Context, asked: Asked, rulings: list[Ruling]) -> list[Op]:
    handed = [_Handed(r.proposal.id, r.proposal.name, r.calls) for r in rulings if not r.refusal]
    is_awaited = any(each.calls for each in handed)
    return [stored.put(ctx, _key(asked.turn.id), handed)] if is_awaited else []


async def take(ctx: Context, asked: Asked) -> None:
    """Before the model answers, so that its next proposals are judged on these outcomes."""
    results = [entry for entry in asked.transcript.news if entry.role == "result"]
    if not (results and asked.parent):
        return
    handed = await ctx.unseal(key := _key(asked.parent.id), list[_Handed]) or []
    paired = [(each, _take_result(each, results)) for each in handed]
    for each, result in paired:
        for call in each.calls if result else ():
            assert result
            await handing.conclude(ctx, call, result_reply(result.text, is_error=result.is_error))
    if handed and all(result for _, result in paired):
        ctx.background.spawn(ctx.store.commit([Delete(key)]))


def _take_result(handed: _Handed, results: list[Entry]) -> Entry | None:
    """Where the provider gives no ids, the results of one tool come in the order of its calls."""
    for at, result in enumerate(results):
        if result.id == handed.id if handed.id else result.tool == handed.name:
            return results.pop(at)
    return None
