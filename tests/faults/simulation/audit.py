"""Looks into the real store: that no call is stuck, and that its records tell the truth."""

from checkvalve.core.lifecycle import OPEN, TRANSITIONS, State
from checkvalve.engine.state import keys
from checkvalve.engine.state.records import Record
from tests.faults.simulation.faults import CLAIM, name_of
from tests.faults.simulation.policy import WORKFLOW
from tests.faults.simulation.promises import UNRECORDED, UNTRUE

STUCK = "no call is stuck"
LIFECYCLE = "only the lifecycle's transitions"

_ONLY_WHILE_OPEN = tuple(
    name("") for name in (keys.lock, keys.open_call, keys.request, keys.moves, keys.pending)
)
_LASTING_INDEXES = (keys.RUNS, keys.STATES, keys.in_state(WORKFLOW, ""))


class Audit:
    def __init__(self, world):
        self._world = world
        self._store = world.store

    def _members(self, index):
        return [name for name, _ in self._store.backend.query(self._store.real.members(index))]

    def after_move(self, call, place):
        if place == CLAIM:
            return
        # An effect that outran its call's `failed` raises an item, which begins as unknown.
        is_raised = place == (State.CLAIMED, State.UNKNOWN) and any(
            map(self._world.promises.excused, self._world.history.effects)
        )
        if place not in TRANSITIONS and not is_raised:
            self._world.fail(LIFECYCLE, f"{call} went {name_of(place)}")
        if place[1] in (State.HELD, State.UNKNOWN) and call not in self._members(keys.QUEUE):
            self._world.fail(STUCK, f"{call} is {place[1]}, and not in the queue")

    def at_end(self):
        fail, store = self._world.fail, self._store
        names = [key for key in store.keys if key.startswith((keys.call(""), *_ONLY_WHILE_OPEN))]
        entries = dict(zip(names, store.backend.query(store.real.read(names)), strict=True))
        records = {call: Record.decode(entries.pop(keys.call(call))) for call in store.states}
        for call, record in records.items():
            if record.state in OPEN:
                fail(STUCK, f"{call} is still {record.state}: {record.reason}")
        # An equal call must still find a denial, and a rejection that came when no agent was there.
        to_tell = [
            call.encode()
            for call, record in records.items()
            if record.state is State.DENIED or record.failed_unheard
        ]
        for key, entry in entries.items():
            if entry and not (key.startswith(keys.open_call("")) and entry.value in to_tell):
                fail(STUCK, f"{key} was left behind")
        for index in store.indexes:
            if not index.startswith(_LASTING_INDEXES) and (left := self._members(index)):
                fail(STUCK, f"{left} stayed in the index {index}")
        self._compare(records)
        self._world.limits.at_end()
        self._world.workflow.at_end()

    def _compare(self, records):
        fail, history, promises = self._world.fail, self._world.history, self._world.promises
        for send in history.effects:
            state = records[send.call].state if send.call in records else None
            if state is not State.APPLIED and not promises.excused(send):
                fail(UNRECORDED, f"{send.attempt.name} took effect, and {send.call} is {state}")
        refs = {event["call"]: event["facts"]["args"]["ref"] for _, event in history.cleared}
        for call, record in records.items():
            if record.state is State.APPLIED and not promises.has_effect(refs[call]):
                fail(UNTRUE, f"{call} is applied, and had no effect")
