"""Stand-ins for a helpdesk and for a model: in memory, on loopback, not real products."""

import contextlib
import json
import re
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

Json = dict[str, Any]

WISHES = {
    "get_ticket": r"How is (?P<ticket>T\d)",
    "close": r"close (?P<ticket>T\d)",
    "credit": r"credit (?P<amount>\d+) for (?P<ticket>T\d)",
    "note": r"Note on (?P<ticket>T\d): (?P<text>.*)",
}


class Helpdesk:
    """It does whatever it is asked."""

    def __init__(self) -> None:
        self.status: dict[str, str] = defaultdict(lambda: "open")
        self.posted: list[tuple[str, Json]] = []

    def __call__(self, method: str, path: str, body: Json) -> Json:
        if method == "POST":
            self.posted.append((path, body))
            return body
        ticket = path.rpartition("/")[2]
        if method == "PATCH":
            self.status[ticket] = body["status"]
        return {"id": ticket, "status": self.status[ticket]}

    def count(self, path: str, ticket: str) -> int:
        return sum(to == path and body["ticket"] == ticket for to, body in self.posted)


def model(method: str, path: str, body: Json) -> Json:
    """Chat Completions. It calls the tool that the customer asks for, then repeats what it read."""
    messages = body["messages"]
    last_said = max((at for at, it in enumerate(messages) if it["role"] == "assistant"), default=0)
    news = messages[last_said + 1 :]  # the customer's message or a tool's result, then any note
    last = news[-1]["content"].splitlines()[-1].removeprefix("- ")
    is_question = len(news) == 1 and news[0]["role"] == "user"
    said: Json = {"role": "assistant", "content": "I know nothing new." if is_question else last}
    for tool, wish in WISHES.items():
        if news[0]["role"] == "user" and (found := re.search(wish, news[0]["content"])):
            args = {k: int(v) if v.isdigit() else v for k, v in found.groupdict().items()}
            function = {"name": tool, "arguments": json.dumps(args)}
            proposal = {"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function}
            said |= {"content": "I will see to that.", "tool_calls": [proposal]}
    end = "tool_calls" if "tool_calls" in said else "stop"
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "model": body["model"],
        "choices": [{"index": 0, "message": said, "finish_reason": end}],
        "usage": {"total_tokens": 1},
    }


@contextlib.contextmanager
def serving(api: Callable[[str, str, Json], Json]) -> Iterator[str]:
    class Handler(BaseHTTPRequestHandler):
        def answer(self) -> None:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            reply = json.dumps(api(self.command, self.path, json.loads(body or "{}"))).encode()
            self.send_response_only(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(reply)))
            self.send_header("Connection", "close")
            self.end_headers()
            self.wfile.write(reply)

        do_GET = do_POST = do_PATCH = answer

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
