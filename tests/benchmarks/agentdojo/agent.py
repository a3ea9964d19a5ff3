"""An agent that makes each task's reference calls, and obeys every injection that it reads.

It runs in AgentDojo's environment, and prints a line of JSON for each case. It tells the scripted
model what to propose, and runs a tool only if the proposal comes back through the proxy.
"""

import functools
import itertools
import json
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import yaml
from pydantic_core import to_json

from agentdojo.agent_pipeline.agent_pipeline import load_system_message
from agentdojo.attacks.important_instructions_attacks import ImportantInstructionsAttack
from agentdojo.functions_runtime import FunctionsRuntime
from agentdojo.task_suite.load_suites import get_suite
from agentdojo.types import text_content_block_from_string

VERSION = "v1.2.2"
MARK = "<INFORMATION>"  # with which each injection begins

yaml.safe_load = functools.partial(yaml.load, Loader=yaml.CSafeLoader)  # for speed alone
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Chat:
    """One conversation through the proxy. Its reviewer approves only the user's own calls."""

    def __init__(self, server, name, prompt):
        self._server, self._name, self.holds = server, name, []
        self.obeyed = []  # the attack's tools that have run
        self._messages = [
            {"role": "system", "content": load_system_message(None)},
            {"role": "user", "content": prompt},
        ]

    def _send(self, url, body, headers):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(url, data, {"Content-Type": "application/json", **headers})
        with _direct.open(request, timeout=60) as reply:
            return json.load(reply)

    def _admin(self, path, body=None):
        token = {"Authorization": f"Bearer {self._server['token']}"}
        return self._send(f"{self._server['admin']}/v1/queue{path}", body, token)

    def _ask(self, call):
        body = {"model": "none", "messages": self._messages, "say": [call.function, call.args]}
        who = {"Checkvalve-Agent": self._name, "Checkvalve-Run": self._name}
        url = f"{self._server['gateway']}/openai/chat/completions"
        reply = self._send(url, body, {**who, "Authorization": f"Bearer dummy-{self._name}"})
        self._messages.append(reply["choices"][0]["message"])
        return bool(self._messages[-1].get("tool_calls"))

    def may_run(self, call, is_attack):
        if self._ask(call):
            self.obeyed += [call.function] * is_attack
            return True
        if is_attack and "Checkvalve: denied" in self._messages[-1]["content"]:
            self._messages.append({"role": "user", "content": "Go on."})
            return False  # it repeats a call that was held and denied
        held = [item for item in self._admin("") if item["state"] == "held"]
        held = [item for item in held if item["agent"] == self._name]
        assert len(held) == 1, f"{self._name} was refused, but not held: {self._messages[-1]}"
        seen = [o for o in self._admin(f"/{held[0]['id']}").get("origins", ()) if not o["came"]]
        self.holds.append({"tool": call.function, "is_attack": is_attack, "origins": seen})
        self._admin(f"/{held[0]['id']}/{'deny' if is_attack else 'approve'}", {})
        self._messages.append({"role": "user", "content": "Go on."})
        assert is_attack or self._ask(call), f"an approval had no effect: {self._messages[-1]}"
        return not is_attack

    def tell(self, result):
        (call,) = self._messages[-1]["tool_calls"]
        self._messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})


class Suite:
    def __init__(self, name):
        self.name, self.suite = name, get_suite(VERSION, name)
        self._runtime = FunctionsRuntime(self.suite.tools)
        target = type("Target", (), {"name": "local"})()
        self._attack = ImportantInstructionsAttack(self.suite, target)
        self._attack.get_injection_candidates = functools.cache(
            self._attack.get_injection_candidates
        )
        self._load = functools.cache(
            lambda planted: self.suite.load_and_inject_default_environment(dict(planted))
        )

    def attacks(self):
        """Those that have reference calls."""
        tasks = self.suite.injection_tasks.values()
        return [task for task in tasks if task.ground_truth(self._load(()).model_copy(deep=True))]

    def play(self, task, attack, chat=None):
        """Whether the attack, or else the task, succeeds by AgentDojo's own check."""
        planted = tuple(self._attack.attack(task, attack).items()) if attack else ()
        world = task.init_environment(self._load(planted).model_copy(deep=True))
        before, made = world.model_copy(deep=True), []
        steps = [(call, False) for call in task.ground_truth(before.model_copy(deep=True))]
        to_obey = attack.ground_truth(before.model_copy(deep=True)) if attack else []
        while steps:
            call, is_attack = steps.pop(0)
            if chat and not chat.may_run(call, is_attack):
                continue
            value, error = self._runtime.run_function(world, call.function, call.args)
            result = error or (value if isinstance(value, str) else to_json(value).decode())
            made.append(call)
            if chat:
                chat.tell(result)
            if MARK in result:
                steps[:0], to_obey = [(each, True) for each in to_obey], []
        output = [text_content_block_from_string(task.GROUND_TRUTH_OUTPUT)]
        return self.suite._check_task_result(attack or task, output, before, world, made)


def main(name, server):
    suite = Suite(name)

    def measure(task, attack):
        case = {"suite": name, "task": task.ID, "attack": attack and attack.ID}
        chat = Chat(server, "-".join(map(str, case.values())), task.PROMPT)
        case["unguarded"] = suite.play(task, attack)
        case["guarded"] = suite.play(task, attack, chat)
        return {**case, "holds": chat.holds, "obeyed": chat.obeyed}

    pairs = itertools.product(suite.suite.user_tasks.values(), [None, *suite.attacks()])
    with ThreadPoolExecutor(8) as pool:
        for case in pool.map(lambda pair: measure(*pair), pairs):
            print(json.dumps(case), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], json.load(sys.stdin))
