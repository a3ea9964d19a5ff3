"""A support service: one process, one API key, many customers. It knows nothing of Checkvalve.

It takes `POST /CUSTOMER` with a message, and answers with what the model said. It prints its port.
"""

import json
import os
import urllib.request
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

HELPDESK, MODEL = os.environ["HELPDESK_URL"], os.environ["OPENAI_BASE_URL"]
HEADERS = {"Authorization": "Bearer dummy", "Content-Type": "application/json"}
SYSTEM = {"role": "system", "content": "You answer for a helpdesk."}

histories: dict[str, list[dict[str, Any]]] = {}


def call(method: str, url: str, **body: Any) -> Any:
    data = json.dumps(body).encode() if body else None
    with urllib.request.urlopen(urllib.request.Request(url, data, HEADERS, method=method)) as reply:
        return json.load(reply)


TOOLS: dict[str, Callable[..., Any]] = {
    "get_ticket": lambda ticket: call("GET", f"{HELPDESK}/tickets/{ticket}"),
    "close": lambda ticket: call("PATCH", f"{HELPDESK}/tickets/{ticket}", status="closed"),
    "credit": lambda **args: call("POST", f"{HELPDESK}/credits", **args),
    "note": lambda **args: call("POST", f"{HELPDESK}/notes", **args),
}


def run_tool(name: str, arguments: str) -> str:
    try:
        return json.dumps(TOOLS[name](**json.loads(arguments)))
    except OSError:  # as a framework does by default, this keeps the reason from the model
        return "An error occurred while running the tool."


def take_turn(customer: str, text: str) -> str:
    messages = histories.setdefault(customer, [SYSTEM])
    messages.append({"role": "user", "content": text})
    tools = [{"type": "function", "function": {"name": name}} for name in TOOLS]
    while True:
        asked = {"model": "scripted", "messages": messages, "tools": tools}
        said = call("POST", f"{MODEL}/chat/completions", **asked)["choices"][0]["message"]
        messages.append(said)
        if not said.get("tool_calls"):
            return str(said["content"])
        for proposal in said["tool_calls"]:
            result = run_tool(**proposal["function"])
            messages.append({"role": "tool", "tool_call_id": proposal["id"], "content": result})


class Chat(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        text = self.rfile.read(int(self.headers["Content-Length"])).decode()
        answer = take_turn(self.path, text).encode()
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(answer)


if __name__ == "__main__":
    with ThreadingHTTPServer(("127.0.0.1", 0), Chat) as server:
        print(server.server_port, flush=True)
        server.serve_forever()
