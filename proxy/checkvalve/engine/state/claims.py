"""What one attempt at a call has stored so far."""

from dataclasses import dataclass, field

from msgspec import Struct

from checkvalve.core.ids import new_token
from checkvalve.core.lifecycle import State
from checkvalve.core.verdicts import Finding, Ref
from checkvalve.engine.state.ledger import Ledger
from checkvalve.engine.state.records import Record
from checkvalve.engine.state.transaction import Transaction
from checkvalve.policy.staleness import Watched
from checkvalve.store.base import Op


class Waited(Struct):
    """What a held call must know to find an equal one that has overtaken it."""

    runs: list[str] = []  # see `Account.run`; more than one if a retry came from another
    doubted: list[str] = []  # calls that it may repeat, of which no reviewer has been told


@dataclass(slots=True)
class Claim:
    """The call's record as this process last stored it, and what has yet to be stored.

    A new call's record is not stored until it needs a lock, is held, or is sent. Until then an
    equal call can still be quicker, and `expects` makes that first commit fail.
    """

    ledger: Ledger
    record: Record
    is_tracked: bool = True  # a plain read is not: it only leaves an event
    counts: list[Op] = field(default_factory=list)  # of its run's calls; for any next commit
    expects: list[Op] = field(default_factory=list)
    lost_a_race: bool = False  # so what was read at its arrival is out of date
    locks_wanted: list[str] = field(default_factory=list)
    waiting_since: float = 0.0  # for a lock
    passes: list[Op] = field(default_factory=list)  # stalled calls that its send would overtake
    when_held: dict[Ref, Watched] = field(default_factory=dict)  # what its reviewer saw
    waited: Waited = field(default_factory=Waited)

    # What the look for duplicates has found.
    has_looked: bool = False
    keyed_to: str = ""  # the earlier call that has this one's Idempotency-Key
    repeat: Finding | None = None  # it repeats a call, and the policy leaves that to a person
    doubts: list[Finding] = field(default_factory=list)  # calls that it may be the retry of
    equals: set[str] = field(default_factory=set)  # calls that are equal but for their credential
    may_see_reply: bool = True  # of the call that answers this one
    intents: dict[str, list[Op]] = field(default_factory=dict)  # with what the send must expect

    @staticmethod
    def take_over(ledger: Ledger, record: Record) -> "Claim":
        """For a stored call. The first `save` makes this attempt its owner."""
        mine = ledger.begin(record).record
        mine.owner = new_token()
        return Claim(ledger, mine)

    @property
    def is_resend(self) -> bool:
        return self.record.state is State.UNKNOWN

    def begin(self) -> Transaction:
        tx = self.ledger.begin(self.record)
        tx.add(*self.expects, *self.counts)
        return tx

    async def save(self, tx: Transaction) -> None:
        self.record = await self.ledger.commit(tx)
        self.expects, self.counts = [], []
