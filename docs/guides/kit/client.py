"""Plays an MCP client, with the server `notes` of mcp.json: python3 client.py TOOL=TEXT…"""

import itertools
import json
import os
import sys
from pathlib import Path
from subprocess import PIPE, Popen

entry = json.loads(Path("mcp.json").read_text())["mcpServers"]["notes"]
command, env = [entry["command"], *entry["args"]], {**os.environ, **entry.get("env", {})}
numbers = itertools.count(1)


def tell(method, **rest):
    print(json.dumps({"jsonrpc": "2.0", "method": method, **rest}), file=server.stdin, flush=True)


def ask(method, **params):
    tell(method, id=next(numbers), params=params)
    return json.loads(server.stdout.readline())["result"]


with Popen(command, env=env, stdin=PIPE, stdout=PIPE, text=True) as server:
    about = {"name": "client", "version": "1"}
    ask("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=about)
    tell("notifications/initialized")
    ask("tools/list")
    for wish in sys.argv[1:]:
        tool, _, text = wish.partition("=")
        result = ask("tools/call", name=tool, arguments={"text": text})
        print(f"{tool} {text}:", result["content"][0]["text"])
