"""A FastAPI service on pydantic-ai. It speaks Gemini, whose tool calls have no ids."""

import httpx
from helpdesk import MODEL, TOOLS, serve
from pydantic_ai import Agent, ToolFailed
from pydantic_ai.capabilities import Hooks
from pydantic_ai.models.google import GoogleModel
from pydantic_ai.providers.google import GoogleProvider

model = GoogleModel("scripted", provider=GoogleProvider(api_key="dummy", base_url=MODEL))


async def tell_model(context, *, error, **call):
    if isinstance(error, httpx.HTTPStatusError):
        raise ToolFailed(error.response.text)
    raise error


agent = Agent(model, tools=TOOLS, capabilities=[Hooks(tool_execute_error=tell_model)])
plain = Agent(model, tools=TOOLS)


async def take_turn(turn, history):
    result = await (agent if turn.recipe else plain).run(turn.message, message_history=history)
    return result.output, result.all_messages()


serve(take_turn)
