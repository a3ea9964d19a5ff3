"""Whose approvals a hold needs.

Each finding has its own need, and one person's approval counts towards all that they may meet.
A record keeps a list of `reviewers` once for each approval that must come from that list.
"""

from collections import Counter
from typing import NamedTuple

from checkvalve.core.errors import WrongState
from checkvalve.core.verdicts import Finding
from checkvalve.engine.state.records import Record


class Need(NamedTuple):
    """So many approvals, from these reviewers or from anyone."""

    approvals: int
    among: tuple[str, ...]  # empty: any reviewer

    def admits(self, name: str) -> bool:
        return not self.among or name in self.among

    def __str__(self) -> str:
        if not self.among:
            return f"{self.approvals} reviewer{'s' if self.approvals > 1 else ''}"
        if self.approvals == 1:
            return " or ".join(self.among)
        return f"{self.approvals} of {', '.join(self.among)}"


def demand(record: Record, findings: list[Finding]) -> None:
    """Readies the record of a call that is held for these findings, with no approval yet."""
    wanted: Counter[tuple[str, ...]] = Counter()
    for finding in findings:
        wanted |= {finding.reviewers: finding.approvals}
    anyone = wanted.pop((), 0)
    record.reviewers = [list(names) for names in wanted.elements()]
    record.approvals, record.approvers = anyone if anyone > 1 else 0, []


def unmet(record: Record) -> list[Need]:
    """Empty too for a hold that one approval from anyone lets go."""
    groups = Counter(map(tuple, record.reviewers)) + Counter({(): record.approvals})
    needs = []
    for among, wanted in groups.items():
        given = sum(not among or name in among for name in record.approvers)
        if given < wanted:
            left = (name for name in among if name not in record.approvers)
            needs.append(Need(wanted - given, tuple(left)))
    return needs


def in_words(needs: list[Need]) -> str:
    return "; and ".join(map(str, needs))


def check_approver(record: Record, name: str, proven: bool) -> None:
    """A name counts only if it comes from a reviewer's token: the admin token can claim any."""
    if not (needs := unmet(record)):
        return
    waits = f"{record.id} needs the approval of {in_words(needs)}"
    if proven and name.casefold() in map(str.casefold, record.approvers):
        raise WrongState(f"{name} has approved already; {waits}, other than {name}")
    if proven and any(need.admits(name) for need in needs):
        return
    named = [" or ".join(need.among) for need in needs if need.among]
    who = f"only {' and '.join(named)} can approve {record.id}" if named else waits
    raise WrongState(
        f"{who}, with their own token in CHECKVALVE_TOKEN "
        "(`checkvalve token create --reviewer NAME`)"
    )
