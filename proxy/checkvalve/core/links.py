"""How a call is tied to the conversations that may have caused it."""

from typing import Any

from msgspec import Struct

Point = tuple[str, int]  # a branch, and a depth on it
_MOST_BRANCHES = 200


class Place(Struct, omit_defaults=True):
    """Where a turn is in its conversation, which branches when it resumes from an older turn."""

    branch: str
    depth: int = 0
    forks: dict[str, int] = {}  # the branches that lead here, and the depth where each was left

    @property
    def point(self) -> Point:
        return self.branch, self.depth

    def has_passed(self, point: Point) -> bool:
        branch, depth = point
        return depth <= (self.depth if branch == self.branch else self.forks.get(branch, -1))

    def next(self, new_branch: str = "") -> "Place":
        if not new_branch:
            return Place(self.branch, self.depth + 1, self.forks)
        forks = [*self.forks.items(), self.point][-_MOST_BRANCHES:]
        return Place(new_branch, self.depth + 1, dict(forks))


class Proposed(Struct):
    id: str
    name: str
    args: Any  # None if they are no JSON object


class Cause(Struct):
    """Why the agent made a call, in its own words. It is redacted, and stored only sealed."""

    user: str
    said: str
    proposal: Proposed | None


class Fit(Struct):
    """A conversation that a call fits, at the turn that has the proposal."""

    run: str
    believer: str  # the run that the conversation began as, under which its beliefs are kept
    turn: str
    place: Place
    slots: list[int]  # which of the turn's proposals fit


class Link(Struct, omit_defaults=True):
    """Under `--conversations`, every call but a model's has one."""

    callers_run: str
    by: str = "none"  # or proposal, id, request, trace, values, reply, ambiguous, crowded
    fits: list[Fit] = []
    cause: Cause | None = None
    proposal: Proposed | None = None  # if exactly one fits; not redacted

    @property
    def is_ambiguous(self) -> bool:
        return self.by == "ambiguous"

    @property
    def is_crowded(self) -> bool:
        """It fits too many conversations to be judged in each, and so has no `fits`."""
        return self.by == "crowded"

    @property
    def fit(self) -> Fit | None:
        """The one conversation that the call is known to be part of."""
        return self.fits[0] if self.fits and not self.is_ambiguous else None
