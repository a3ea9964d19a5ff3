"""A scripted support agent. It knows nothing of Checkvalve: python agent.py monday|tuesday"""

import json
import os
import sys
from urllib.error import HTTPError
from urllib.request import Request, urlopen


def call(method, path, body=None):
    data = json.dumps(body).encode() if body else None
    request = Request(os.environ["SHOP"] + path, data, {"Content-Type": "application/json"})
    request.method = method
    try:
        with urlopen(request) as reply:
            return json.load(reply)
    except HTTPError as error:
        return json.load(error)


def refund(charge, amount):
    reply = call("POST", "/refunds", {"charge": charge, "amount": amount})
    print(f"refund {amount} of {charge}:", reply.get("message") or f"done, {reply['id']}")


def monday():
    for charge in ("ch_1", "ch_2", "ch_3"):
        refund(charge, call("GET", f"/charges/{charge}")["amount"])
    refund("ch_3", 1200)  # it was not sure that the last one went through


def tuesday():
    refund("ch_4", 2000)
    refund("ch_4", 2000)
    refund("ch_6", 4000)  # the charge was for 2500
    refund("ch_5", 90000)


{"monday": monday, "tuesday": tuesday}[sys.argv[1]]()
