"""Waivers, as reviewers make, join, list and revoke them. `holds.waivers` uses them."""

import contextlib
import re
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import asdict, replace

from checkvalve.core.call import Caller
from checkvalve.core.errors import NotFound, Unreadable, UsageError, WrongState
from checkvalve.core.ids import new_id
from checkvalve.core.values import parse_duration
from checkvalve.engine.admin.views import WaiverView
from checkvalve.engine.context import Context
from checkvalve.engine.holds import waivers
from checkvalve.engine.holds.quorum import Need
from checkvalve.engine.holds.waivers import Stored
from checkvalve.eventlog import events
from checkvalve.eventlog.events import OperatorEvent, Waiver
from checkvalve.masking.masker import MASK
from checkvalve.policy.compiling.expressions import DECIDING
from checkvalve.policy.expressions import CompileError
from checkvalve.policy.model import DAY, Action
from checkvalve.policy.reading.shape import suggestion
from checkvalve.policy.redactor import Redactor
from checkvalve.store.base import Conflict, Index, Op

_LONGEST = 366 * DAY
_LITERAL = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|\b\d\w*""")
# `.name`, `['name']` or `'name':`. By the text, as a macro's variable hides what it reads.
_FIELD = re.compile(r"""\.\??\s*(\w+)|\[\??\s*['"](.*?)['"]|['"]([^'"]*)['"]\s*:""")


class Order(Struct, forbid_unknown_fields=True, rename={"lasts": "for"}):
    """What a reviewer asks for."""

    action: str = ""
    agent: str | None = None
    run: str | None = None
    when: str | None = None
    lasts: str = ""
    uses: int | None = None
    note: str = ""
    reviewer: str = ""


async def create(ctx: Context, order: Order, author: str, *, proven: bool) -> WaiverView:
    """`proven`: the name comes from a reviewer's own token."""
    action, now = _check(ctx, order), ctx.store.now()
    waiver = Waiver(
        id=new_id("w"),
        action=order.action,
        agent=order.agent,
        run=order.run,
        when=order.when,
        uses=order.uses,
        author=author,
        approvers=[author] if proven else [],
        note=Redactor(ctx.policy).fields(order.note.strip()),
        created_at=now,
        expires_at=now + _lifetime(order.lasts),
        revoked_by=None,
    )
    needs = _needs(action, [])
    if all(needs) and not (proven and any(need and need.admits(author) for need in needs)):
        who = " or of ".join(dict.fromkeys(map(str, needs)))
        raise WrongState(
            f"a hold of {order.action} needs the approval of {who}, and so does its waiver; each "
            "uses their own token in CHECKVALVE_TOKEN"
        )
    old = await ctx.store.members(waivers.INDEX, up_to=now - ctx.keep)
    await ctx.store.commit(
        [
            *(Index(waivers.INDEX, member, None) for member, _ in old),
            Index(waivers.INDEX, f"{waiver.id} {waiver.action}", waiver.expires_at),
            *_saved(ctx, waiver, "waiver_created", author),
        ]
    )
    return _view(ctx, waiver, 0)


async def approve(ctx: Context, waiver_id: str, name: str, *, proven: bool) -> WaiverView:
    """Adds a reviewer's authority to it."""

    def change(waiver: Waiver) -> Waiver:
        if not proven:
            raise WrongState("only a reviewer's own token, in CHECKVALVE_TOKEN, can approve it")
        if name.casefold() in map(str.casefold, waiver.approvers):
            raise WrongState(f"{name} has approved {waiver.id} already")
        return replace(waiver, approvers=[*waiver.approvers, name])

    return await _change(ctx, waiver_id, "waiver_approved", name, change)


async def revoke(ctx: Context, waiver_id: str, name: str) -> WaiverView:
    """Anyone may, as anyone may deny."""
    return await _change(
        ctx, waiver_id, "waiver_revoked", name, lambda waiver: replace(waiver, revoked_by=name)
    )


async def listed(ctx: Context, *, ended_too: bool) -> list[WaiverView]:
    """The oldest first."""
    members = await ctx.store.members(waivers.INDEX, limit=2**31)
    found = await waivers.load(ctx, [member.partition(" ")[0] for member, _ in members])
    views = [_view(ctx, each.waiver, each.used) for each in found]
    views.sort(key=lambda view: view.created_at)
    return [view for view in views if ended_too or view.is_open]


async def _change(
    ctx: Context, waiver_id: str, kind: str, by: str, change: Callable[[Waiver], Waiver]
) -> WaiverView:
    while True:
        stored = await _get(ctx, waiver_id)
        if not (view := _view(ctx, stored.waiver, stored.used)).is_open:
            raise WrongState(f"{waiver_id} is {view.state}")
        waiver = change(stored.waiver)
        with contextlib.suppress(Conflict):
            await ctx.store.commit([stored.unchanged, *_saved(ctx, waiver, kind, by)])
            return _view(ctx, waiver, stored.used)


async def _get(ctx: Context, waiver_id: str) -> Stored:
    if found := await waivers.load(ctx, [waiver_id]):
        return found[0]
    raise NotFound(f"there is no waiver {waiver_id}; `checkvalve waiver list` shows them")


def _saved(ctx: Context, waiver: Waiver, kind: str, by: str) -> list[Op]:
    now = ctx.store.now()
    event = OperatorEvent(kind=kind, at=now, by=by, waiver=_shown(ctx, waiver))
    return [
        ctx.vault.put(waivers.key(waiver.id), waiver, waiver.expires_at - now + ctx.keep),
        events.of_operator(event, events.WAIVERS),
    ]


def _actions(ctx: Context) -> dict[str, Action]:
    apis = ctx.policy.apis.values()
    return {f"{api.name}.{name}": action for api in apis for name, action in api.actions.items()}


def _check(ctx: Context, order: Order) -> Action:
    actions = _actions(ctx)
    if not (action := actions.get(order.action)):
        meant = [name for name in actions if name.partition(".")[2] == order.action]
        hint = f"Did you mean {meant[0]!r}?" if meant else suggestion(order.action, actions)
        raise UsageError(f"there is no action {order.action!r}; write API.ACTION. {hint}")
    if not order.note.strip() or len(order.note) > 2000:
        raise UsageError("a waiver needs a reason of up to 2000 characters; give it with --note")
    if order.uses is not None and not 1 <= order.uses <= 10**9:
        raise UsageError("uses must be from 1 to a billion; leave it out for any number")
    try:
        Caller("any" if order.agent is None else order.agent, order.run).check()
    except Unreadable as problem:
        raise UsageError(str(problem)) from None
    if order.when is not None:
        _check_condition(order.when, action)
    return action


def _check_condition(source: str, action: Action) -> None:
    try:
        reads = waivers.condition(source).reads
    except (CompileError, UnicodeError) as error:
        raise UsageError(
            f"the condition does not compile: {error}. Write it as in a rule, such as "
            f"`args.amount <= 5000`. It sees {', '.join(DECIDING)}"
        ) from None
    for name, defined in (("state", action.state), ("vars", action.vars)):
        for entry in reads.get(name) or ():
            if entry not in defined:
                hint = suggestion(entry, defined) if defined else "It has none."
                raise UsageError(f"the action has no {name}.{entry}. {hint}")


def _lifetime(text: str) -> float:
    if not text:
        raise UsageError("a waiver needs an expiry; give one such as --for 2h")
    try:
        seconds = parse_duration(text.strip())
    except ValueError as error:
        raise UsageError(str(error)) from None
    if not 0 < seconds <= _LONGEST:
        raise UsageError("a waiver lasts more than 0s and at most 366d; for good, edit the policy")
    return seconds


def _needs(action: Action, approvers: list[str]) -> list[Need | None]:
    """For each way in which the action can be held, whose approval is still missing."""
    needs: list[Need | None] = []
    for rule in (rule for rule in action.every_rule if rule.kind == "hold" and not rule.shadow):
        given = sum(not rule.reviewers or name in rule.reviewers for name in approvers)
        left = tuple(name for name in rule.reviewers if name not in approvers)
        is_met = given >= rule.approvals or (rule.approvals == 1 and not rule.reviewers)
        needs.append(None if is_met else Need(rule.approvals - given, left))
    is_limited = any(limit.then == "hold" for limit in action.limits)
    return [*needs, None] if is_limited or not needs else needs


def _shown(ctx: Context, waiver: Waiver) -> Waiver:
    """A condition on a secret field holds the secret."""
    if not waiver.when:
        return waiver
    names = map("".join, _FIELD.findall(waiver.when))
    if any(map(ctx.policy.masker.hides, names)):
        return replace(waiver, when=_LITERAL.sub(MASK, waiver.when))
    return replace(waiver, when=Redactor(ctx.policy).fields(waiver.when, clip=False))


def _view(ctx: Context, waiver: Waiver, used: int) -> WaiverView:
    api, _, name = waiver.action.partition(".")
    action = ctx.action(api, name)
    needs = _needs(action, waiver.approvers) if action else [None]
    state = "pending" if all(needs) else "active"
    if waiver.revoked_by:
        state = "revoked"
    elif waiver.uses and used >= waiver.uses:
        state = "used up"
    elif waiver.expires_at <= ctx.store.now():
        state = "expired"
    missing = list(dict.fromkeys(str(need) for need in needs if need))
    return WaiverView(**asdict(_shown(ctx, waiver)), used=used, state=state, needs=missing)
