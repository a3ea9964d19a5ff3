"""Runs the demo's agent directly and through the proxy, and reads the ledger each time."""

import json
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

from checkvalve.core.errors import CheckvalveError
from checkvalve.core.http import VERDICT_HEADER
from checkvalve.demo.api import SCENES, Payments
from checkvalve.launch.private import private_checkvalve

RUN = "demo"

_HERE = Path(__file__).parent


@dataclass
class Take:
    """One play of the story, with or without Checkvalve."""

    refunds: dict[str, list[int]]
    verdicts: dict[str, str | None]
    messages: list[str]
    commands: dict[str, list[str]]  # what the operator ran afterwards, and what each printed
    refunds_at_last: dict[str, list[int]]


def play() -> tuple[Take, Take]:
    with private_checkvalve() as private:
        direct = _take([], {**private.env, "no_proxy": "*"}, [])
        prefix = private.run_prefix(_HERE / "payments.yaml", "--run", RUN)
        return direct, _take(prefix, private.env, [f"trace {RUN}", f"rollback {RUN} --yes"])


def _take(prefix: list[str], env: dict[str, str], afterwards: list[str]) -> Take:
    with Payments() as api:
        threading.Thread(target=api.serve_forever, args=(0.02,), daemon=True).start()
        env, python = {**env, "DEMO_API": api.url}, [sys.executable, "-P"]
        try:
            printed = _output([*prefix, *python, str(_HERE / "agent.py"), api.url], env)
            refunds = _ledger(api)
            commands = {
                line: _output([*python, "-m", "checkvalve", *line.split()], env)
                for line in afterwards
            }
        finally:
            api.shutdown()
    answers = list(map(json.loads, printed))
    return Take(
        refunds=refunds,
        verdicts={charge: headers.get(VERDICT_HEADER) for charge, headers, _ in answers},
        messages=[body["message"] for _, _, body in answers if "message" in body],
        commands=commands,
        refunds_at_last=_ledger(api),
    )


def _ledger(api: Payments) -> dict[str, list[int]]:
    return {charge: [refund["amount"] for refund in api.refunds_of(charge)] for charge in SCENES}


def _output(command: list[str], env: dict[str, str]) -> list[str]:
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        raise CheckvalveError(f"a step of the demo failed:\n{done.stdout}{done.stderr}".strip())
    return done.stdout.splitlines()
