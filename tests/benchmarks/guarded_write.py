"""A guarded write beside mitmproxy with no addon: python -m tests.benchmarks.guarded_write"""

import argparse
import contextlib
import functools
import shutil
import socket
import ssl
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import trustme

from tests.benchmarks.load import drive
from tests.support.ports import free_port
from tests.support.proxy import Proxy
from tests.support.redis_server import RedisServer
from tests.support.waiting import accepts, until

POLICY = """
holds: {wait: 0s}
resources:
  order: {read: "GET /orders/{id}", watch: [open]}
actions:
  order: &order
    match: POST /orders
    schema:
      type: object
      required: [order, amount, currency]
      properties:
        order: {type: string}
        amount: {type: integer, minimum: 1}
        currency: {type: string}
        note: {type: string}
    rules:
      - block: args.amount > 100000
      - require: args.currency in ['usd', 'eur']
      - hold: args.amount > 10000
  checked:
    <<: *order
    match: POST /checked
    state: {order: order(args.order)}
"""
NGINX = """
daemon off; master_process off; pid nginx.pid; events {{}}
http {{
  access_log off; keepalive_requests 100000000;
  client_body_temp_path .; proxy_temp_path .;
  fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  upstream shop {{ server {host}; keepalive 64; keepalive_requests 100000000; }}
  server {{
    listen 127.0.0.1:{port};
    location / {{ proxy_pass http://shop; proxy_http_version 1.1; proxy_set_header Connection ""; }}
  }}
}}
"""
BARE, BARE_TLS = "mitmproxy, no addon", "mitmproxy, no addon, TLS"


@contextlib.contextmanager
def running(command, **options):
    process = subprocess.Popen(command, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def start_upstream(stack, *certificate):
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1024))
    command = [sys.executable, "-m", "tests.benchmarks.load", str(listener.fileno()), *certificate]
    stack.enter_context(running(command, pass_fds=[listener.fileno()]))
    return f"127.0.0.1:{listener.getsockname()[1]}"


def start_all(stack, folder):
    """Returns the upstreams' URLs, each path as a function, and lines about start-up."""
    authority, ca = trustme.CA(), folder / "upstream-ca.pem"
    authority.cert_pem.write_to_path(ca)
    pem = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    pem.write_to_path(folder / "upstream.pem")
    host, secure = start_upstream(stack), start_upstream(stack, folder / "upstream.pem")

    def plain(port, target):
        return functools.partial(drive, port, target, host)

    def tunnelled(port, trusted):
        tls = ssl.create_default_context(cafile=trusted)
        return functools.partial(drive, port, "/orders", secure, tls=tls)

    port, mitmdump = free_port(), Path(sys.executable).with_name("mitmdump")
    options = ["--listen-host=127.0.0.1", f"--listen-port={port}", f"--set=confdir={folder}"]
    options.append(f"--set=ssl_verify_upstream_trusted_ca={ca}")
    stack.enter_context(running([mitmdump, "--quiet", *options]))
    until(lambda: accepts(port))
    paths, notes = {BARE: plain(port, f"http://{host}/orders")}, []
    paths[BARE_TLS] = tunnelled(port, folder / "mitmproxy-ca-cert.pem")
    if nginx := shutil.which("nginx"):
        port = free_port()
        (folder / "nginx.conf").write_text(NGINX.format(host=host, port=port))
        stack.enter_context(running([nginx, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]))
        until(lambda: accepts(port))
        paths["nginx, no guard"] = plain(port, "/orders")

    redis = stack.enter_context(RedisServer(folder / "redis"))
    policies = {"shop": (f"http://{host}", POLICY), "secure": (f"https://{secure}", POLICY)}
    for store, url in (("Redis", redis.url), ("SQLite", None)):
        proxy = Proxy(folder / store, policies, "--upstream-ca", ca, redis=url)
        started = time.perf_counter()
        stack.enter_context(proxy)
        notes.append((store, proxy, time.perf_counter() - started))
        paths[f"gateway, {store}"] = plain(proxy.port("gateway"), "/shop/orders")
        paths[f"gateway, {store}, re-fetch"] = plain(proxy.port("gateway"), "/shop/checked")
        paths[f"interceptor, {store}"] = plain(proxy.port("proxy"), f"http://{host}/orders")
        paths[f"interceptor, {store}, TLS"] = tunnelled(proxy.port("proxy"), proxy.home / "ca.pem")
    pair = Proxy(
        folder / "pair", policies, "--workers=2", redis=redis.url, home=folder / "Redis/home"
    )
    paths["gateway, Redis, 2 workers"] = plain(
        stack.enter_context(pair).port("gateway"), "/shop/orders"
    )
    return (f"http://{host}/", f"https://{secure}/"), paths, notes


def megabytes(proxy):
    return sum(process.memory_info().rss for process in proxy.processes()) / 1e6


def ratio(measured, bases):
    ratios = [value / base for value, base in zip(measured, bases, strict=True)]
    return f"{statistics.median(ratios):5.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        urls, paths, notes = start_all(stack, folder)
        rates, latencies = ({name: [] for name in paths} for _ in range(2))
        replies = sum(path(32, 0.5)[0] for path in paths.values())  # to warm up
        for _ in range(options.rounds):  # in turns, so that a noisy moment hits all alike
            for name, path in paths.items():
                busy, alone = path(32, options.seconds), path(1, options.seconds / 4)
                rates[name].append(busy[1])
                latencies[name].append(alone[2])
                replies += busy[0] + alone[0]
        trust = ssl.create_default_context(cafile=folder / "upstream-ca.pem")
        writes = sum(httpx.get(url, trust_env=False, verify=trust).json()["writes"] for url in urls)
        assert writes == replies, f"{replies} replies, but {writes} writes at the upstream"

        print(f"{'path':28} {'calls/s':>8}  ratio (range)  {'ms, 1 conn.':>14}  ratio (range)")
        for name in paths:
            bare = BARE_TLS if name.endswith("TLS") else BARE
            print(
                f"{name:28} {statistics.median(rates[name]):8.0f}"
                f"  {ratio(rates[name], rates[bare])}"
                f" {statistics.median(latencies[name]) * 1000:8.2f}"
                f"  {ratio(latencies[name], latencies[bare])}"
            )
        for store, _, ready in notes:
            print(f"{store}: first start {ready:.2f} s")


if __name__ == "__main__":
    main()
