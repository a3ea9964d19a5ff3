"""A stand-in MCP server on stdio. Each write that reaches it is added to ledger.txt."""

import json
import sys

TEXT = {"type": "object", "required": ["text"], "properties": {"text": {"type": "string"}}}
TOOLS = [
    {
        "name": "add_note",
        "description": "Adds a note.",
        "inputSchema": TEXT,
        "annotations": {"destructiveHint": False},
    },
    {"name": "delete_note", "description": "Deletes a note for good.", "inputSchema": TEXT},
]


def answer(method, params):
    if method == "initialize":
        about = {"serverInfo": {"name": "notes", "version": "1"}, "capabilities": {"tools": {}}}
        return {"result": {"protocolVersion": params["protocolVersion"], **about}}
    if method == "tools/list":
        return {"result": {"tools": TOOLS}}
    if method == "tools/call":
        with open("ledger.txt", "a") as ledger:
            print(params["name"], params["arguments"]["text"], file=ledger)
        return {"result": {"content": [{"type": "text", "text": "Done."}]}}
    return {"error": {"code": -32601, "message": "There is no such method."}}


for line in sys.stdin:
    message = json.loads(line)
    if "id" in message:
        reply = answer(message["method"], message.get("params"))
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply}), flush=True)
