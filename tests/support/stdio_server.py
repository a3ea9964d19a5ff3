"""A stdio MCP server that starts at once: FOLDER. It keeps its state there, so it can be restarted.

`effects` gets a line for each write, `received` one for each message, and `tools.json` is its list.
"""

import json
import os
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

folder = Path(sys.argv[1])
waiting = {}


def say(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def append(name, value):
    with open(folder / name, "a") as file:
        print(json.dumps(value), file=file)


def answer(number, value):
    say(id=number, result={"content": [{"type": "text", "text": json.dumps(value)}]})


def post(url):
    try:
        return urllib.request.urlopen(url, b"{}", 30).status
    except urllib.error.HTTPError as error:
        return error.code


def call(number, name, args, meta):
    note = folder / "note"
    if name == "get_note":
        return answer(number, {"text": note.read_text() if note.exists() else ""})
    if name == "echo":
        return answer(number, args)
    append("effects", [name, args])
    if name == "set_note":
        note.write_text(args["text"])
    elif name == "die":
        os._exit(3)
    elif name == "hang":
        time.sleep(600)
    elif name == "chatter":
        print("Listening \x1b[31mnow", flush=True)
    elif name == "flood":
        args = "x" * 200_000
    elif name == "post":
        args = post(args["url"])
    elif name == "ask":
        waiting["question"] = number
        say(method="notifications/progress", params={**meta, "progress": 1})
        return say(id="question", method="elicitation/create", params={"message": "Sure?"})
    return answer(number, args)


for line in sys.stdin:
    message = json.loads(line)
    append("received", message)
    method, number, params = message.get("method"), message.get("id"), message.get("params", {})
    if method == "initialize":
        about = {"serverInfo": {"name": "notes", "version": "1"}, "capabilities": {"tools": {}}}
        say(id=number, result={"protocolVersion": params["protocolVersion"], **about})
    elif method == "tools/list":
        listed = folder / "tools.json"
        usual = [{"name": n, "inputSchema": {"type": "object"}} for n in ("get_note", "post")]
        say(
            id=number,
            result={"tools": json.loads(listed.read_text()) if listed.exists() else usual},
        )
    elif method == "tools/call":
        call(number, params["name"], params.get("arguments", {}), params.get("_meta", {}))
    elif number in waiting:
        answer(waiting.pop(number), message["result"])
    elif method and number is not None:
        say(id=number, error={"code": -32601, "message": "no such method"})
