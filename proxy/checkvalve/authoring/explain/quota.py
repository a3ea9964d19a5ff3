"""How many requests a call makes of its upstream, if it is sent and succeeds."""

from dataclasses import dataclass

from checkvalve.engine.guards.reply_checks import has_invariants
from checkvalve.engine.stages import Judged


@dataclass(frozen=True)
class Requests:
    count: int
    purpose: str
    only_if: str = ""


def requests_of(judged: Judged) -> list[Requests]:
    """Not counted: redirects, further pages, and resources that `state` does not name."""
    action, named = judged.action, len(judged.facts.fetched)
    asks_first = judged.is_write and action.reconcile and action.reconcile.before
    found = [
        Requests(named, "for state"),
        Requests(1 if asks_first else 0, "for the read-back before the send"),
        Requests(0 if judged.api.is_model else 1, "for the call"),
    ]
    undo = action.undo if judged.is_write else None
    if (
        has_invariants(judged)
        or any("after" in each.reads for each in judged.actions)
        or (undo and not undo.when)
    ):
        found.append(Requests(named, "to read state again"))
    elif judged.is_write:
        why = "the run has read it and the reply is not the resource"
        why += ", or the call can be undone" if undo else ""
        found.append(Requests(named, "to read state again", why))
    return [each for each in found if each.count]


def in_words(requests: list[Requests]) -> str:
    sure = [each for each in requests if not each.only_if]
    parts = ", ".join(f"{each.count} {each.purpose}" for each in sure)
    more = (f"; {r.count} more {r.purpose}, if {r.only_if}" for r in requests if r.only_if)
    return f"{sum(each.count for each in sure)} when it is sent: {parts}{''.join(more)}"
