"""A FastAPI service on LangGraph, with its checkpointer. It speaks Anthropic's Messages."""

import httpx
from helpdesk import MODEL, TOOLS, serve
from langchain.agents import create_agent
from langchain.agents.middleware import ToolErrorMiddleware
from langchain_anthropic import ChatAnthropic
from langgraph.checkpoint.memory import InMemorySaver

model = ChatAnthropic(model="scripted", base_url=MODEL, api_key="dummy", max_tokens=100)


def tell_model(error, request):
    return error.response.text if isinstance(error, httpx.HTTPStatusError) else None


agent = create_agent(model, TOOLS, middleware=[ToolErrorMiddleware(tell_model)])
plain = create_agent(model, TOOLS)
agent.checkpointer = plain.checkpointer = InMemorySaver()


async def take_turn(turn, checkpoint):
    graph, thread = agent if turn.recipe else plain, {"thread_id": turn.conversation}
    config = {**(checkpoint or {"configurable": thread}), "recursion_limit": 100}
    state = await graph.ainvoke({"messages": [("user", turn.message)]}, config)
    return state["messages"][-1].text, (await graph.aget_state({"configurable": thread})).config


serve(take_turn)
