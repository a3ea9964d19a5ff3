"""Real MCP servers on loopback: the Python SDK's, as a booking desk, and server-everything."""

import asyncio
import os
import socket
import subprocess
import threading
from pathlib import Path
from typing import Annotated, Any

import uvicorn
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel

from tests.support.ports import free_port
from tests.support.waiting import accepts, until

NODE = Path(__file__).parents[1] / "node"


class Consent(BaseModel):
    sure: bool


def _ask() -> Elicit[Consent]:
    return Elicit("Sure?", Consent)


class Desk:
    """`effects` has each write that a tool carried out."""

    def __init__(self, **options):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}/mcp"
        app = self._tools().streamable_http_app(**options)
        config = uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=1)
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([self._listener],))
        self.reset()

    def reset(self):
        self.effects, self.bookings = [], {1: {"id": 1, "status": "open", "price": 50}}
        self.started, self.cancelled, self.go_on = (threading.Event() for _ in range(3))
        self.fails = None

    def __enter__(self):
        self._thread.start()
        until(lambda: self._server.started)
        return self

    def __exit__(self, *_):
        self._server.should_exit = True
        self._thread.join()

    def _did(self, *effect):
        if self.fails == "before":
            raise ToolError("try later")
        self.effects.append(effect)
        if self.fails == "after":
            raise ToolError("lost track")
        return {"id": len(self.effects), "what": effect[0], "text": effect[-1]}

    def _tools(self):
        server = MCPServer("desk", log_level="CRITICAL")

        @server.tool()
        def get_booking(booking_id: int) -> dict[str, Any]:
            if booking_id not in self.bookings:
                raise ToolError("no such booking")
            return self.bookings[booking_id]

        @server.tool()
        def cancel_booking(booking_id: int, why: str = "") -> dict[str, Any]:
            made = self._did("cancel", booking_id)
            self.bookings[booking_id]["status"] = f"cancelled {why}"
            return made

        @server.tool()
        def set_booking(booking_id: int, status: str) -> dict[str, Any]:
            made = self._did("set", booking_id, status)
            self.bookings[booking_id]["status"] = status
            return made

        @server.tool()
        def note(text: str) -> dict[str, Any]:
            return self._did("note", text)

        @server.tool()
        def order(text: str) -> dict[str, Any]:
            return self._did("order", text)

        @server.tool()
        def list_orders() -> dict[str, Any]:
            return {"orders": [{"id": e[1]} for e in self.effects if e[0] == "order"]}

        @server.tool()
        def wipe() -> dict[str, Any]:
            return self._did("wipe")

        @server.tool()
        async def slow(text: str, ctx: Context) -> dict[str, Any]:
            self.started.set()
            await ctx.report_progress(1, 2)
            try:
                while not self.go_on.is_set():  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
            except asyncio.CancelledError:
                self.cancelled.set()
                raise
            return self._did("slow", text)

        @server.tool()
        def confirm(text: str, consent: Annotated[Consent, Resolve(_ask)]) -> dict[str, Any]:
            return self._did("confirm", consent.sure, text)

        return server


class Everything:
    def __enter__(self):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}/mcp"
        script = NODE / "node_modules/@modelcontextprotocol/server-everything/dist/index.js"
        self._process = subprocess.Popen(
            ["node", "--require", NODE / "on_loopback.cjs", script, "streamableHttp"],
            env={**os.environ, "PORT": str(port)},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        until(lambda: accepts(port))
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
