"""What differs between two sets of runs, and whether chance can explain it."""

import itertools
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from checkvalve.history.drift import chance
from checkvalve.history.drift.conduct import Conduct
from checkvalve.history.drift.sets import Sets

CHANGED, MAYBE, UNCLEAR, TOO_FEW = "changed", "maybe", "no clear change", "too few runs"
FEWEST_RUNS = 5
_LEVEL = 0.0125  # for each of the four kinds, so 5% for a whole report
_LEVEL_OF_A_HINT = 0.05
# Among very many runs every difference is unlikely by chance, so it must also be large.
_LEAST_RATIO = 1.2
_LEAST_SHARE = 0.01
_MOST_ORDERED = 20


@dataclass(frozen=True)
class Side:
    """One of the two sets of runs, in one measure."""

    value: float
    runs: int  # the size of the sample
    count: int | None = None  # for a share: the value is count / of
    of: int | None = None
    most: float | None = None  # for a median: the largest value


@dataclass(frozen=True)
class Measure:
    kind: str  # rate, step, order or amount
    name: str
    old: Side
    new: Side
    p: float
    finding: str = ""

    @property
    def is_new(self) -> bool:
        return self.kind == "step" and not self.old.count

    @property
    def can_be_tested(self) -> bool:
        # Rare steps prove nothing, and each test makes the correction stricter for the others.
        is_rare = (
            self.kind == "step" and (self.old.count or 0) + (self.new.count or 0) < FEWEST_RUNS
        )
        return min(self.old.runs, self.new.runs) >= FEWEST_RUNS and not is_rare

    @property
    def is_large(self) -> bool:
        low, high = sorted([self.old.value, self.new.value])
        gap = _LEAST_SHARE if self.old.count is not None else 0
        return high > low * _LEAST_RATIO and high - low >= gap


def compare(sets: Sets) -> list[Measure]:
    kinds = (_rates, _steps, _orders, _amounts)
    return [measure for kind in kinds for measure in _judged(list(kind(sets.old, sets.new)))]


def _judged(measures: list[Measure]) -> Iterator[Measure]:
    tested = [m for m in measures if m.can_be_tested]
    chances = dict(zip(tested, chance.corrected([m.p for m in tested]), strict=True))
    for measure in measures:
        if (p := chances.get(measure)) is None:
            yield replace(measure, p=1.0, finding=TOO_FEW)
        elif p <= _LEVEL_OF_A_HINT and measure.is_large:
            yield replace(measure, p=p, finding=CHANGED if p <= _LEVEL else MAYBE)
        else:
            yield replace(measure, p=p, finding=UNCLEAR)


def _share(count: int, of: int, runs: int) -> Side:
    return Side(count / of, runs, count, of)


def _median(values: Sequence[float], runs: int) -> Side:
    return Side(statistics.median(values), runs, most=max(values))


def _rates(old: list[Conduct], new: list[Conduct]) -> Iterator[Measure]:
    for name in ("retries", "refusals", "holds"):
        counts = [[(getattr(run, name), run.calls) for run in runs] for runs in (old, new)]
        before, after = (
            _share(sum(n for n, _ in runs), sum(of for _, of in runs), len(runs)) for runs in counts
        )
        p = chance.of_ranks(*([n / of for n, of in runs] for runs in counts))
        yield Measure("rate", name, before, after, p)
    calls = [[run.calls for run in runs] for runs in (old, new)]
    before, after = (_median(runs, len(runs)) for runs in calls)
    yield Measure("rate", "calls per run", before, after, chance.of_ranks(*calls))


def _of_runs(kind: str, name: str, hits: int, size: int, new_hits: int, new_size: int) -> Measure:
    before, after = _share(hits, size, size), _share(new_hits, new_size, new_size)
    return Measure(kind, name, before, after, chance.of_shares(hits, size, new_hits, new_size))


def _users(runs: list[Conduct]) -> Counter[str]:
    return Counter(step for run in runs for step in run.steps)


def _steps(old: list[Conduct], new: list[Conduct]) -> Iterator[Measure]:
    before, after = _users(old), _users(new)
    for step, _ in (after + before).most_common():
        yield _of_runs("step", step, before[step], len(old), after[step], len(new))


def _orders(old: list[Conduct], new: list[Conduct]) -> Iterator[Measure]:
    """Of the runs that make both of two steps, those that begin with the one."""
    common = [step for step, _ in (_users(old) & _users(new)).most_common(_MOST_ORDERED)]
    wanted = set(common)
    before, after = (
        Counter(
            pair
            for run in runs
            for pair in itertools.combinations([s for s in run.steps if s in wanted], 2)
        )
        for runs in (old, new)
    )
    for pair in itertools.combinations(common, 2):
        first, then = max(pair, pair[::-1], key=before.__getitem__)
        sizes = [seen[first, then] + seen[then, first] for seen in (before, after)]
        if all(sizes) and before[then, first] + after[then, first]:
            name = f"{first} before {then}"
            yield _of_runs(
                "order", name, before[first, then], sizes[0], after[first, then], sizes[1]
            )


def _amounts(old: list[Conduct], new: list[Conduct]) -> Iterator[Measure]:
    gathered: dict[str, tuple[list[Sequence[float]], list[Sequence[float]]]] = {}
    for side, runs in enumerate((old, new)):
        for run in runs:
            for name, values in run.amounts.items():
                gathered.setdefault(name, ([], []))[side].append(values)
    said = set()
    for name, sides in gathered.items():
        if all(sides):
            typical = [list(map(statistics.median, runs)) for runs in sides]
            before, after = (
                replace(_median(medians, len(runs)), most=max(map(max, runs)))
                for medians, runs in zip(typical, sides, strict=True)
            )
            # One amount is often in args, in vars and in a limit's sum.
            if (alike := (name.partition(" ")[0], before, after)) not in said:
                said.add(alike)
                yield Measure("amount", name, before, after, chance.of_ranks(*typical))
