"""Plays a coding agent: python3 coder.py TASK…  It prints each command, and runs none."""

import json
import os
import sys
from urllib.request import Request, urlopen

URL = os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages"
HEADERS = {"Content-Type": "application/json", "X-Api-Key": "dummy"}

for task in sys.argv[1:]:
    asked = {"model": "scripted", "max_tokens": 99, "messages": [{"role": "user", "content": task}]}
    with urlopen(Request(URL, json.dumps(asked).encode(), HEADERS)) as reply:
        for block in json.load(reply)["content"]:
            print(block.get("text") or f"would run: {block['input']['command']}")
