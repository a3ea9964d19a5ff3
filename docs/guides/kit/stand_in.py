"""Stand-in APIs for the guides, on loopback. Like many real ones, they do whatever they are asked.

python3 stand_in.py NAME   serves shop, helpdesk, model or coding-model, and prints its URL
python3 stand_in.py stop   stops those of this folder; each ends after an hour anyway

Each write that reaches the shop or the helpdesk is added to ledger.txt.
"""

import json
import os
import signal
import sys
import uuid
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

RUNNING, LEDGER = Path(".stand-ins"), Path("ledger.txt")
CHARGES = {"ch_1": 3000, "ch_2": 4500, "ch_3": 1200, "ch_4": 6000, "ch_5": 90000, "ch_6": 2500}
refunds = []


def shop(method, path, body):
    charge = path.removeprefix("/charges/").removeprefix("/refunds?charge=")
    made = [refund for refund in refunds if refund["charge"] == charge]
    if (method, path) == ("POST", "/refunds") and body.keys() >= {"charge", "amount"}:
        refunds.append({"id": f"re_{len(refunds) + 1}", **body})
        return refunds[-1]
    if method == "GET" and path.startswith("/refunds?charge="):
        return {"data": made}
    if method == "GET" and charge in CHARGES:
        refunded = sum(refund["amount"] for refund in made)
        amounts = {"amount": CHARGES[charge], "amount_refunded": refunded}
        return {"id": charge, "status": "paid", **amounts}
    return None


def coding_model(method, path, body):
    """Anthropic's Messages. It proposes to run the user's message as a shell command."""
    args = {"command": body["messages"][0]["content"]}
    return {
        "id": f"msg_{uuid.uuid4().hex}",
        "type": "message",
        "role": "assistant",
        "model": body["model"],
        "content": [{"type": "tool_use", "id": uuid.uuid4().hex, "name": "Bash", "input": args}],
        "stop_reason": "tool_use",
        "usage": {"input_tokens": 1, "output_tokens": 1},
    }


def serve(api, keeps_ledger=True):
    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            if keeps_ledger and self.command != "GET":
                with LEDGER.open("a") as ledger:
                    print(self.command, self.path, sent, file=ledger)
            found = api(self.command, self.path, json.loads(sent or "{}"))
            body = json.dumps(found or {"message": "There is no such thing."}).encode()
            self.send_response_only(200 if found else 404)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST = do_PATCH = do_DELETE = answer

    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.timeout = 0.2
    RUNNING.touch()
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    if not os.fork():
        for stream in (1, 2):  # so that the shell does not wait for them
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        signal.alarm(3600)
        while RUNNING.exists():
            server.handle_request()


match sys.argv[1:]:
    case ["shop"]:
        serve(shop)
    case ["helpdesk"]:
        from standins import Helpdesk  # of policies/examples/support-service

        serve(Helpdesk())
    case ["model"]:
        from standins import model

        serve(model, keeps_ledger=False)
    case ["coding-model"]:
        serve(coding_model, keeps_ledger=False)
    case ["stop"]:
        RUNNING.unlink(missing_ok=True)
    case _:
        sys.exit(__doc__)
