"""What a call to a far API takes, beside a direct client: python -m tests.benchmarks.round_trips"""

import argparse
import contextlib
import ssl
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from tests.benchmarks.distance import Distance
from tests.benchmarks.programs import Nginx, certificates
from tests.support.proxy import Proxy

POLICY = """
resources:
  order: {read: "GET /orders/{id}", watch: [open]}
actions:
  note: {match: POST /notes}
  refund:
    match: POST /refunds
    state: {order: order(args.order)}
    rules: [{require: state.order.open}]
    reconcile:
      read: GET /refunds?order=${args.order}
      found: response.body.?data.orValue([]).filter(r, r.amount == args.amount)
"""
CALLS = {
    "a read": lambda client, n: client.get(f"/orders/{n}"),
    "a write with no state": lambda client, n: client.post("/notes", json={"number": n}),
    "with state and reconcile": lambda client, n: client.post(
        "/refunds", json={"order": "first", "amount": n}
    ),
}
DOORS = ("direct", "gateway", "proxy")


def direct_client(url, ca):
    """It keeps a connection for as long as the server does."""
    trust, limits = ssl.create_default_context(cafile=ca), httpx.Limits(keepalive_expiry=None)
    return httpx.Client(base_url=url, verify=trust, limits=limits, trust_env=False, timeout=30)


def timed(client, call, wait, options):
    time.sleep(wait)
    client.get("/orders/first").raise_for_status()  # so that a write has a belief to move
    times = []
    for number in range(options.calls):
        time.sleep(options.pause)
        began = time.perf_counter()
        call(client, number).raise_for_status()
        times.append(time.perf_counter() - began)
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--round-trip", type=float, default=0.1)
    parser.add_argument("--pause", type=float, default=3)
    parser.add_argument("--calls", type=int, default=15)
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ca, pem = certificates(folder)
        nginx, distance = Nginx(stack, folder, pem), Distance(options.round_trip)
        lanes = {f"api{n}": lane for n, lane in enumerate((c, d) for c in CALLS for d in DOORS)}
        policies = {api: (distance.to(nginx.secure), POLICY) for api in lanes}
        proxy = stack.enter_context(Proxy(folder, policies, "--upstream-ca", ca))
        threads, results = stack.enter_context(ThreadPoolExecutor(len(lanes))), {}
        for number, (api, (call, door)) in enumerate(lanes.items()):
            if door == "direct":
                client = stack.enter_context(direct_client(proxy.upstreams[api], ca))
            else:
                client = proxy.agent(door, api=api)
            wait = number * options.pause / len(lanes)
            results[call, door] = threads.submit(timed, client, CALLS[call], wait, options)
        times = {lane: result.result() for lane, result in results.items()}
        assert nginx.writes == 2 * len(DOORS) * options.calls, nginx.writes
    print(f"{'in direct calls':36} median  mean  the first five")
    for (call, door), taken in times.items():
        trips = [each / statistics.median(times[call, "direct"]) for each in taken]
        middle = f"{statistics.median(trips):6.2f} {statistics.mean(trips):5.2f}"
        print(f"{call:26} {door:9} {middle} ", *(f"{each:.1f}" for each in trips[:5]))


if __name__ == "__main__":
    main()
