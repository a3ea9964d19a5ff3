"""Calls that meet a server's closing of idle connections: python -m tests.benchmarks.keep_alive

It fails if Checkvalve loses a call, or if the upstream's count of writes differs from the agents'.
"""

import argparse
import contextlib
import itertools
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import httpx

from tests.benchmarks.distance import Distance
from tests.benchmarks.programs import Nginx, certificates, program, python_program, running
from tests.benchmarks.round_trips import direct_client
from tests.support.ports import free_port
from tests.support.proxy import Proxy
from tests.support.waiting import accepts, until

POLICY = "breaker: false\nactions: {note: {match: POST /notes}}"
# Each server notes a POST as one byte in the file `writes`, as nginx does.
PYTHON_APPS = """
def note(method):
    with open("writes", "a") as writes:
        writes.write("." * (method == "POST"))

async def asgi(scope, receive, send):
    await receive()
    note(scope["method"])
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": b"{}"})

def wsgi(environ, start):
    environ["wsgi.input"].read()
    note(environ["REQUEST_METHOD"])
    start("200 OK", [("Content-Length", "2")])
    return [b"{}"]
"""
NODE_APP = """
const fs = require("fs"), [pem, port] = [fs.readFileSync(process.argv[1]), process.argv[2]];
require("https").createServer({key: pem, cert: pem}, (request, reply) => {
  if (request.method == "POST") fs.appendFileSync("writes", ".");
  request.resume().on("end", () => reply.end("{}"));
}).listen(port, "127.0.0.1");
"""
# The pauses between calls lie around the time after which each closes a connection by default.
PAUSES = {"uvicorn": (4.5, 5.5), "gunicorn": (1.5, 3.5), "Node": (4.5, 6.5), "nginx": (1, 4)}
RELOAD_EVERY = 2.3
LANES = 5


def start_servers(stack, folder, pem):
    ports = {name: free_port() for name in ("uvicorn", "gunicorn", "Node")}
    commands = {
        "uvicorn": [
            *python_program("uvicorn"),
            *("apps:asgi", "--lifespan=off", "--log-level=error", f"--ssl-certfile={pem}"),
            *("--host=127.0.0.1", f"--port={ports['uvicorn']}"),
        ],
        "gunicorn": [
            *python_program("gunicorn"),
            *("apps:wsgi", "--threads=32", "--log-level=error", f"--certfile={pem}"),
            f"--bind=127.0.0.1:{ports['gunicorn']}",
        ],
        "Node": [program("node"), "-e", NODE_APP, pem, str(ports["Node"])],
    }
    for name in PAUSES:
        (folder / name).mkdir()
    for name, command in commands.items():
        (folder / name / "apps.py").write_text(PYTHON_APPS)
        stack.enter_context(running(command, cwd=folder / name))
    until(lambda: all(map(accepts, ports.values())))
    nginx = Nginx(stack, folder / "nginx", pem)
    return {**ports, "nginx": nginx.secure}, nginx


def call_slowly(client, method, pauses, seed, seconds):
    """Gives the status of each call, or 0 if it got no reply."""
    rng, statuses, end = random.Random(seed), [], time.monotonic() + seconds
    while time.monotonic() < end:
        time.sleep(rng.uniform(*pauses))
        body = {"number": len(statuses)} if method == "POST" else None
        try:
            reply = client.request(method, f"/notes?n={len(statuses)}", json=body)
            statuses.append(reply.status_code)
        except httpx.TransportError:
            statuses.append(0)
    return statuses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--round-trip", type=float, default=0.2)
    parser.add_argument("--seconds", type=float, default=90)
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ca, pem = certificates(folder)
        (ports, nginx), distance = start_servers(stack, folder, pem), Distance(options.round_trip)
        kinds = list(itertools.product(PAUSES, ("GET", "POST"), ("direct", "Checkvalve")))
        lanes = {f"api{n}": kind for n, kind in enumerate(kinds * LANES)}
        urls = {api: distance.to(ports[server]) for api, (server, _, _) in lanes.items()}
        policies = {api: (urls[api], POLICY) for api in lanes if lanes[api][2] != "direct"}
        proxy = stack.enter_context(Proxy(folder, policies, "--upstream-ca", ca))
        threads, results = stack.enter_context(ThreadPoolExecutor(len(lanes))), {}
        for api, (server, method, _) in lanes.items():
            client = proxy.agent(api=api) if api in policies else direct_client(urls[api], ca)
            stack.callback(client.close)
            how = method, PAUSES[server], api, options.seconds
            results[api] = threads.submit(call_slowly, client, *how)
        while wait(results.values(), RELOAD_EVERY).not_done:
            nginx.process.send_signal(signal.SIGHUP)
        writes = {name: (folder / name / "writes").stat().st_size for name in PAUSES}
    made, lost = Counter(), Counter()
    for api, result in results.items():
        made[lanes[api]] += len(result.result())
        lost[lanes[api]] += sum(status != 200 for status in result.result())
    for kind in kinds:
        print(f"{' '.join(kind):28} lost {lost[kind]:3} of {made[kind]}")
    answered = Counter()
    for (server, method, _), count in (made - lost).items():
        answered[server] += count * (method == "POST")
    print(f"writes answered: {dict(answered)}\nat the upstream: {writes}")
    sys.exit(answered != Counter(writes) or any(who != "direct" for _, _, who in +lost))


if __name__ == "__main__":
    main()
