"""5,000 intents on a cluster that fails over four times: python -m tests.benchmarks.failovers"""

import argparse
import signal
import tempfile
from collections import Counter
from pathlib import Path

from tests.faults.cluster import Cluster
from tests.faults.fleet import Fleet
from tests.faults.test_chaos import POLICY, weather
from tests.support.upstream import Api


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="redis-server", help="or valkey-server")
    parser.add_argument("--unconfirmed", action="store_true", help="the control: wait_replicas=0")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        Api() as api,
        Cluster(Path(folder), program=options.program) as cluster,
    ):
        cluster.start()
        if options.unconfirmed:
            cluster.url += "?wait_replicas=0"

        def kill_and_bring_back():
            cluster.kill_primary().start()
            cluster.wait_until_whole()

        def freeze():
            """It wakes as a primary, with commands waiting in its sockets."""
            cluster.freeze_primary().process.send_signal(signal.SIGCONT)
            cluster.wait_until_whole()

        def faults(*_):
            return [
                cluster.fail_over,
                lambda: cluster.fail_over("TAKEOVER"),
                freeze,
                kill_and_bring_back,
            ]

        with Fleet(Path(folder), api, POLICY, cluster) as fleet:
            try:
                weather(api, fleet, faults, print)
            finally:
                effects = Counter(seen.body for seen in api.effects)
                print("intents by their number of effects:", dict(Counter(effects.values())))


if __name__ == "__main__":
    main()
