"""A call as an item of the queue: what a list shows of it."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

from checkvalve.core.ids import digest
from checkvalve.core.lifecycle import State
from checkvalve.core.values import shown
from checkvalve.engine.admin.views import CallItem
from checkvalve.engine.context import Context
from checkvalve.engine.holds import quorum
from checkvalve.engine.state import keys
from checkvalve.engine.state.items import exact_key
from checkvalve.engine.state.records import Record
from checkvalve.engine.state.runs import labels_in, lineage
from checkvalve.policy.redactor import Redactor
from checkvalve.store.base import Entry

_AMOUNT = re.compile(r"(?i)amount|total|price|cents|quantity|currency|(^|[._])(sum|value|qty)$")
_NAMES_A_THING = re.compile(r"(?i)(^|[._])(to|ids?)$|charge|customer|account|payee|destination")
_LOOKS_LIKE_AN_ID = re.compile(r"[A-Za-z]+[_-]\w+|\S+@\S+")
_MOST_NAMED = 4


def revision(record: Record) -> str:
    """Names what an approval would cover. It changes when the call is held again."""
    return digest(record.id, record.findings, record.approved, record.behind)[:8]


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each scalar with its dotted name. The members of a list share the list's."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from leaves(item, f"{path}.{name}" if path else name)
    elif isinstance(value, list):
        for item in value:
            yield from leaves(item, path)
    else:
        yield path, value


def _in_short(fields: list[tuple[str, Any]]) -> str:
    """A field's name is the agent's text too, and must not pass for a name and a value."""
    named = [
        f"{name if re.fullmatch(r'[A-Za-z0-9_.-]{1,60}', name) else shown(name, 60)}={shown(v, 60)}"
        for name, v in fields[:_MOST_NAMED]
    ]
    more = len(fields) - _MOST_NAMED
    return " ".join([*named, *([f"and {more} more"] if more > 0 else [])])


def subject_and_amount(url: str, args: dict[str, Any]) -> tuple[str, str]:
    """What a call is about and for how much, as far as the names of its arguments tell."""
    fields = sorted(leaves(args), key=lambda field: field[0].count("."))
    amounts = [field for field in fields if _AMOUNT.search(field[0])]
    amounts.sort(key=lambda field: field[0] != "amount")
    rest = [field for field in fields if not _AMOUNT.search(field[0])]
    rest.sort(
        key=lambda f: not (_NAMES_A_THING.search(f[0]) or _LOOKS_LIKE_AN_ID.fullmatch(str(f[1])))
    )
    return f"{urlsplit(url).path} {_in_short(rest)}".strip(), _in_short(amounts)


async def labels_of(ctx: Context, runs: Iterable[str | None]) -> dict[str | None, dict[str, str]]:
    """Each run's, with those that it has from its ancestors."""
    names = {run: list(map(keys.labels, lineage(run))) if run else [] for run in set(runs)}
    wanted = list({name for chain in names.values() for name in chain})
    found = dict(zip(wanted, await ctx.store.read(wanted), strict=True)) if wanted else {}
    redactor = Redactor(ctx.policy)
    return {run: redactor.fields(labels_in(map(found.get, chain))) for run, chain in names.items()}


async def items_of(ctx: Context, records: Sequence[Record]) -> list[CallItem]:
    labels = await labels_of(ctx, (record.run for record in records))
    exact = await ctx.store.read([exact_key(record.id) for record in records]) if records else []
    return [item_of(ctx, r, labels[r.run], e) for r, e in zip(records, exact, strict=True)]


def item_of(
    ctx: Context, record: Record, labels: dict[str, str] | None = None, exact: Entry | None = None
) -> CallItem:
    """It is redacted once more, as `redact` may have grown since the record was stored."""
    redactor = Redactor(ctx.policy, record.api, more=record.args)
    is_unknown = record.state is State.UNKNOWN or bool(record.unknown_at)
    args, url = redactor.fields(record.args, clip=False), redactor.url(record.url)
    exact_args = exact and redactor.fields(json.loads(exact.value), clip=False)
    subject, amount = subject_and_amount(url, exact_args or args)
    return CallItem(
        id=record.id,
        kind="unknown" if is_unknown else "hold",
        state=record.state,
        api=record.api,
        action=record.action,
        operation=record.operation or None,
        release="retry" if record.on_retry else "send",
        agent=record.agent,
        run=record.run,
        labels=labels or {},
        reason=redactor.text(record.reason),
        args=args,
        subject=subject,
        amount=amount,
        exact_args=exact_args,
        method=record.method,
        url=url,
        created_at=record.created_at,
        expires_at=None if is_unknown else record.expires_at or None,
        sent_at=record.sent_at or None,
        status=record.status or None,
        verdict=record.verdict or None,
        evidence=record.evidence or None,
        revision=revision(record),
        held_again=record.state is State.HELD and bool(record.approved),
        reviewers=list(dict.fromkeys(map(tuple, record.reviewers))),
        approvers=record.approvers,
        needs=quorum.in_words(quorum.unmet(record)) or None,
        behind=record.behind or None,
        reviewer=record.reviewer or None,
        note=redactor.text(record.note) if record.note else None,
    )
