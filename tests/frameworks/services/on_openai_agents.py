"""A FastAPI service on openai-agents, which speaks Responses."""

import httpx
from agents import (
    Agent,
    Runner,
    default_tool_error_function,
    function_tool,
    set_default_openai_client,
    set_tracing_disabled,
)
from helpdesk import MODEL, TOOLS, serve
from openai import AsyncOpenAI

set_tracing_disabled(True)
set_default_openai_client(AsyncOpenAI(base_url=f"{MODEL}/v1", api_key="dummy"), False)


def tell_model(context, error):
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.text
    return default_tool_error_function(context, error)


tools = [function_tool(tool, failure_error_function=tell_model) for tool in TOOLS]
with_recipe = Agent("support", model="scripted", tools=tools)
plain = Agent("support", model="scripted", tools=list(map(function_tool, TOOLS)))


async def take_turn(turn, history):
    items = [*(history or []), {"role": "user", "content": turn.message}]
    result = await Runner.run(with_recipe if turn.recipe else plain, items, max_turns=50)
    return result.final_output, result.to_input_list()


serve(take_turn)
