"""Notes which model serves a run. `decide` holds its writes once that was not an approved one."""

from collections.abc import Mapping

from checkvalve.core.values import as_text
from checkvalve.engine.context import Context
from checkvalve.engine.stages import Committed, Guard, Inspection, Matched, Result
from checkvalve.engine.state import keys
from checkvalve.engine.state.runs import lineage
from checkvalve.store.base import Entry, Op, Put


def _keys(matched: Matched) -> list[str]:
    runs = lineage(matched.call.run) if matched.policy.checks_models else []
    is_unlinked = matched.call.link and not matched.call.link.fits
    below = map(keys.unapproved_below, runs[-1:] if is_unlinked else ())
    return [*map(keys.unapproved_model, runs), *below]


def unapproved(matched: Matched, stored: Mapping[str, Entry | None]) -> str:
    return next((entry.value.decode() for entry in map(stored.get, _keys(matched)) if entry), "")


def _served_by(ctx: Context, sent: Committed, model: str) -> list[Op]:
    """A reply that names no model has not shown that it came from an approved one."""
    model, event = model or "(unnamed)", sent.record.event("model", ctx.store.now())
    run, name, event.model = sent.call.run, model[:200].encode(errors="replace"), model[:200]
    ops: list[Op] = [Put(keys.model(run), name, ctx.keep), sent.record.log(event)]
    if not sent.api.approves(model):
        ops.append(Put(keys.unapproved_model(run), name, ctx.keep))
        above = lineage(run)[:-1] if ctx.dividing.conversations else []
        ops += [Put(keys.unapproved_below(each), name, ctx.keep) for each in above]
    return ops


def _inspect(ctx: Context, sent: Committed, reply: Inspection, result: Result) -> None:
    if sent.action.model and not result.has_noted_model:
        model = sent.action.model.value(reply.scopes[0])
        if model or not reply.is_partial:
            result.if_applied += _served_by(ctx, sent, as_text(model) if model else "")
            result.has_noted_model = True


async def _settle(ctx: Context, sent: Committed, result: Result) -> None:
    if result.is_stream and sent.action.model and not result.has_noted_model:
        await ctx.commit_once(f"{sent.call.id}:model", _served_by(ctx, sent, ""))


GUARD = Guard(
    lambda policy, api, action, effect: action.model or policy.checks_models,
    keys=_keys,
    inspect=_inspect,
    settle=_settle,
    reads_streams=True,
)
