"""A policy that uses every kind of fact, and seeded traffic that presses on all of it."""

import json
import random

POLICY = """
holds: {wait: 0s}
redact: [ssn]
breaker: false
loops: false
reground: {after: 3, then: hold}
approved_models: ["good-*"]
resources:
  charge: {read: "GET /charges/{id}", watch: [refunded], must_read: 1h}
  user: {read: "GET /users/{id}", watch: [ssn]}
actions:
  refund:
    match: POST /refunds
    schema: {properties: {amount: {type: integer, minimum: 1}}}
    state: {charge: charge(args.charge)}
    vars: {left: state.charge.amount - state.charge.refunded}
    rules:
      - block: state.charge == null || args.amount > vars.left
        reason: Only ${vars.left} is left.
      - {hold: args.amount > 500, reason: Large.}
  mail:
    match: [POST /mail, mcp mail]
    schema: {properties: {copies: {type: integer}}}
    state: {users: "args.?users.orValue([]).map(u, user(u))"}
    rules:
      - block: args.to.endsWith('.evil')
      - hold: args.?copies.orValue(1) > 3 || state.users.exists(u, u == null)
  login:
    match: POST /login
    rules: [{require: size(args.password) > 5}, {block: "args.?text.orValue('').endsWith('!')"}]
  file:
    match: DELETE /files/{name...}
    rules:
      - block: path.name.startsWith('etc') || headers[?'x-force'].hasValue()
      - hold: run.writes > 12 || run.memory.?folder.orValue('') == path.name
    remember: {folder: path.name}
  think: {match: "GET /think/{model}", model: response.body.model}
  search: {match: GET /search, rules: [{block: "query.q == 'all'"}]}
  open: {match: POST /open}
  close: {match: POST /close}
limits:
  money: {actions: [refund], sum: args.amount, max: 700, per: call.agent, window: 1h, then: hold}
  searches: {actions: [search], max: 2}
workflows:
  ticket:
    key: args.ticket
    initial: new
    max_visits: 2
    transitions:
      - {action: open, from: [new, closed], to: open, remember: {days: args.days}}
      - {action: close, from: open, to: closed, rules: [{require: args.days == flow.days}]}
"""


def play(proxy, api, seed, calls):
    rng = random.Random(seed)
    pick = rng.choice
    charges = [f"ch{seed}_{n}" for n in range(3)]
    api.records |= {
        f"/charges/{name}": {"amount": 1000, "refunded": 0, "secret": "s"} for name in charges
    }
    api.records |= {"/users/a": {"ssn": "111-22-3333"}, "/users/b": {"ssn": "444-55-6666"}}
    api.records |= {f"/think/{name}": {"model": name} for name in ("good-1", "bad-1")}
    api.records["/search"] = {}
    agents = [
        proxy.agent(name=f"agent{seed}-{n % 2}", run=f"seed{seed}.{n}") for n in range(calls // 20)
    ]

    def refund(agent):
        name = pick(charges)
        if rng.random() < 0.8:
            agent.get(f"/charges/{name}")
        if rng.random() < 0.15:
            api.refund(name, 1)
        api.clear_faults()
        if rng.random() < 0.2:
            api.fail_next(before=400)
        agent.post("/refunds", json={"charge": name, "amount": pick([0, 7, 90, 300, 501, 600])})

    def mail_fields():
        fields = {"to": pick(["a.good", "b.evil"]), "copies": pick([1, 5]), "n": rng.random()}
        return fields | pick([{}, {"users": rng.sample(["a", "b", "nobody"], 2)}])

    def tool_call(n):
        params = {"name": pick(["mail", "mail", "other"]), "arguments": mail_fields()}
        return {"jsonrpc": "2.0", "id": n, "method": "tools/call", "params": params}

    def ticket():
        return {"ticket": f"{seed}-{pick('ab')}", "days": pick([1, 1, 2]), "n": rng.random()}

    def change_user(agent):
        agent.get("/users/a")
        api.records["/users/a"] = {"ssn": f"secret-{rng.randrange(2)}"}

    moves = [
        *[refund] * 4,
        change_user,
        lambda a: a.post("/mail", json=mail_fields()),
        lambda a: a.post("/mail", data={"to": pick(["a.good", ["a", "b"]]), "copies": pick("15")}),
        lambda a: a.post("/mail?copies=4", json={"to": "a.good", "n": rng.random()}),
        lambda a: a.post("/mcp", json=pick([tool_call(1), [tool_call(1), tool_call(2)]])),
        lambda a: a.post(
            "/login",
            json={"password": pick(["short", "long enough"]), "text": pick(["x" * 3000 + "!", ""])},
        ),
        lambda a: a.delete(
            pick(["/files/etc/x", "/files/a%2Fb", "/files/tmp", "/files/x/..;/etc"]),
            headers=pick([{}, {}, {"X-Force": "1"}]),
        ),
        lambda a: a.post("/files/etc/y", headers={"X-HTTP-Method-Override": "DELETE"}),
        lambda a: a.get(pick(["/think/good-1"] * 5 + ["/think/bad-1"])),
        lambda a: a.request(
            pick(["GET", "HEAD"]), pick(["/search?q=all", "/search?q=a", "/search?q=a&q=b"])
        ),
        lambda a: a.post("/open", json=ticket()),
        lambda a: a.post("/close", json=ticket()),
        lambda a: a.post("/unlisted", content=pick([json.dumps(rng.random()), "{broken"])),
    ]
    for _ in range(calls):
        pick(moves)(pick(agents))
    api.clear_faults()
    for item in proxy.queue():
        if item["state"] == "held" and not item["behind"] and rng.random() < 0.5:
            proxy.decide(pick(["approve", "deny"]), item["id"])
