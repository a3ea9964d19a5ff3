"""The admin API's description, against a real server."""

import json
import re
import subprocess
import sys

import jsonschema
import pytest

from tests.commands.review.calls import bearer, held, refund
from tests.support.proxy import ANY_PORTS, call_id, clean_environment

PAGES = {"/", "/console", "/console/", "/console/{file}"}
# `serve`, up to the moment at which it would open the admin port.
LIST_ROUTES = """
import json, sys
from aiohttp import web
from checkvalve.cli import main

def runner(app, real=web.AppRunner, **options):
    routes = [(r.method, r.resource.get_info()) for r in app.router.routes()]
    if any(info.get("path") == "/healthz" for _, info in routes):
        sys.exit(print(json.dumps(routes, default=lambda regex: regex.pattern)))
    return real(app, **options)

web.AppRunner = runner
main()
"""


@pytest.fixture(scope="module")
def described(server):
    return server.admin.get("/v1/openapi.json").json()


def operations(described):
    return {
        (method.upper(), path): operation
        for path, methods in described["paths"].items()
        for method, operation in methods.items()
    }


def test_it_has_every_route_and_no_other(described, tmp_path):
    command = [sys.executable, "-c", LIST_ROUTES, "serve", "--pack=stripe", *ANY_PORTS]
    listed = subprocess.run(
        command, env=clean_environment(tmp_path), capture_output=True, check=True
    )
    real = set()
    for method, info in json.loads(listed.stdout):
        verbs = re.search(r"<verb>(.*?)\)", info.get("pattern", ""))
        for verb in verbs[1].split("|") if verbs else [""]:
            real.add((method, info.get("path") or info["formatter"].replace("{verb}", verb)))
    real = {(method, path) for method, path in real if method != "HEAD" and path not in PAGES}
    assert real == set(operations(described))


def test_each_route_opens_to_those_whom_it_names(described, proxy, token_of):
    def new_session():
        ticket = proxy.admin.post("/v1/console/tickets").json()["ticket"]
        return proxy.admin.post("/v1/console/login", headers=bearer(ticket)).json()["session"]

    tokens = {"nobody": "none", "reviewer": token_of("alice"), "session": new_session()}
    for (method, path), operation in operations(described).items():
        named = {name for way in operation.get("security", described["security"]) for name in way}
        for who, token in tokens.items():
            reply = proxy.admin.request(method, re.sub("{.*}", "none", path), headers=bearer(token))
            is_open = reply.status_code not in (401, 403)
            assert is_open == (who in named or not named), (method, path, who)
        if path.endswith("logout"):
            tokens["session"] = new_session()
    proxy.admin.post("/v1/runs/none/resume")


def test_real_requests_and_replies_fit_it(described, api, agent, proxy, token_of):
    untried = {op["operationId"]: (*key, op) for key, op in operations(described).items()}
    components = described["components"]

    def check(value, part, media="application/json"):
        if "$ref" in part:
            part = components["responses"][part["$ref"].rpartition("/")[2]]
        schema = {**part["content"][media]["schema"], "components": components}
        jsonschema.Draft202012Validator(schema).validate(value)

    def call(name, *parts, body=None, headers=None, **query):
        method, path, operation = untried.pop(name)
        if body is not None:
            check(body, operation["requestBody"])
        url = re.sub(r"{\w+}", "{}", path).format(*parts)
        reply = proxy.admin.request(method, url, json=body, params=query, headers=headers)
        media = reply.raise_for_status().headers["Content-Type"].partition(";")[0]
        value = reply.json() if media == "application/json" else reply.text
        check(value, operation["responses"]["200"], media)
        assert value not in ([], ""), f"{name} gave nothing to check"
        return value

    run = agent.run
    change = held(agent.patch("/customers/cus_1", json={"plan": "free"}))
    api.fail_next(after="drop")
    lost = call_id(agent.post("/cases/described/open"))
    call("listQueue")
    revision = call("showItem", change)["revision"]
    call("approve", change, body={"revision": revision})
    call("deny", held(refund(agent, 5000)), body={"note": "No."})
    call("resolve", lost, body={"outcome": "applied"})
    call("denySeveral", body={"ids": [held(refund(agent, 5001)), "c_none"]})
    call("showPastItem", change)
    waiver = call("createWaiver", body={"action": "shop.refund", "for": "1h", "note": "Why."})["id"]
    call("approveWaiver", waiver, headers=bearer(token_of("ann")))
    call("listWaivers")
    call("revokeWaiver", waiver)
    call("setEntity", "case", body={"key": "described", "state": "closed"})
    call("showWorkflow", "case", key="described")
    call("labelRun", run, body={"team": "billing"})
    call("freeze", run, body={"by": "olga"})
    call("listRuns", limit=5)
    call("exportLog", run=run)
    for name in ("showRun", "resume", "summarizeRun", "planRollback", "rollBack", "trace"):
        call(name, run)
    token = call("createToken", body={"agent": "a"})["id"]
    call("listTokens")
    call("approveTools", "shop", body={"by": "olga"})
    call("renewToken", token, body={"expires_in": 60})
    call("revokeToken", token)
    call("logIn", headers=bearer(call("createTicket", body={"name": "olga"})["ticket"]))
    for name in untried.keys() - {"stop", "attach"}:  # the rest take nothing
        call(name)
    check(proxy.admin.get("/v1/queue/none").json(), components["responses"]["Error"])
