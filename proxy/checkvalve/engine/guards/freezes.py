"""The kill switch. A frozen run makes no call, and nor does any run below it."""

from msgspec import Struct

from checkvalve.core import codec
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.stages import Guard, Matched
from checkvalve.engine.state import keys
from checkvalve.engine.state.runs import lineage
from checkvalve.eventlog import events
from checkvalve.eventlog.events import OperatorEvent
from checkvalve.store.base import Delete, Expect, Index, Op, Put

EVERYTHING = "*"


class Freeze(Struct):
    run: str
    by: str
    why: str
    at: float


class RollbackJob(Struct):
    run: str
    by: str
    why: str
    to: str = ""  # the last call that stays

    def event(self, ctx: Context, kind: str) -> OperatorEvent:
        asked = codec.plain(self)
        return OperatorEvent(kind=kind, at=ctx.store.now(), policy=ctx.policy.hash, **asked)


class AlreadyFrozen(Refusal):
    """Shadow mode does not lift this: it is a person's switch, or an enforced policy's."""


class MustFreeze(Refusal):
    """The policy answers this call by freezing its run, and perhaps by rolling it back."""

    def __init__(self, reason: str, *, rolls_back: bool = False) -> None:
        super().__init__(Verdict.FROZEN, reason)
        self.rolls_back = rolls_back


def _keys(run: str) -> list[str]:
    return [keys.frozen(name) for name in (EVERYTHING, *lineage(run))]


def _screen(ctx: Context, matched: Matched) -> None:
    for entry in filter(None, map(matched.stored.get, _keys(matched.call.run))):
        freeze = codec.decode(entry.value, Freeze)
        what = "Everything" if freeze.run == EVERYTHING else f"The run {freeze.run}"
        raise AlreadyFrozen(Verdict.FROZEN, f"{what} is frozen. {freeze.why}".strip())


def not_frozen(run: str) -> list[Op]:
    """For a commit, so that a freeze also stops a call that was already being checked."""
    return [Expect(key, None) for key in _keys(run)]


def freeze(ctx: Context, run: str, by: str, why: str) -> list[Op]:
    now = ctx.store.now()
    event = OperatorEvent(kind="frozen", at=now, run=run, by=by, why=why, policy=ctx.policy.hash)
    put = Put(keys.frozen(run), codec.encode(Freeze(run, by, why, now)))
    # A full Redis lets a script go on if it begins with a deletion.
    return [Delete(put.key), put, Index(keys.FROZEN, run, now), events.of_operator(event)]


def freeze_and_roll_back(ctx: Context, job: RollbackJob) -> list[Op]:
    """Only stores the job. Whichever process sweeps next carries it out."""
    return [
        Put(keys.rollback(job.run), codec.encode(job)),
        Index(keys.ROLLBACKS, job.run, 0),
        *freeze(ctx, job.run, job.by, f"It is being rolled back. {job.why}".strip()),
        events.of_operator(job.event(ctx, "rollback")),
    ]


def rolled_back(ctx: Context, job: RollbackJob, left: int) -> Put:
    """The run stays frozen, and from now on its freeze says how the rollback ended."""
    ending = f"Its rollback did not undo {left} of its writes." if left else "It was rolled back."
    why = f"{ending} {job.why}".strip()
    return Put(keys.frozen(job.run), codec.encode(Freeze(job.run, job.by, why, ctx.store.now())))


async def in_force(ctx: Context, run: str) -> list[Freeze]:
    """Those that stop the run, the widest first."""
    return [codec.decode(e.value, Freeze) for e in await ctx.store.read(_keys(run)) if e]


def by_policy(ctx: Context, run: str, why: str, *, rolls_back: bool) -> list[Op]:
    if rolls_back:
        return freeze_and_roll_back(ctx, RollbackJob(run, "policy", why))
    return freeze(ctx, run, "policy", why)


GUARD = Guard(lambda *_: True, keys=lambda matched: _keys(matched.call.run), screen=_screen)
