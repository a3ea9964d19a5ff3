"""The tools and the HTTP side that the three Python services share: PORT HELPDESK MODEL."""

import sys

import httpx
import uvicorn
from fastapi import FastAPI
from fastapi.responses import JSONResponse
from pydantic import BaseModel

PORT, HELPDESK, MODEL = sys.argv[1:]
client = httpx.Client(base_url=HELPDESK, headers={"Authorization": "Bearer dummy"}, timeout=60)


def get_ticket(ticket: str) -> str:
    """Reads a ticket."""
    return client.get(f"/tickets/{ticket}").raise_for_status().text


def set_status(ticket: str, status: str) -> str:
    """Changes a ticket's status."""
    return client.patch(f"/tickets/{ticket}", json={"status": status}).raise_for_status().text


def credit(ticket: str, amount: int) -> str:
    """Pays the ticket's customer."""
    body = {"ticket": ticket, "amount": amount}
    return client.post("/credits", json=body).raise_for_status().text


def write(ticket: str, kind: str, text: str) -> str:
    """Adds to a ticket's notes or reminders."""
    return client.post(f"/{kind}", json={"ticket": ticket, "text": text}).raise_for_status().text


TOOLS = [get_ticket, set_status, credit, write]


class Turn(BaseModel):
    conversation: str
    message: str
    recipe: bool


def serve(take_turn):
    """`take_turn` returns the answer and a checkpoint. A turn that fails leaves the last one."""
    app, checkpoints = FastAPI(), {}

    @app.post("/chat")
    async def chat(turn: Turn):
        try:
            answer, reached = await take_turn(turn, checkpoints.get(turn.conversation))
        except Exception as error:
            return JSONResponse({"error": repr(error)}, 500)
        checkpoints[turn.conversation] = reached
        return {"answer": answer}

    uvicorn.run(app, host="127.0.0.1", port=int(PORT), log_level="error")
