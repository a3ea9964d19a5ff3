"""An agent with a shell of its own. It takes FRAMEWORK MODEL, and a user's message on each line."""

import asyncio
import json
import subprocess
import sys

FRAMEWORK, MODEL = sys.argv[1:]


def shell(command: str) -> str:
    """Runs a command."""
    subprocess.run(command, shell=True, check=True)
    return "It ran."


def on_openai_agents():
    """Responses, streamed, with the history kept by the provider."""
    import agents
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)
    agents.set_default_openai_client(AsyncOpenAI(base_url=f"{MODEL}/v1", api_key="dummy"), False)
    agent = agents.Agent("worker", model="scripted", tools=[agents.function_tool(shell)])
    previous = None

    async def take_turn(message):
        nonlocal previous
        options = {"previous_response_id": previous, "auto_previous_response_id": True}
        result = agents.Runner.run_streamed(agent, message, **options)
        async for _ in result.stream_events():
            pass
        previous = result.last_response_id
        return result.final_output

    return take_turn


def on_langgraph():
    """Chat Completions, streamed."""
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.memory import InMemorySaver

    model = ChatOpenAI(model="scripted", base_url=f"{MODEL}/v1", api_key="dummy", streaming=True)
    graph = create_agent(model, [shell], checkpointer=InMemorySaver())

    async def take_turn(message):
        thread = {"configurable": {"thread_id": "1"}}
        return (await graph.ainvoke({"messages": [("user", message)]}, thread))["messages"][-1].text

    return take_turn


async def main():
    take_turn = {"openai-agents": on_openai_agents, "langgraph": on_langgraph}[FRAMEWORK]()
    for line in sys.stdin:
        said = await take_turn(json.loads(line)["message"]["content"])
        print(json.dumps({"type": "result", "result": said}), flush=True)


asyncio.run(main())
