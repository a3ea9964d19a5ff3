"""Finds the proposal that caused a call."""

from collections import defaultdict
from collections.abc import Sequence

from checkvalve.core.address import plain_segments
from checkvalve.core.http import Request
from checkvalve.core.links import Cause, Fit, Link, Proposed
from checkvalve.engine.context import Context
from checkvalve.engine.conversations import fitting, stored
from checkvalve.engine.conversations.stored import Open, Outcome, Sender
from checkvalve.engine.state.runs import lineage
from checkvalve.policy.routes import READ_METHODS
from checkvalve.wire.payload import Payload
from checkvalve.wire.protocols.base import Message

MOST_OPEN = 5000
MOST_FITS = 50  # an ambiguous call is judged once for each
_META_IDS = ("claudecode/toolUseId", "callId", "itemId")

Candidate = tuple[Open, list[str]]  # with the ids that its calls' replies had


class _Cache(dict[str, Open | Outcome]):
    """Neither ever changes once it is stored."""


def is_within(run: str, ancestor: str) -> bool:
    return f"{run}.".startswith(f"{ancestor}.")


async def open_proposals(ctx: Context, sender: Sender) -> list[Candidate]:
    """Those that this sender may be carrying out, the newest first."""
    oldest, cache = stored.OPEN_FOR - ctx.store.now(), ctx.local(_Cache)
    listed = await ctx.store.members(sender.open_index, up_to=oldest, limit=MOST_OPEN)
    known = {name: cache.get(name) for name, _ in listed}
    new = [name for name, entry in known.items() if entry is None]
    outcomes = [name for name in new if name.startswith(stored.outcome_key(""))]
    for name, outcome in (await stored.load(ctx, outcomes, Outcome)).items():
        known[name], outcome.sights = outcome, []  # they may be large, and linking needs none
    known |= await stored.load(ctx, [name for name in new if not known[name]], Open)
    if len(cache) + len(new) > 2 * MOST_OPEN:
        cache.clear()
    cache.update({name: entry for name in new if (entry := known[name])})
    learnt = defaultdict[tuple[str, int], list[str]](list)
    for outcome in (entry for entry in known.values() if isinstance(entry, Outcome)):
        for turn, slots in outcome.slots.items():
            for slot in slots:
                learnt[turn, slot] += outcome.learnt
    return [
        (entry, learnt.get((entry.turn, entry.slot), []))
        for entry in known.values()
        if isinstance(entry, Open) and _may_be_of(sender, entry)
    ]


def _may_be_of(sender: Sender, proposal: Open) -> bool:
    """What one customer's run has proposed, another's does not carry out."""
    one, other = sender.run, proposal.callers_run
    return not sender.is_named or is_within(one, other) or is_within(other, one)


def nearby(sender: Sender, candidates: Sequence[Candidate]) -> tuple[str, list[Candidate]]:
    """Those that were made for the same incoming request, or else in the same trace."""
    for hint in ("request", "trace"):
        value = getattr(sender, hint)
        if value and (found := [each for each in candidates if getattr(each[0], hint) == value]):
            return hint, found
    return "", []


def _choose(
    sender: Sender, call: fitting.Shown, candidates: Sequence[Candidate]
) -> tuple[str, list[Open]]:
    ids = [value for name in _META_IDS if isinstance(value := sender.meta.get(name), str)]
    if named := [each for each in candidates if any(value in each[0].ids for value in ids)]:
        hint, near, candidates = "id", named, []
    else:
        hint, near = nearby(sender, candidates)
    if matches := fitting.best(call, near):
        return hint, [match.proposal for match in matches]
    matches = fitting.best(call, candidates)
    found = [match.proposal for match in matches]
    if near:  # a worker may carry the id of the request that once started it
        return hint, [*(proposal for proposal, _ in near), *found]
    if any(sender.request and match.proposal.request and not match.is_whole for match in matches):
        return "ambiguous", found  # a later request may carry a proposal out, or be unrelated
    return "reply" if any(match.by_reply for match in matches) else "values", found


async def link(
    ctx: Context, sender: Sender, request: Request, payload: Payload, message: Message, base: str
) -> Link:
    """`base` is the path of the API's base URL. Raises StoreError."""
    operations = message.operations
    is_protocol_only = operations and all(operation.plumbing for operation in operations)
    if is_protocol_only or not (candidates := await open_proposals(ctx, sender)):
        return Link(sender.run)
    own = [operation.args for operation in operations if operation.args is not None]
    call = await ctx.background.compute(
        payload.is_large,
        fitting.Shown.of,
        plain_segments(request.path)[len(plain_segments(base)) :],
        own or payload.inputs(())["args"] or payload.json,
        [operation.name for operation in operations if operation.protocol == "mcp"],
        request.method not in READ_METHODS,
    )
    by, proposals = _choose(sender, call, candidates)
    fits: dict[str, Fit] = {}
    for each in proposals:  # of one conversation's turns, the newest has replaced the others
        fit = fits.setdefault(each.run, Fit(each.run, each.believer, each.turn, each.place, []))
        fit.slots += [each.slot] if each.turn == fit.turn else []
    if not fits:
        return Link(sender.run)
    # A proposal that a sub-agent is carrying out leaves the calls to that one.
    above = {ancestor for run in fits for ancestor in lineage(run)[:-1]}
    inner = [fit for fit in fits.values() if fit.run not in above]
    if len(inner) > 1 or by == "ambiguous":
        if len(fits) > MOST_FITS:
            return Link(sender.run, "crowded")
        return Link(sender.run, "ambiguous", list(fits.values()))
    return Link(sender.run, by, inner, *await _details(ctx, inner[0]))


async def _details(ctx: Context, fit: Fit) -> tuple[Cause | None, Proposed | None]:
    names = [key(fit.turn, fit.slots[0]) for key in (stored.cause_key, stored.args_key)]
    words, args = await ctx.store.read(names)
    if not (words and args):
        return None, None
    cause = ctx.vault.load(names[0], words, Cause)
    if len(fit.slots) > 1:
        return Cause(cause.user, cause.said, None), None
    return cause, ctx.vault.load(names[1], args, Proposed)
