"""The policy's limits, checked against what left for the upstream and what landed there."""

import math

from checkvalve.core.ids import digest
from checkvalve.core.lifecycle import State
from checkvalve.engine.state import keys
from checkvalve.store.base import share_amount

OVERSHOT = "never over a limit"
MISCOUNTED = "a limit counts what landed"

FILLED = "a limit was used to the full"
LIFTED = "an approval lifted a limit"
SLID = "a window made room"
GIVEN_BACK = "a failed call's share was used by another"
KEPT = "a call left while an unknown one had a share"
SITUATIONS = (FILLED, LIFTED, SLID, GIVEN_BACK, KEPT)

_MAY_HAVE_LANDED = (State.SENDING, State.UNKNOWN, State.APPLIED)


class Limits:
    def __init__(self, world):
        self._world = world
        self._history = world.history
        self._limits = world.plan.extras.limits
        self._left = {}  # by clearance: when its first send left

    def on_send(self, send):
        """There was room for it, even if every call that is still in doubt has landed."""
        clearance = self._history.clearances[send.call]
        if self._limits and clearance not in self._left:
            self._left[clearance] = send.left
            states = self._world.store.states
            in_doubt = {call for call, state in states.items() if state in _MAY_HAVE_LANDED}
            self._check(clearance, self._landed() | in_doubt)
            self._note_situations(clearance)

    def after_effect(self):
        """By the upstream's ledger alone, which also shows a share that was given back wrongly."""
        landed = self._landed() if self._limits else ()
        for clearance in self._left:
            if clearance.call in landed and self._history.clearances[clearance.call] is clearance:
                self._check(clearance, landed)

    def _landed(self):
        excused = self._world.promises.excused
        return {send.call for send in self._history.effects if not excused(send)}

    def _check(self, clearance, calls):
        for limit in self._limits:
            counted = [c for c in self._recent(limit, clearance) if c.call in calls]
            total = _total(limit, counted)
            if total > limit.most and not self._is_lifted(limit, clearance.call):
                names = ", ".join(each.call for each in counted)
                self._world.fail(OVERSHOT, f"{limit.name} is {total} of {limit.most}, by {names}")

    def _is_lifted(self, limit, call):
        findings = self._history.lifted.get(call, ())
        asked = call in self._history.approved and any(limit.name in each for each in findings)
        return limit.then == "hold" and asked

    def _up_to(self, limit, clearance):
        """It and the calls cleared before it, as far as they count in the same total."""
        key, cleared = limit.key_of(clearance.intent), list(self._history.clearances.values())
        earlier = cleared[: cleared.index(clearance) + 1]
        return [c for c in earlier if key is not None and limit.key_of(c.intent) == key]

    def _recent(self, limit, clearance):
        """Those in one window with it, at whatever moment between commit and send a call counts."""
        since = self._left[clearance] - limit.window
        return [c for c in self._up_to(limit, clearance) if c.asked > since or c is clearance]

    def _note_situations(self, clearance):
        states, met = self._world.store.states, self._world.outcome.met
        for limit in self._limits:
            recent = self._recent(limit, clearance)
            counted = [c for c in recent if states[c.call] in _MAY_HAVE_LANDED]
            ever = [c for c in self._up_to(limit, clearance) if states[c.call] in _MAY_HAVE_LANDED]
            total = _total(limit, counted)
            found = {
                FILLED: total == limit.most,
                LIFTED: total > limit.most,
                SLID: total <= limit.most < _total(limit, ever),
                GIVEN_BACK: total <= limit.most < _total(limit, recent),
                KEPT: any(states[c.call] is State.UNKNOWN for c in counted),
            }
            met.update(situation for situation, holds in found.items() if holds)

    def at_end(self):
        """Every outcome is known by now, so the counters hold what landed and nothing else."""
        cleared = self._history.clearances.values()
        for limit in self._limits:
            for key in dict.fromkeys(limit.key_of(each.intent) for each in cleared):
                if key is not None:
                    counted = [
                        c for c in cleared if limit.key_of(c.intent) == key and self._counts(c)
                    ]
                    self._compare(limit, key, counted)

    def _counts(self, clearance):
        promises = self._world.promises
        effects = [send for send in self._history.effects if send.call == clearance.call]
        if any(map(promises.excused, effects)) or (not effects and promises.stray_effect()):
            return self._world.store.states[clearance.call] is State.APPLIED
        return bool(effects)

    def _compare(self, limit, key, counted):
        fail, store, for_ever = self._world.fail, self._world.store, limit.window == math.inf
        name = keys.counter(digest(f"bank.{limit.name}", [key] if key else [], for_ever))
        [entry] = store.backend.query(store.real.read([name]))
        stored = float(entry.value) if entry else 0
        if not for_ever:
            # Shares that have left the window may stay until the next charge, or be gone.
            members = store.backend.query(store.real.members(name))
            shares = {member.split()[1]: share_amount(member) for member, _ in members}
            if strays := shares.keys() - {each.call for each in counted}:
                fail(MISCOUNTED, f"{limit.name} counts {sorted(strays)}, which had no effect")
            since = self._world.loop.time() - limit.window
            counted = [c for c in counted if c.asked > since or (entry and c.call in shares)]
        if stored != (landed := _total(limit, counted)):
            fail(MISCOUNTED, f"{limit.name} {key} stands at {stored:g}, and {landed} landed")


def _total(limit, clearances):
    return sum(limit.share_of(clearance.intent) for clearance in clearances)
