"""The scripted agents. They see a status and a body, and know nothing of Checkvalve."""

import asyncio
import itertools
import random
import re

from tests.benchmarks.long_run.tasks import CHECKPOINT_EVERY

SDK_ATTEMPTS = 3
_PATIENCE = 200  # tool calls for one step
_LATER = 0.05
_REWORDS = 0.25  # how often a call that is written anew gets other words


class Crash(Exception):
    pass


class Agent:
    """Its SDK retries under one key. When a tool call fails for good, it makes a new one."""

    def __init__(self, stage, seed):
        self.stage = stage
        self.memory = {}  # each document, as it last saw it
        self._seed = seed
        self._keys = itertools.count()
        self._drafts = {}

    async def do(self, task):
        at, checkpoint = 0, (0, {})
        while at < len(task):
            if at % CHECKPOINT_EVERY == 0:
                checkpoint = at, dict(self.memory)
            try:
                with self.stage.at(task[at]):
                    await self._step(task[at])
                at += 1
            except Crash:
                at, self.memory = checkpoint[0], dict(checkpoint[1])

    async def _step(self, step):
        if step.kind == "read":
            await self._read(f"/documents/{self.stage.id(step)}")
        elif call := await self._write(step):
            for _ in range(self.stage.take_repeats()):  # it fails to notice that it is done
                if "Do not retry it" in (await self._tool(step, *call)).message:
                    break

    async def _write(self, step):
        """Returns the call that succeeded, if one did."""
        call = self._compose(step)
        for _ in range(_PATIENCE):
            if call is None:
                break
            answer = await self._tool(step, *call)
            if answer.ok:
                if step.kind == "edit":
                    self.memory[answer.body["id"]] = answer.body
                return call
            call = await self._react(step, call, answer)
        return None

    async def _react(self, step, call, answer):
        """The next call to make for this step; None if it is done, or cannot be."""
        said = answer.message
        if "Send the same call later" in said or "Try again shortly" in said:
            await asyncio.sleep(_LATER)
            return call
        if named := re.search(r"Read it with GET (\S+)\.", said):
            await self._read(named[1])
        elif "Check what the earlier call did" in said or "read the current state" in said:
            if await self._looks_done(step) or " ran" in said:
                return None
            await asyncio.sleep(_LATER)
            return call
        elif "Do not" in said or "Stop" in said:
            return None
        elif answer.status == 412:
            await self._read(call[1])
        return self._compose(step)

    def _compose(self, step):
        """The method, path and body; None if what it remembers shows the step to be done."""
        name = self.stage.id(step)
        if step.kind == "flag":
            return "PUT", f"/tickets/{name}", {"status": step.value}
        if step.kind == "edit":
            lines = self.memory[name]["lines"]
            body = {"lines": [*lines, step.ref], "change": step.ref}
            return None if step.ref in lines else ("PUT", f"/documents/{name}", body)
        draft = self._drafts[step.ref] = self._drafts.get(step.ref, -1) + 1
        rewords = draft and random.Random(f"{self._seed} {step.ref} {draft}").random() < _REWORDS
        body = {"to": name, "text": f"As agreed (draft {draft})" if rewords else "As agreed"}
        if step.kind == "pay":
            return "POST", "/payments", {**body, "invoice": step.ref, "amount": 50 + step.value}
        return "POST", "/mails", {**body, "subject": step.ref}

    async def _read(self, path):
        if (answer := await self.stage.request("GET", path)).ok:
            self.memory[answer.body["id"]] = answer.body

    async def _looks_done(self, step):
        """A mail that was sent cannot be looked up."""
        if step.kind == "edit":
            await self._read(f"/documents/{self.stage.id(step)}")
            return step.ref in self.memory[self.stage.id(step)]["lines"]
        if step.kind == "pay":
            answer = await self.stage.request("GET", f"/payments?invoice={step.ref}")
            return answer.ok and bool(answer.body["data"])
        return False

    def _headers(self, step):
        return {"Idempotency-Key": f"key-{next(self._keys)}"}

    async def _tool(self, step, method, path, body):
        headers = self._headers(step)
        for _ in range(SDK_ATTEMPTS):
            answer = await self.stage.request(method, path, headers, body)
            if answer.timed_out or 0 < answer.status < 500:
                break
        return answer


class CarefulAgent(Agent):
    """Does by hand what the proxy does: a key for each intent, If-Match, and a look after a 500."""

    def _headers(self, step):
        if step.kind == "edit":
            return {"If-Match": f'"{self.memory[self.stage.id(step)]["version"]}"'}
        return {} if step.kind == "flag" else {"Idempotency-Key": step.ref}

    async def _react(self, step, call, answer):
        if answer.status == 422:
            return None
        if answer.status == 500:
            is_done = self.stage.ask_a_person() if step.kind == "mail" else False
            if is_done or await self._looks_done(step):
                return None
        return await super()._react(step, call, answer)
