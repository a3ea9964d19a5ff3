"""The main job: the real Stripe SDK under `checkvalve run`, against localstripe."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from checkvalve.home import Home
from tests.support.proxy import ANY_PORTS, CHECKVALVE, checkvalve, clean_environment
from tests.support.stripe import LocalStripe
from tests.support.waiting import until


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_the_story(scheme, own_redis_url, upstream_tls, home):
    ca = upstream_tls[1]
    with LocalStripe(ca.with_name("server.pem"), ca) if scheme == "https" else LocalStripe() as api:
        twice, small, shared, large = charges = [api.charge(n) for n in (5000, 5000, 5000, 50000)]
        options = ["--pack", "stripe", "--upstream", f"stripe={api.url}", "--upstream-ca", ca]
        options += ["--redis", own_redis_url] if own_redis_url else []
        script = [sys.executable, Path(__file__).with_name("stripe_agent.py"), api.url, *charges]
        with subprocess.Popen(
            [*CHECKVALVE, "run", *options, *ANY_PORTS, "--", *script],
            env=clean_environment(home),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as agent:

            def result():
                line = agent.stdout.readline()
                assert line, agent.stderr.read()
                return json.loads(line)

            assert result() == result()
            assert api.refunded(twice) == [1000]

            status, reason = result()
            assert (status, api.refunded(small)) == (403, [])
            assert "Only 5000 is left on this charge." in reason

            assert result() == "read"
            api.post("/v1/refunds", charge=shared, amount=700)
            print(file=agent.stdin, flush=True)
            status, reason = result()
            assert (status, api.refunded(shared)) == (412, [700])
            assert "amount_refunded was 0 and is now 700" in reason

            (item,) = until(lambda: json.loads(checkvalve(home, "queue", "list", "--json").stdout))
            assert (item["action"], item["args"]["amount"], api.refunded(large)) == (
                "refund",
                20000,
                [],
            )
            assert checkvalve(home, "queue", "approve", item["id"]).returncode == 0
            result()  # the refund, unless the approval took longer than the connection waits
            assert result().startswith("re_")
            assert api.refunded(large) == [20000]

            summary = agent.stderr.read()
        assert agent.returncode == 0
        assert "2 sent, 2 replayed, 2 refused, 0 waiting" in summary
        assert Home(home).servers() == []
