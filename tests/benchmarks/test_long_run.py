"""The long-run benchmark, very small; and that it sees each harm that it claims to count."""

import copy
from collections import Counter
from xml.etree import ElementTree

import pytest
import pytest_asyncio

from tests.benchmarks.long_run.__main__ import Experiments
from tests.benchmarks.long_run.figures import percent
from tests.benchmarks.long_run.harness import (
    CAREFUL,
    DIRECT,
    GUARDED,
    GUARDED_KEYS,
    KEYS,
    UNCONDITIONAL,
    bench,
)
from tests.benchmarks.long_run.tasks import Faults, Step

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def arms():
    async with bench() as started:
        yield started


@pytest.mark.parametrize(
    ("kind", "fault", "harm", "harmed"),
    [
        ("pay", {"reply_faults": ["lost reply"]}, "duplicates", [DIRECT]),
        ("pay", {"reply_faults": ["late reply"]}, "duplicates", [DIRECT, KEYS]),
        ("pay", {"reply_faults": ["500 after commit"]}, "duplicates", [DIRECT, KEYS]),
        ("pay", {"reply_faults": ["503 before commit"]}, "missing", []),
        ("mail", {"crash_after": 1, "new_run": True}, "duplicates", [DIRECT, KEYS]),
        ("pay", {"repeats": 15}, "duplicates", [DIRECT, KEYS]),
        ("edit", {"outside_edit": "while thinking"}, "lost updates", [DIRECT, KEYS]),
        ("edit", {"outside_edit": "just before"}, "lost updates", [DIRECT, KEYS, UNCONDITIONAL]),
    ],
)
async def test_each_fault_harms_the_arms_that_are_open_to_it(arms, kind, fault, harm, harmed):
    for arm in (DIRECT, KEYS, CAREFUL, GUARDED, GUARDED_KEYS, UNCONDITIONAL):
        task = [Step("read", "a", 0, 0), Step(kind, "b", 0, 0, **copy.deepcopy(fault))]
        counts = await arms.run(arm, task)
        assert counts["faults"] == 1
        assert bool(counts[harm]) == (arm in harmed), arm
        assert counts["correct"] == (arm not in harmed), arm


@pytest.mark.parametrize("arm", [CAREFUL, GUARDED, GUARDED_KEYS], ids=lambda arm: arm.name)
async def test_a_write_that_cannot_be_looked_up_needs_a_person(arms, arm):
    counts = await arms.run(arm, [Step("mail", "a", 0, 0, ["500 after commit"])])
    assert (counts["correct"], counts["unaided"], counts["person"]) == (1, 0, 1)


@pytest.mark.parametrize("fault", ["lost reply", "503 before commit"])
async def test_the_upstreams_key_settles_what_else_needs_a_person(arms, fault):
    for arm, people in ((GUARDED, 1), (GUARDED_KEYS, 0), (CAREFUL, 0)):
        counts = await arms.run(arm, [Step("mail", "a", 0, 0, [fault])])
        assert (counts["correct"], counts["person"]) == (1, people), arm


async def test_an_edit_just_after_the_agents_own_is_not_taken_for_seen(arms):
    for arm, lost in ((DIRECT, 1), (GUARDED, 0)):
        raced = Step("edit", "b", 0, 0, outside_edit="just after")
        counts = await arms.run(arm, [Step("read", "a", 0, 0), raced, Step("edit", "c", 0, 0)])
        assert (counts["lost updates"], counts["missing"]) == (lost, 0)


async def test_a_needless_refusal_is_counted(arms):
    reads = [Step("read", f"r{number}", 0, 0) for number in range(10)]
    # Under a new run, `must_read` refuses a write that rests on a memory which is still right.
    restart = Step("pay", "a", 0, 0, crash_after=1, new_run=True)
    counts = await arms.run(GUARDED, [*reads, restart, Step("edit", "b", 0, 0)])
    assert (counts["correct"], counts["false refusals"]) == (1, 1)


async def test_seeded_runs(arms):
    async def totals(arm, faults):
        return sum(await arms.runs(arm, 20, faults, range(8)), Counter())

    calm = await totals(GUARDED, Faults())
    assert (calm["correct"], calm["refusals"]) == (8, 0)
    direct, guarded = await totals(DIRECT, Faults(0.05)), await totals(GUARDED, Faults(0.05))
    assert direct["duplicates"] > 8
    assert (guarded["correct"], guarded["duplicates"]) == (8, 0)


async def test_the_report_and_its_plot(arms):
    experiments = Experiments(arms, 2, [2, 5])
    assert "| 5 | Checkvalve | 100.0% (34.2–100.0) |" in await experiments.by_length()
    assert len(ElementTree.fromstring(await experiments.picture()).findall("{*}polyline")) == 6
    assert percent([Counter(hit=int(n < 81)) for n in range(263)], "hit") == "30.8% (25.5–36.6)"
