"""What is known of a run when its next call arrives, and the kill switch.

`A.B` is a child of the run `A`. It is frozen with it, and sees its labels, memory and model.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from checkvalve.core.errors import StoreError
from checkvalve.core.values import compact
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.state import keys
from checkvalve.eventlog import events
from checkvalve.policy.model import Api, Policy
from checkvalve.store.base import Entry, Expect, Index, Op, Put

EVERYTHING = "*"
CHAOS_LABEL = "checkvalve.chaos"  # the share of distinct writes that lose their first reply


def lineage(run: str) -> list[str]:
    """The run's ancestors, the oldest first, and then the run."""
    parts = run.split(".")
    return [".".join(parts[:size]) for size in range(1, len(parts) + 1)]


@dataclass(slots=True)
class RunState:
    facts: dict[str, Any] = field(default_factory=dict)  # `run` in expressions
    frozen: Refusal | None = None
    unapproved_model: str = ""
    blind_writes: int = 0
    loop: Entry | None = None
    chaos: str = ""
    also: dict[str, Entry | None] = field(default_factory=dict)
    outage: StoreError | None = None  # a plain read goes on without all this
    policy: Policy | None = None  # which says what of all this was loaded


def frozen_refusal(entry: Entry) -> Refusal:
    freeze = json.loads(entry.value)
    what = "Everything" if freeze["run"] == EVERYTHING else f"The run {freeze['run']}"
    return Refusal(Verdict.FROZEN, f"{what} is frozen. {freeze['why']}".strip())


def _labels(entries: list[Entry | None]) -> dict[str, str]:
    return {k: v for entry in entries if entry for k, v in json.loads(entry.value).items()}


class RunStates:
    def __init__(self, context: Context) -> None:
        self._context = context

    async def load(self, run: str, api: Api, also: Sequence[str] = ()) -> RunState:
        """In one read, and only what the policy can ask for. `also` names keys to bring along."""
        policy, family = self._context.policy, lineage(run)
        wanted = {
            "frozen": [keys.frozen(name) for name in (EVERYTHING, *family)],
            "also": list(also),
            "loop": [keys.loop(run)],
            "labels": [keys.labels(name) for name in family],
            "blind": [keys.blind_writes(run)] if api.reground else [],
            "unapproved": [keys.unapproved_model(n) for n in family]
            if policy.checks_models
            else [],
        }
        if api.reads_run:
            wanted |= self._fact_keys(run)
        try:
            found = await self._read(wanted)
        except StoreError as error:
            if api.reads_run:
                raise
            return RunState(outage=error, policy=policy)
        return RunState(
            facts=self._facts(wanted, found) if api.reads_run else {},
            frozen=next(map(frozen_refusal, filter(None, found["frozen"])), None),
            unapproved_model=next((e.value.decode() for e in found["unapproved"] if e), ""),
            blind_writes=next((int(float(e.value)) for e in found["blind"] if e), 0),
            loop=found["loop"][0],
            chaos=_labels(found["labels"]).get(CHAOS_LABEL, ""),
            policy=policy,
            also=dict(zip(also, found["also"], strict=True)),
        )

    async def facts(self, run: str) -> dict[str, Any]:
        wanted = self._fact_keys(run)
        return self._facts(wanted, await self._read(wanted))

    async def _read(self, wanted: dict[str, list[str]]) -> dict[str, list[Entry | None]]:
        entries = iter(
            await self._context.store.read([k for names in wanted.values() for k in names])
        )
        return {group: [next(entries) for _ in names] for group, names in wanted.items()}

    def _fact_keys(self, run: str) -> dict[str, list[str]]:
        family, remembered = lineage(run), self._context.policy.remembered
        return {
            "counts": [keys.run_count(run, name) for name in ("calls", "writes")],
            "model": [keys.model(name) for name in family],
            "labels": [keys.labels(name) for name in family],
            "memory": [keys.memory(name, field) for name in family for field in remembered],
        }

    def _facts(
        self, wanted: dict[str, list[str]], found: dict[str, list[Entry | None]]
    ) -> dict[str, Any]:
        calls, writes = (int(entry.value) if entry else 0 for entry in found["counts"])
        memory = zip(wanted["memory"], found["memory"], strict=True)
        return {
            "calls": calls,
            "writes": writes,
            "model": next((e.value.decode() for e in reversed(found["model"]) if e), None),
            "labels": _labels(found["labels"]),
            "memory": dict(self._context.vault.open(key, e.value)[0] for key, e in memory if e),
        }

    def remember(self, run: str, values: dict[str, Any]) -> list[Op]:
        ops: list[Op] = []
        for name, value in values.items():
            key = keys.memory(run, name)
            ops.append(Put(key, self._context.vault.seal(key, [name, value]), self._context.keep))
        return ops

    def not_frozen(self, run: str) -> Sequence[Op]:
        """For the commit: a freeze also stops a call that was already being checked."""
        return [Expect(keys.frozen(name), None) for name in (EVERYTHING, *lineage(run))]

    def freeze(self, run: str, who: str, why: str) -> list[Op]:
        now, policy = self._context.store.now(), self._context.policy.hash
        freeze = {"run": run, "by": who, "why": why, "at": now}
        return [
            Put(keys.frozen(run), compact(freeze).encode()),
            Index(keys.FROZEN, run, now),
            events.other("frozen", events.around(run), now, {**freeze, "policy": policy}),
        ]
