"""An ordinary agent on the Python SDK. It takes JSON: a list of [command, [[tool, arguments]]]."""

import asyncio
import json
import sys

from mcp import Client, StdioServerParameters


async def drive(command, calls):
    async with Client(StdioServerParameters(command=command[0], args=command[1:])) as client:
        results = [[tool.model_dump(mode="json") for tool in (await client.list_tools()).tools]]
        for name, args in calls:
            results.append((await client.call_tool(name, args)).model_dump(mode="json"))
    return results


print(json.dumps([asyncio.run(drive(*each)) for each in json.loads(sys.argv[1])]))
