"""Checks a draft with another tool's requests: python -m tests.benchmarks.drafts DESCRIPTION LINES

LINES is what generated_requests.py printed. Each request goes through the real engine, to an
upstream in memory that answers {}. It exits 1 if one is refused, or is sent with no bound.
"""

import argparse
import asyncio
import base64
import json
import sys
from collections import Counter
from pathlib import Path

from checkvalve.authoring.draft.openapi import from_openapi
from checkvalve.authoring.draft.text import policy_text
from checkvalve.authoring.testing.bench import Agent, Bench
from checkvalve.authoring.testing.clock import InstantLoop, MemoryStore
from checkvalve.authoring.testing.upstream import Whole
from checkvalve.core.address import BaseUrl
from checkvalve.core.call import Caller
from checkvalve.core.http import Headers, Reply, Request
from checkvalve.policy.loader import load
from checkvalve.policy.sources import Source

ORIGIN = "http://127.0.0.1:9"


class Empty:
    async def open(self, request, connect_timeout):
        return Whole(Reply(200, Headers({"Content-Type": "application/json"}), b"{}"))


async def play(policy, lines):
    bench = Bench(policy, MemoryStore(1_800_000_000), Empty())
    (api,) = policy.apis.values()
    verdicts, faults = Counter(), []
    async with bench.running():
        for number, line in enumerate(lines):
            # An account each, so that no request is another's duplicate.
            headers = Headers({"Authorization": f"Bearer dummy{number}"})
            headers.update({"Content-Type": line["type"]} if line["type"] else {})
            body = base64.b64decode(line["body"])
            request = Request(line["method"], ORIGIN, line["target"], headers, body)
            got = await bench.call(request, Caller(f"a{number}", f"r{number}"), Agent())
            verdicts[got.verdict] += 1
            bench.events.clear()
            is_write = line["method"] not in ("GET", "HEAD")
            if got.verdict not in ("allowed", "held"):
                faults.append(f"{line['operation']}: {got.verdict}: {got.reason[:200]!a}")
            elif is_write and got.verdict == "allowed" and not api.actions[got.action].limits:
                faults.append(f"{line['operation']}: sent with no limit")
    return verdicts, faults


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("description")
    parser.add_argument("lines")
    options = parser.parse_args()
    draft = from_openapi(options.description, BaseUrl.parse(ORIGIN))
    draft.upstreams = [ORIGIN]
    text = policy_text(draft) + "holds: {wait: 0s}\n"
    policy = load([Source("draft.yaml", text.encode())])
    lines = list(map(json.loads, Path(options.lines).read_text().splitlines()))
    with asyncio.Runner(loop_factory=InstantLoop) as runner:
        verdicts, faults = runner.run(play(policy, lines))
    print(*faults, draft.summary_text(), sep="\n")
    operations = len({line["operation"] for line in lines})
    print(f"{len(lines)} requests for {operations} of {len(draft.endpoints)} operations:", verdicts)
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
