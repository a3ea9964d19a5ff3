"""A belief as it is stored. `guards.beliefs` makes and uses them."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from checkvalve.core.links import Place, Point
from checkvalve.core.verdicts import Ref
from checkvalve.policy.staleness import Watched

_MOST_EARLIER = 12


class StoredBelief(Struct, omit_defaults=True):
    ref: tuple[str, str, list[str]]
    watched: Watched
    value: Any
    read_at: float  # by the agent
    seen_at: float  # by anyone: the agent, or Checkvalve after the run's own write
    call: str
    point: Point | None = None  # the turn that it dates from, in a conversation
    earlier: list["StoredBelief"] = []  # the oldest first

    @property
    def about(self) -> Ref:
        return Ref(self.ref[0], self.ref[1], tuple(self.ref[2]))

    def at(self, place: Place | None) -> "StoredBelief | None":
        """As a conversation had it there."""
        for version in (self, *reversed(self.earlier)):
            if place is None or version.point is None or place.has_passed(version.point):
                return version
        return None

    def after(self, old: "StoredBelief | None") -> "StoredBelief":
        """The first version always stays: a belief that is too old is safer than none."""
        past = [*old.earlier, replace(old, value=None, earlier=[])] if old else []
        past = [version for version in past if version.point != self.point]
        return replace(self, earlier=past[:1] + past[1:][-_MOST_EARLIER:])


Beliefs = dict[str, StoredBelief]  # by store key


class Sight(Struct):
    """What a call that fits a proposal has shown of one resource."""

    belief: StoredBelief
    shared: str  # the key for what any conversation last saw of it
    must_read: bool
    keys: dict[str, list[str]]  # of an ambiguous call, by turn: where it may yet become a belief
