"""Loading 1,200 actions, and matching among them: python -m tests.benchmarks.many_actions

The policy is what `init --openapi` writes, for a made-up description or for --openapi FILE. The
small one has the actions of the 10 calls that are timed. Times are CPU time, the best of several
rounds, and the two policies take turns.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from checkvalve.authoring.draft.openapi import from_openapi
from checkvalve.authoring.draft.tests import sample
from checkvalve.authoring.draft.text import policy_text
from checkvalve.core.address import plain_segments
from checkvalve.core.call import Call
from checkvalve.core.http import Bounds, Headers, Request
from checkvalve.engine.request.matching import Matcher, SentRequest
from checkvalve.engine.request.routing import find_route
from checkvalve.policy.loader import load
from checkvalve.policy.routes import PARAMETER
from checkvalve.policy.sources import Source
from checkvalve.wire.payload import Payload
from checkvalve.wire.protocols.base import PLAIN

FEW = 10


def description(operations):
    """Shaped like GitHub's: shared prefixes, several methods a path, a schema for each body."""
    paths = {}
    for n in range(operations // 6):
        fields = {
            "name": {"type": "string", "maxLength": 100 + n},
            "state": {"type": "string", "enum": ["open", f"closed{n}"]},
            "labels": {"type": "array", "items": {"type": "string"}},
            f"size{n}": {"type": "integer", "minimum": 1},
        }
        schema = {"type": "object", "required": ["name"], "properties": fields}
        content = {"content": {"application/json": {"schema": schema}}}
        write, read = {"requestBody": content}, {"responses": {"200": content}}
        base = ("/repos/{owner}/{repo}", "/orgs/{org}", "/user")[n % 3] + f"/kind{n}s"
        paths[base] = {"get": {}, "post": write}
        paths[base + "/{id}"] = {"get": read, "patch": write, "delete": {}}
        paths[base + "/{id}/lock"] = {"put": write}
    return {"openapi": "3.1.0", "servers": [{"url": "https://big.example"}], "paths": paths}


def matching(policy, endpoints):
    """Two functions: the look-up of the actions alone, and the engine's whole match step."""
    (api,) = policy.apis.values()
    lookups, steps = [], []
    for endpoint in endpoints:
        path = PARAMETER.sub("17", endpoint.path)
        body = json.dumps(sample(endpoint.schema or {"type": "object"})).encode()
        headers = Headers({"Content-Type": "application/json"})
        request = Request(endpoint.method, "", f"/{api.name}{path}", headers, body)
        payload = Payload(request, Bounds())
        matcher = Matcher(policy, find_route(policy, request), SentRequest(payload), payload)
        call = Call("c", 0, "agent", api.name, request, endpoint.method, path, "")
        assert matcher.match(call, PLAIN).action.name == endpoint.name
        lookups.append((endpoint.method, plain_segments(path)))
        steps.append((matcher, call))
    return {
        "look-up": lambda: [api.action_router.find(*where) for where in lookups],
        "match step": lambda: [matcher.match(call, PLAIN) for matcher, call in steps],
    }


def microseconds(functions, rounds):
    best = [float("inf")] * len(functions)
    for _ in range(rounds):
        for at, function in enumerate(functions):
            start = time.process_time()
            for _ in range(50):
                function()
            best[at] = min(best[at], (time.process_time() - start) * 1e6 / 50 / FEW)
    return best


def loading(file):
    """Of `checkvalve check` in a new process, so with Python's start and cold caches."""
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
    command = [sys.executable, "-m", "checkvalve", "check", file]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.monotonic() - start, sum(after[:2]) - sum(before[:2])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--openapi", help="a real description")
    parser.add_argument("--actions", type=int, default=1200, help="of the made-up one")
    parser.add_argument("--rounds", type=int, default=40)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        made_up, file = Path(folder, "api.json"), Path(folder, "big.yaml")
        made_up.write_text(json.dumps(description(options.actions)))
        many = from_openapi(options.openapi or str(made_up), None)
        file.write_text(policy_text(many))
        wall, cpu = loading(file)
    size = len(many.endpoints)
    print(f"loading {size} actions: {wall:.2f} s, {cpu:.2f} s of CPU (goal: under 5 s)")
    timed = [many.endpoints[n * (size - 1) // (FEW - 1)] for n in range(FEW)]
    used = {name: many.resources[name] for endpoint in timed for name in endpoint.state}
    few = replace(many, endpoints=timed, resources=used)
    small, large = (
        matching(load([Source("policy", policy_text(draft).encode())]), timed)
        for draft in (few, many)
    )
    for name in small:
        among_few, among_many = microseconds([small[name], large[name]], options.rounds)
        print(
            f"{name}: {among_few:.2f} µs among {FEW}, {among_many:.2f} µs among {size}; "
            f"ratio {among_many / among_few:.2f} (goal: at most 1.2)"
        )


if __name__ == "__main__":
    main()
