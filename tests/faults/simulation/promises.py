"""The first four promises, checked whenever a write leaves, lands or is answered.

The checks use the history and the documented rules, and none of the engine's logic.
"""

import json

from checkvalve.engine.state.ledger import LEASE
from tests.faults.simulation.policy import FORBIDDEN, HELD_ABOVE, SETTLE, STEPS, route_of

TWICE = "never twice"
STALE = "never stale"
PAST_POLICY = "never past the policy"
UNRECORDED = "never unrecorded"
OUT_OF_ORDER = "writes to one resource keep their order"
UNTRUE = "never an untrue outcome"

# Where a promise ends. A schedule that meets one of these counts it, and does not fail.
OVERDUE = "an effect came later than `settle`, by a slow upstream or a pause at the socket"
OUTRUN = "a call was sent again between a person's look and their `resolve --failed`"
OUTSIDE = "someone else wrote between re-fetch and send, with no precondition"
UNSAVED = "a read passed during a store error, so other replicas lacked its belief"
UNAWARES = "a hold was stored though its commit failed, so an `unavailable` call was sent later"

_QUICK_REPEAT = 60.0
_SAYS_NOT_SENT = ("blocked", "denied", "invalid", "mismatch", "stale", "unavailable")


class Promises:
    def __init__(self, world):
        self._world = world
        self._history = world.history
        self._fail = world.fail

    def before_send(self, send):
        self._recorded(send)
        self._refetched(send)
        self._as_believed(send)
        self._allowed(send)
        self._in_order(send)

    def before_effect(self, send):
        self._first_of_its_intent(send)
        self._undisturbed(send)
        self._not_disowned(send)

    def on_answer(self, attempt, reply):
        if attempt.intent is None:
            return
        verdict = attempt.verdict
        for send in self._history.effects:
            if send.attempt is attempt:
                self._not_disowned(send)
        if attempt.succeeded or verdict == "unverified":
            if not self.has_effect(attempt.intent.ref):
                self._fail(UNTRUE, f"{attempt.name} was answered {verdict}, and had no effect")
            ref = json.loads(reply.body)["ref"] if attempt.succeeded else attempt.intent.ref
            if ref != attempt.intent.ref and not self.stray_effect():
                self._fail(UNTRUE, f"{attempt.name} got the reply of {ref}")

    def _not_disowned(self, send):
        attempt = send.attempt
        if attempt.verdict not in _SAYS_NOT_SENT or self.excused(send):
            return
        if attempt.verdict == "unavailable" and send.call in self._history.held_unawares:
            self._limit(UNAWARES)
        else:
            self._fail(UNTRUE, f"{attempt.name} took effect, and was answered {attempt.verdict}")

    def has_effect(self, ref):
        return any(e.intent.ref == ref for e in self._history.effects) or self.stray_effect()

    def stray_effect(self):
        """An effect of a call that was given up, which a read-back may take for another's."""
        return any(e.intent.action == "payout" and self.excused(e) for e in self._history.effects)

    def excused(self, send):
        """Whether its call could be taken for failed through no fault of the engine."""
        if send.intent.action == "payout" and send.landed - send.left > SETTLE:
            return self._limit(OVERDUE)
        if send.left > self._history.found_failed.get(send.call, send.left):
            resent = sum(event["call"] == send.call for _, event in self._history.cleared) > 1
            return resent and self._limit(OUTRUN)
        return False

    def _limit(self, limit):
        self._world.outcome.limits.add(limit)
        return True

    def _recorded(self, send):
        store = self._world.store
        log = [json.loads(entry.value) for entry in store.backend.query(store.real.log())]
        stored = sum(
            (event["kind"], event.get("call")) == ("sending", send.call)
            and event["facts"]["args"] == vars(send.intent)
            for event in log
        )
        if stored <= sum(other.call == send.call for other in self._history.sends):
            self._fail(UNRECORDED, f"{send.attempt.name} left with no event of its own in the log")

    def _refetched(self, send):
        name = send.attempt.name
        since = self._history.approved.get(send.call, send.attempt.began)
        for read in self._history.reads:
            if read.attempt is send.attempt and read.process is send.process and read.at > since:
                send.judged[read.path] = read
        for path in send.intent.resources:
            if not (read := send.judged.get(path)):
                self._fail(STALE, f"{name} left with no re-fetch of {path}")
            elif any(at > read.at and length > LEASE for at, length in send.process.pauses):
                self._fail(STALE, f"{name} left on a re-fetch from before a long pause")

    def _as_believed(self, send):
        """What was re-fetched is what the run last saw, or what its own writes made of that."""
        attempt = send.attempt
        for path, judged in send.judged.items():
            shown = [
                read
                for read in self._history.reads
                if (read.attempt.run, read.path) == (attempt.run, path)
                and self._may_be_belief(read)
            ]
            heard = [
                read
                for read in shown
                if not read.attempt.intent
                and read.attempt.succeeded
                and read.attempt.answered <= attempt.began
            ]
            stored = [read for read in heard if not read.attempt.met_store_error]
            if not heard or _has_version(shown, heard[-1].at, judged):
                continue
            if stored and not _has_version(shown, stored[-1].at, judged):
                self._fail(STALE, f"{attempt.name} left though {path} changed since its run's read")
            else:
                self._limit(UNSAVED)

    def _may_be_belief(self, read):
        return read.attempt.intent is None or any(
            send.attempt is read.attempt and send.left < read.at for send in self._history.sends
        )

    def _in_order(self, send):
        """A write that was told to wait behind another goes before any that came after that."""
        attempt, extras, sends = send.attempt, self._world.plan.extras, self._history.sends
        may_wait_for_a_person = send.intent.amount > HELD_ABOVE or extras.limits or extras.tokens
        if attempt.verdict != "held" or may_wait_for_a_person or extras.release != "send":
            return
        if any(other.call == send.call for other in sends):
            return
        first_sends = {other.call: other for other in reversed(sends)}.values()
        for other in first_sends:
            is_later = other.attempt.began > attempt.answered
            if is_later and set(other.intent.resources[:1]) & set(send.intent.resources[:1]):
                self._fail(OUT_OF_ORDER, f"{other.attempt.name} went before {attempt.name}")

    def _allowed(self, send):
        intent, name, history = send.intent, send.attempt.name, self._history
        if intent.amount == FORBIDDEN:
            self._fail(PAST_POLICY, f"{name} left with a forbidden amount")
        source = intent.resources and send.judged.get(intent.resources[0])
        if source and intent.amount > source.value["balance"]:
            self._fail(PAST_POLICY, f"{name} left though its re-fetch showed too little")
        for call, (ref, amount, until) in history.denied.items():
            equal = (ref, amount) == (intent.ref, intent.amount)
            if call == send.call or (equal and send.left < until):
                self._fail(PAST_POLICY, f"{name} left though {call} was denied")
        if intent.amount <= HELD_ABOVE:
            return
        if send.call not in history.approved:
            self._fail(PAST_POLICY, f"{name} left with no approval")
            return
        held = next((s.attempt for s in history.sends if s.call == send.call), send.attempt)
        if self._world.plan.extras.release == "retry":
            held = history.held_by[send.call]
        reviewed = {
            read.path: read.value["version"]
            for read in history.reads
            if read.attempt is held and read.at < history.approved[send.call]
        }
        for path, version in reviewed.items():
            if path in send.judged and any(
                where == path
                and version < number <= send.judged[path].value["version"]
                and (by is None or by.call != send.call)
                for where, number, by in history.changes
            ):
                self._fail(STALE, f"{name} left though {path} changed since it was held")

    def _undisturbed(self, send):
        for path, version, other in self._history.changes:
            if path not in send.judged or version <= send.judged[path].value["version"]:
                continue
            if other is None and send.intent.action != "edit":
                self._limit(OUTSIDE)
            elif other is None or not (self.excused(send) or self.excused(other)):
                by = other.attempt.name if other else "someone else"
                self._fail(STALE, f"{by} wrote to {path} after {send.attempt.name}'s re-fetch")

    def _first_of_its_intent(self, send):
        for other in self._history.effects:
            if other.intent.ref != send.intent.ref:
                continue
            if send.intent.action == "setting" and other.call == send.call:
                continue  # the policy says that a resend is safe
            first, second = sorted((other, send), key=lambda each: each.left)
            if not (self._meant_again(first, second) or self.excused(first)):
                names = f"{first.attempt.name} and {second.attempt.name}"
                self._fail(TWICE, f"{send.intent.ref} took effect twice, by {names}")

    def _meant_again(self, first, second):
        """With no `dedupe`, an equal write is a new one once the first's reply is old news."""
        intent, history = first.intent, self._history
        if intent.action == "refund":
            return False
        began = min(at for at, event in history.cleared if event["call"] == first.call)
        heard = [
            attempt
            for attempt in history.attempts.values()
            if attempt.intent == intent
            and attempt.succeeded
            and began < attempt.answered < second.left
        ]
        if not heard:
            return False
        if second.left - min(attempt.answered for attempt in heard) >= _QUICK_REPEAT:
            return True
        intents = {a.intent.ref: a.intent for a in history.attempts.values() if a.intent}
        for at, event in history.cleared:
            if event["call"] in (first.call, second.call) or not began < at < second.left:
                continue
            other = intents[event["facts"]["args"]["ref"]]
            same_path = route_of(other.action) == route_of(intent.action) == ("PUT", "/setting")
            both_steps = self._world.plan.extras.workflow and {other.action, intent.action} <= {
                *STEPS
            }
            if both_steps and other.source == intent.source:
                return True  # a machine counts as a resource
            if same_path or set(other.resources) & set(intent.resources):
                return True
            if any(attempt.run == event["run"] and attempt.answered < at for attempt in heard):
                return True
        return False


def _has_version(reads, since, judged):
    return any(r.at >= since and r.value["version"] == judged.value["version"] for r in reads)
