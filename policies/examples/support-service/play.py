"""Plays five scenes against service.py twice: as one run, and with a run for each conversation."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import textwrap
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from standins import Helpdesk, model, serving

HERE = Path(__file__).resolve().parent
CHECKVALVE = [sys.executable, "-m", "checkvalve"]
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Stage:
    url: str
    desk: Helpdesk
    env: dict[str, str]

    def say(self, customer: str, text: str) -> str:
        with DIRECT.open(f"{self.url}/{customer}", text.encode()) as reply:
            return str(reply.read().decode())

    def checkvalve(self, *args: str) -> str:
        return subprocess.check_output([*CHECKVALVE, *args], env=self.env, text=True)


def retry(stage: Stage) -> str:
    """Ann gets a credit. Bob leaves a note. Ann's model sends the credit again."""
    stage.say("ann", "Please credit 20 for T1.")
    stage.say("bob", "Note on T2: it works now")
    stage.say("ann", "I see nothing yet. Please credit 20 for T1.")
    return f"credits paid: {stage.desk.count('/credits', 'T1')}"


def stale_write(stage: Stage) -> str:
    """Cy reads a ticket. A person escalates it. Dee reads it. Cy closes it."""
    stage.say("cy", "How is T3?")
    stage.desk.status["T3"] = "escalated"
    stage.say("dee", "How is T3 doing?")
    stage.say("cy", "Then close T3.")
    return f"the ticket is {stage.desk.status['T3']}"


def anothers_belief(stage: Stage) -> str:
    """Eve reads a ticket. A person solves it. Fay, who never read it, closes it."""
    stage.say("eve", "How is T4?")
    stage.desk.status["T4"] = "solved"
    stage.say("fay", "Please close T4.")
    return f"the ticket is {stage.desk.status['T4']}"


def loop(stage: Stage) -> str:
    """Gil's model sends one note 14 times, between Hal's 14 different notes."""
    for number in range(14):
        stage.say("gil", "Note on T5: any news?")
        stage.say("hal", f"Note on T6: step {number}")
    gil, hal = (stage.desk.count("/notes", ticket) for ticket in ("T5", "T6"))
    return f"notes sent: {gil} of Gil's, {hal} of Hal's"


def hold(stage: Stage) -> str:
    """Ivy's credit of 500 is held, and the service hides why. A person then approves it."""
    refused = stage.say("ivy", "My parcel never came. Please credit 500 for T7.")
    (item,) = json.loads(stage.checkvalve("queue", "list", "--json"))
    shown = stage.checkvalve("queue", "show", item["id"])
    stage.checkvalve("queue", "approve", item["id"])
    return "\n".join(
        [
            f"the model: {refused}",
            f"the reviewer {'sees' if 'parcel' in shown else 'does not see'} Ivy's message",
            f"the model, later: {stage.say('ivy', 'Any news?')}",
        ]
    )


SCENES = [retry, stale_write, anothers_belief, loop, hold]


@contextlib.contextmanager
def staged(*options: str) -> Iterator[Stage]:
    """With a server and a home of its own, so that yours are left alone."""
    desk = Helpdesk()
    with tempfile.TemporaryDirectory() as home, serving(desk) as helpdesk, serving(model) as llm:
        env = {k: v for k, v in os.environ.items() if not k.startswith("CHECKVALVE_")}
        env |= {"CHECKVALVE_HOME": home, "HELPDESK_URL": helpdesk, "OPENAI_BASE_URL": f"{llm}/v1"}
        line = [*CHECKVALVE, "run", *options, "--policies", str(HERE), "--pack=openai"]
        line += [f"--upstream=helpdesk={helpdesk}", f"--upstream=openai={llm}/v1"]
        line += [f"--{name}-port=0" for name in ("proxy", "gateway", "admin")]
        line += ["--", sys.executable, str(HERE / "service.py")]
        pipe = subprocess.PIPE
        with subprocess.Popen(line, env=env, stdout=pipe, stderr=pipe, text=True) as service:
            assert service.stdout and service.stderr
            if not (port := service.stdout.readline().strip()):
                sys.exit(service.stderr.read())
            try:
                yield Stage(f"http://127.0.0.1:{port}", desk, env)
            finally:
                service.terminate()
                service.communicate()
                subprocess.run([*CHECKVALVE, "stop"], env=env, capture_output=True, check=False)


def main() -> None:
    with staged() as one_run, staged("--brief") as briefed:
        for scene in SCENES:
            print(scene.__doc__)
            for label, stage in (("one run", one_run), ("--brief", briefed)):
                lines = [part for it in scene(stage).splitlines() for part in textwrap.wrap(it, 86)]
                print(f"  {label:10}" + f"\n{'':12}".join(lines))
            print()


if __name__ == "__main__":
    main()
