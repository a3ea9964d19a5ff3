"""Where a guarded write's CPU time goes: python -m tests.benchmarks.write_profile

The server runs this module too, which adds a sampler and a counter that signals start and stop.
Neither goes by the wall clock, so other work on the machine matters little.
"""

import argparse
import contextlib
import cProfile
import gc
import json
import os
import re
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

_PACKAGE = re.compile(r"checkvalve/(?:engine/)?\w+|(?<=site-packages/)\w+")


def _name(code):
    return f"{code.co_filename}:{code.co_qualname}"


def serve():
    from checkvalve import cli

    stacks, profile, steps = [], cProfile.Profile(), iter(("sample", "count", "report"))

    def sample(_, frame):
        stacks.append(stack := [])
        while frame:
            stack.append(frame.f_code)
            frame = frame.f_back

    def next_step(*_):
        step = next(steps)
        signal.setitimer(signal.ITIMER_PROF, 0.001 * (step == "sample"), 0.001)
        if step == "count":
            profile.enable()
        elif step == "report":
            profile.disable()
            counted = [each for each in profile.getstats() if not isinstance(each.code, str)]
            calls = [(_name(each.code), each.callcount) for each in counted]
            report = Path(os.environ["PROFILE_TO"])
            draft = report.with_suffix(".part")
            draft.write_text(json.dumps([[list(map(_name, s)) for s in stacks], calls]))
            draft.rename(report)

    def collect_garbage(*_):
        """A signal that comes during a collection is handled here, and counts as that."""

    gc.callbacks.append(collect_garbage)
    signal.signal(signal.SIGPROF, sample)
    signal.signal(signal.SIGUSR2, next_step)
    cli.main()


def _package(stack):
    """The standard library's time goes to its caller."""
    if stack and stack[0].endswith("collect_garbage"):
        return "garbage collection"
    return next((found[0] for name in stack if (found := _PACKAGE.search(name))), "event loop")


def _show(title, counts, total, top):
    print(title)
    for name, count in counts.most_common(top):
        print(f"{count / total:8.1f}  {'/'.join(name.split('/')[-2:])}")


def main():
    from tests.benchmarks.guarded_write import POLICY, start_upstream
    from tests.benchmarks.load import drive
    from tests.support.proxy import Proxy
    from tests.support.redis_server import RedisServer
    from tests.support.waiting import until

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--writes", type=int, default=5000)
    parser.add_argument("--functions", type=int, default=0, help="also list this many")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        host, report = start_upstream(stack), folder / "report.json"
        redis = stack.enter_context(RedisServer(folder / "redis"))
        policies = {"shop": (f"http://{host}", POLICY)}
        proxy = Proxy(folder, policies, redis=redis.url, PROFILE_TO=str(report))
        proxy.command = [sys.executable, __file__]
        server, spent = stack.enter_context(proxy).processes()[0], []
        for writes in (300, options.writes, 500):
            drive(proxy.port("gateway"), "/shop/orders", host, 32, 3600, calls=writes)
            spent.append(sum(server.cpu_times()[:2]))
            server.send_signal(signal.SIGUSR2)
            proxy.admin.get("/v1/queue")  # wakes its loop, which then handles the signal
        until(report.exists)
        stacks, counted = json.loads(report.read_text())
    calls = Counter()
    for name, count in counted:
        calls[name] += count
    micros = (spent[1] - spent[0]) / options.writes * 1e6
    print(f"for each write: {micros:.0f} us of CPU, {calls.total() / 500:.0f} Python calls")
    _show("% of the time", Counter(map(_package, stacks)), len(stacks) / 100, 20)
    if top := options.functions:
        _show("% in each function", Counter(s[0] for s in stacks if s), len(stacks) / 100, top)
        within = Counter(name for stack in stacks for name in set(stack))
        _show("% in it and below", within, len(stacks) / 100, 2 * top)
        _show("calls", calls, 500, top)


if __name__ == "__main__":
    serve() if sys.argv[1:2] == ["serve"] else main()
