"""Scripted agents do long tasks among faults, directly and through Checkvalve."""

import argparse
from collections import Counter
from pathlib import Path

import uvloop

from tests.benchmarks.long_run import plot
from tests.benchmarks.long_run.figures import lost_of_made, percent, share, table, total
from tests.benchmarks.long_run.harness import (
    CAREFUL,
    DIRECT,
    GUARDED,
    GUARDED_KEYS,
    HARMS,
    KEYS,
    UNCONDITIONAL,
    bench,
)
from tests.benchmarks.long_run.tasks import MOMENTS, Faults

ARMS = (DIRECT, KEYS, CAREFUL, GUARDED, GUARDED_KEYS)
TABLES = ("length", "no-faults", "race", "rate")
RATE, OTHER_RATES = 0.005, (0.001, 0.02)
RACE = Faults(edit_rate=0.5)


class Experiments:
    def __init__(self, bench, seeds, lengths):
        self._bench, self._seeds, self._lengths = bench, range(seeds), lengths
        self._middling = lengths[max(len(lengths) - 2, 0)]
        self._results = {}

    async def _runs(self, arm, length, faults):
        if (key := (arm, length, faults)) not in self._results:
            self._results[key] = await self._bench.runs(*key, self._seeds)
        return self._results[key]

    async def by_length(self):
        counted = (*HARMS, "person", "false refusals")
        rows = []
        for length in self._lengths:
            for arm in ARMS:
                runs = await self._runs(arm, length, Faults(RATE))
                shares = [percent(runs, "correct"), percent(runs, "unaided")]
                rows.append([length, arm.name, *shares, *(total(runs, n) for n in counted)])
        head = ["steps", "arm", "correct", "with no person", *HARMS, "calls for a person"]
        return table([*head, "false refusals"], rows)

    async def fault_free(self):
        rows, length = [], self._lengths[-1]
        for arm in ARMS:
            runs = await self._runs(arm, length, Faults())
            counts = [total(runs, name) for name in ("refusals", "replays")]
            rows.append([length, arm.name, percent(runs, "correct"), *counts])
        return table(["steps", "arm", "correct", "refusals", "replays"], rows)

    async def race(self):
        rows = []
        for arm in (DIRECT, CAREFUL, UNCONDITIONAL, GUARDED):
            runs = await self._runs(arm, self._middling, RACE)
            lost = [lost_of_made(runs, moment) for moment in MOMENTS]
            rows.append([self._middling, arm.name, percent(runs, "correct"), *lost])
        return table(["steps", "arm", "correct", *(f"lost: {m}" for m in MOMENTS)], rows)

    async def by_rate(self):
        rows = []
        for rate in sorted((RATE, *OTHER_RATES)):
            for arm in ARMS:
                runs = await self._runs(arm, self._middling, Faults(rate))
                shares = [percent(runs, "correct"), percent(runs, "unaided")]
                rows.append([self._middling, f"{rate:.1%}", arm.name, *shares])
        return table(["steps", "rate", "arm", "correct", "with no person"], rows)

    async def against_the_careful_client(self):
        """Seed by seed, which says more than two intervals that overlap."""
        length = self._lengths[-1]
        both = [await self._runs(arm, length, Faults(RATE)) for arm in (CAREFUL, GUARDED_KEYS)]
        aided = [{seed for seed, run in enumerate(runs) if not run["unaided"]} for runs in both]
        careful, ours = aided
        head = ["steps", "both", f"only {CAREFUL.name}", f"only {GUARDED_KEYS.name}"]
        only = [
            ", ".join(map(str, sorted(seeds))) or "none"
            for seeds in (careful - ours, ours - careful)
        ]
        return table(head, [[length, f"{len(careful & ours)} runs", *only]])

    async def what_went_wrong(self):
        """Each run that Checkvalve did not keep right, and the words of each false refusal."""
        lines, said = [], Counter()
        for (arm, length, faults), runs in self._results.items():
            for seed, run in enumerate(runs):
                said.update({name: n for name, n in run.items() if name.startswith("false: ")})
                if arm.api and not run["correct"] and faults is not RACE:
                    harms = {n: c for n, c in run.items() if c and n.startswith((*HARMS, "lost"))}
                    where = f"seed {seed}, {length} steps, rate {faults.rate}"
                    lines.append(f"- {arm.name}, {where}: {harms}")
        return "\n".join([*lines, *(f"- {n} times {words}" for words, n in said.most_common())])

    async def picture(self):
        async def points(arm, name):
            return [share(await self._runs(arm, n, Faults(RATE)), name) for n in self._lengths]

        lines = [
            (GUARDED.name, "#0b62b0", "none", await points(GUARDED, "correct")),
            ("Checkvalve, no person", "#0b62b0", "5 4", await points(GUARDED, "unaided")),
            ("with keys, no person", "#1b7f4b", "5 4", await points(GUARDED_KEYS, "unaided")),
            (CAREFUL.name, "#6b6b6b", "2 4", await points(CAREFUL, "correct")),
            (KEYS.name, "#b87400", "none", await points(KEYS, "correct")),
            (DIRECT.name, "#b3261e", "none", await points(DIRECT, "correct")),
        ]
        subtitle = (
            f"Scripted agents, no model. Each of 7 faults meets {RATE:.1%} of writes. "
            f"{len(self._seeds)} seeds a point, 95% intervals."
        )
        return plot.draw("Runs that end correct", subtitle, self._lengths, lines)


async def measure(options):
    async with bench(options.redis) as started:
        experiments = Experiments(started, options.seeds, sorted(set(options.lengths)))
        for name, title, experiment in [
            ("length", "By length", experiments.by_length),
            ("length", "Seeds that need a person", experiments.against_the_careful_client),
            ("no-faults", "With no faults", experiments.fault_free),
            ("race", "The race", experiments.race),
            ("rate", "By fault rate", experiments.by_rate),
        ]:
            if name in options.tables:
                print(f"## {title}\n\n{await experiment()}\n", flush=True)
        print(f"## What went wrong\n\n{await experiments.what_went_wrong() or 'Nothing.'}")
        return options.plot and await experiments.picture()


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m tests.benchmarks.long_run", description=__doc__)
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--lengths", type=int, nargs="+", default=[5, 20, 50, 200])
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--redis", metavar="URL", help="an empty Redis; default: SQLite")
    parser.add_argument("--plot", type=Path, metavar="FILE.svg")
    options = parser.parse_args(arguments)
    if min(options.seeds, *options.lengths) < 1:
        parser.error("--seeds and --lengths must be at least 1")
    picture = uvloop.run(measure(options))
    if options.plot:
        options.plot.write_text(picture)


if __name__ == "__main__":
    main()
