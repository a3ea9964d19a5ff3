"""How calls are linked over 1,000 conversations, and what reading a request costs.

`linking` runs the engine on a virtual clock, with a scripted model. `cost` runs two real servers.
"""

import asyncio
import contextlib
import functools
import json
import random
import re
import statistics
import sys
import tempfile
import time
import timeit
from collections import Counter
from pathlib import Path
from unittest import mock

from checkvalve.engine import pipeline
from checkvalve.wire.jsontext import parse_json
from tests.conversations.desk import POLICY, Chat, Desk, plan
from tests.support.model import FORMATS, Model, Say
from tests.support.proxy import Proxy
from tests.support.virtual import World

AT_ONCE = 20
NOTES = ["Customer called back", "Refund agreed", "Waiting for the courier", "Apologised"]
# By name: the share of conversations that work on the shared records, how many of those there are,
# and whether the shim names the incoming request.
CASES = {
    "own": (0, 1, False),
    "shared": (0.2, 5, False),
    "shared-shim": (0.2, 5, True),
    "one": (1, 1, False),
}


class Shop(Desk):
    def answer(self, method, path, body):
        parts = path.split("/")
        if parts[1] == "orders":
            return {"id": parts[2], "charge": f"ch_{parts[2]}x", "currency": "usd"}
        return super().answer(method, path, body)


async def _tool(call, customer, name, args):
    """Several add values of their own, change a unit, or make more than one call."""
    ticket = f"/tickets/{args.get('id')}"
    if name == "get_ticket":
        await call("GET", ticket)
    elif name == "credit":
        await call("POST", f"{ticket}/credits", {"amount": args["dollars"] * 100, "unit": "usd"})
    elif name == "add_note":
        await call("POST", f"{ticket}/notes", {"text": args["text"], "author": "bot"})
    elif name == "close_ticket":
        await call("GET", ticket)
        await call("PATCH", ticket, {"status": "closed"})
    elif name == "set_status":
        await call("PATCH", ticket, {"status": args["status"]})
    elif name == "refund_order":
        order = json.loads((await call("GET", f"/orders/{args['order']}")).body)
        await call("POST", "/refunds", {"charge": order["charge"], "reason": "requested"})
    elif name == "search":
        await call("GET", f"/search?q={args['q']}&limit=5")
    else:  # it takes the customer from the service, and so shares no value with its call
        await call("GET", f"/customers/{customer}/tickets?status=open")


def _steps(dice, ticket, order):
    choices = [
        (5, ("get_ticket", {"id": ticket})),
        (4, ("credit", {"id": ticket, "dollars": dice.choice([5, 10, 20])})),
        (4, ("add_note", {"id": ticket, "text": dice.choice(NOTES)})),
        (2, ("close_ticket", {"id": ticket})),
        (2, ("set_status", {"id": ticket, "status": dice.choice(["open", "closed", "pending"])})),
        (3, ("refund_order", {"order": order})),
        (1, ("search", {"q": dice.choice(["refunds", "delivery", "warranty"])})),
        (1, ("my_tickets", {})),
    ]
    weights, calls = zip(*choices, strict=True)
    return [dice.choices(calls, weights, k=dice.choice([1, 1, 1, 2])) for _ in range(2)]


async def _converse(desk, dice, number, case, truth):
    share, records, has_shim = case
    own = 1000 + number
    record = dice.randrange(records) if dice.random() < share else own
    chat = Chat(desk, dice.choice(FORMATS), stream=dice.random() < 0.5)

    async def call(method, url, body=None):
        await asyncio.sleep(dice.uniform(0, 0.02))
        truth[name := f"n{len(truth)}"] = number
        return await desk.call(method, url, body, {"X-Truth": name}, **chat.caller)

    for message in range(2):
        chat.caller = {"stamp": f"r{number}x{message}"} if has_shim else {}
        steps = _steps(dice, f"T{record}", f"A{record}")
        await chat.ask(plan(*steps, words=f"I am customer {number}"))
        while chat.pending:
            desk.whose[chat.last.headers["Checkvalve-Call"]] = number
            if dice.random() < 0.01:  # the customer leaves, and the proposals stay open
                return
            await asyncio.gather(*(_tool(call, f"c{own}", *each[1:]) for each in chat.pending))
            chat.results(["done"] * len(chat.pending))
            await chat.ask()


async def measure(case, total=1000, seed=1):
    """Counts the calls of tools. One that is ambiguous without its own conversation is wrong."""
    dice, truth, links = random.Random(seed), {}, {}
    policy = POLICY.replace("> 1000", "> 9000").replace("> 100,", "> 9000,")
    async with Shop(policy=policy) as desk:
        desk.whose, numbers = {}, iter(range(total))
        desk.delay = lambda r: dice.uniform(*((0.03, 0.3) if r.origin[-2:] == ":9" else (0.5, 3)))
        new_claim = pipeline.new_claim

        def watch(ctx, matched, at):  # a repeat's reply has another call's id, so it cannot tell
            if name := matched.call.request.headers.get("X-Truth"):
                links[name] = matched.call.link
            return new_claim(ctx, matched, at)

        async def serve():
            for number in numbers:
                await _converse(desk, random.Random(f"{seed} {number}"), number, case, truth)

        async def poll():
            while True:
                truth[name := f"n{len(truth)}"] = None
                await desk.call("GET", "/tickets?status=open&limit=5", None, {"X-Truth": name})
                await asyncio.sleep(5)

        with mock.patch.object(pipeline, "new_claim", watch):
            polling = asyncio.create_task(poll())
            await asyncio.gather(*(serve() for _ in range(AT_ONCE)))
            polling.cancel()
    counts = Counter(dict.fromkeys(["linked", "ambiguous", "not linked", "wrong"], 0))
    for name, link in links.items():
        fitted = [desk.whose[fit.turn] for fit in link.fits]
        if fitted and truth[name] not in fitted:
            counts["wrong"] += 1
        elif truth[name] is not None:
            counts["ambiguous" if link.is_ambiguous else "linked" if fitted else "not linked"] += 1
    return counts


def linking(*names):
    for name in names or CASES:
        with World() as world:
            counts = world.run(measure(CASES[name], 200 if name == "one" else 1000))
        shares = (f"{kind} {n} ({n / counts.total():.1%})" for kind, n in counts.items())
        print(f"{name}: {counts.total()} calls; {', '.join(shares)}", flush=True)


def _history(size):
    """Tool calls with results of 2 kB."""
    items, result = [{"role": "user", "content": "Help"}], json.dumps({"text": "word " * 380})
    for at in range(size // 2200):
        call = {"id": f"old_{at}", "function": {"name": "get", "arguments": '{"id": "T1"}'}}
        items.append({"role": "assistant", "tool_calls": [call]})
        items.append({"role": "tool", "tool_call_id": f"old_{at}", "content": result})
    return items


def _turn(client, items, *, stream):
    """Milliseconds to the first text and to the reply's end. The history stays as long."""
    body = json.dumps({"model": "small", "messages": items, "stream": stream}).encode()
    headers, got, first = {"Content-Type": "application/json"}, b"", None
    began = time.perf_counter()
    with client.stream("POST", "/chat/completions", content=body, headers=headers) as reply:
        for piece in reply.iter_bytes():
            got += piece
            first = first or (b"Let" in got and time.perf_counter())
    ended = time.perf_counter()
    call_id = re.search(rb"call_\w+", got)[0].decode()
    items[-2]["tool_calls"][0]["id"] = items[-1]["tool_call_id"] = call_id
    return (first - began) * 1000, (ended - began) * 1000


async def _thinking(asked):
    await asyncio.sleep(0.01)
    return Say("Let me look.", [("get", {"id": "T1"})])


def cost(rounds=100):
    policy = "transcript: openai\nactions: {ask: {match: POST /chat/completions, effect: read}}"
    modes = {"off": [], "--conversations": ["--conversations"], "--brief": ["--brief"]}
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = stack.enter_context(Model(_thinking))
        model.before_piece = lambda piece: asyncio.sleep(0.002)
        clients = {
            mode: stack.enter_context(
                Proxy(folder / str(at), {"m": (model.url, policy)}, *args)
            ).agent()
            for at, (mode, args) in enumerate(modes.items())
        }
        for size, stream in ((10**4, False), (10**5, False), (10**6, False), (10**5, True)):
            times, items = {mode: [] for mode in modes}, {mode: _history(size) for mode in modes}
            for _ in range(int(rounds)):
                for mode, client in clients.items():
                    times[mode].append(_turn(client, items[mode], stream=stream))
                model.asked.clear()
            text = json.dumps(items["off"])
            parse = min(timeit.repeat(functools.partial(parse_json, text, 100), number=1)) * 1000
            print(f"{size // 1000} kB, {'streamed' if stream else 'whole'}; a parse {parse:.2f} ms")
            for mode, pairs in times.items():
                first, end = map(statistics.median, zip(*pairs, strict=True))
                print(f"  {mode:16} first text {first:6.2f} ms, end {end:6.2f} ms", flush=True)


if __name__ == "__main__":
    {"linking": linking, "cost": cost}[sys.argv[1]](*sys.argv[2:])
