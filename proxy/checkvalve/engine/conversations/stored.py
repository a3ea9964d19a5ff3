"""What the store keeps of conversations. All of it is sealed, and goes after a day."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from msgspec import Struct

from checkvalve.core.ids import digest
from checkvalve.core.links import Place
from checkvalve.engine.context import Context
from checkvalve.engine.state.beliefs import Sight
from checkvalve.policy.model import DAY
from checkvalve.store.base import Index, Op, Put

T = TypeVar("T")

KEEP = DAY
OPEN_FOR = 3600.0  # a proposal whose result has not come by then counts as abandoned
SWEEP_EVERY = 60.0
_LONGEST_TEXT = 2000
_EXPIRING = "conversations:expiring"  # an index of the entries of other indexes, by their end


@dataclass(frozen=True, slots=True)
class Sender:
    """What a request says of its origin, apart from its content."""

    agent: str
    run: str  # the caller's, less any child that lasts for only one request
    is_named: bool  # else each credential has been given a run of its own
    request: str
    trace: str
    meta: dict[str, Any]

    @property
    def open_index(self) -> str:
        """Of the open proposals and of what their calls have learnt, the newest first."""
        root = self.run.partition(".")[0] if self.is_named else ""
        return f"proposals:{digest(self.agent, root)}"


class Told(Struct, omit_defaults=True):
    """What `--brief` has told a conversation so far, and what it watches for it."""

    notes: list[tuple[str, str]] = []  # each with the name of the message that it follows
    calls: dict[str, tuple[str, str]] = {}  # by id: a label, and the state that the model knows
    resources: dict[str, Any] = {}  # by shared key: the watched fields that the model knows


class Turn(Struct, omit_defaults=True):
    id: str  # of its call
    run: str
    callers_run: str
    believer: str
    place: Place
    parent: str = ""
    user: str = ""  # the user's latest message
    proposals: list[str] = []  # their ids
    told: Told | None = None


class Open(Struct, omit_defaults=True):
    """An open proposal, as far as linking needs it. Its values are digests."""

    turn: str
    slot: int
    run: str
    callers_run: str
    believer: str
    place: Place
    name: str
    ids: list[str]  # its own
    values: list[list[str]]  # each in all its spellings
    has_id: bool  # one of them looks like an id
    user: str
    request: str = ""
    trace: str = ""


class Outcome(Struct, omit_defaults=True):
    """What came of a call that fitted a proposal."""

    call: str  # as the agent was told it: for a repeat, the first call's id
    fingerprint: str
    label: str
    verdict: str
    slots: dict[str, list[int]]  # by turn
    is_ambiguous: bool = False
    is_write: bool = False
    refusal: str = ""
    learnt: list[str] = []  # digests of the ids in its reply
    sights: list[Sight] = []


def turn_key(turn: str) -> str:
    return f"turn:{turn}"


def next_key(turn: str) -> str:
    """There once a later turn has gone on from this one."""
    return f"turn-next:{turn}"


def calls_index(turn: str) -> str:
    """Of the keys of its calls' outcomes."""
    return f"turn-calls:{turn}"


def open_key(turn: str, slot: int) -> str:
    return f"proposal:{turn}:{slot}"


def cause_key(turn: str, slot: int) -> str:
    return f"cause:{turn}:{slot}"


def judged_cause_key(turn: str, slot: int) -> str:
    """Of a proposal that is a call itself. Its slot is that in the reply before any refusal."""
    return f"judged-cause:{turn}:{slot}"


def args_key(turn: str, slot: int) -> str:
    """The proposal as rules see it. Its cause has it as people do."""
    return f"proposed:{turn}:{slot}"


def outcome_key(call_id: str) -> str:
    return f"outcome:{call_id}"


def clipped(text: str) -> str:
    """Keeps both ends, as the question often follows a long paste."""
    half, left_out = _LONGEST_TEXT // 2, len(text) - _LONGEST_TEXT
    return f"{text[:half]} … {left_out} more … {text[-half:]}" if left_out > 0 else text


def put(ctx: Context, key: str, value: Any) -> Put:
    return ctx.vault.put(key, value, KEEP)


async def load(ctx: Context, names: Sequence[str], kind: type[T]) -> dict[str, T]:
    entries = zip(names, await ctx.store.read(names) if names else [], strict=True)
    return {name: ctx.vault.load(name, entry, kind) for name, entry in entries if entry}


def listed(index: str, member: str, now: float, ttl: float) -> list[Op]:
    """The newest first. An index has no expiry of its own, so `sweep` removes the entry."""
    return [Index(index, member, -now), Index(_EXPIRING, f"{index} {member}", now + ttl)]


def unlisted(index: str, member: str) -> list[Op]:
    return [Index(index, member, None), Index(_EXPIRING, f"{index} {member}", None)]


async def sweep(ctx: Context) -> None:
    while ctx.dividing.conversations and (
        due := await ctx.store.members(_EXPIRING, up_to=ctx.store.now(), limit=500)
    ):
        await ctx.store.commit([op for entry, _ in due for op in unlisted(*entry.split(" "))])
