"""One run at a real MCP server and a REST API, rolled back when its sessions are gone."""

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from tests.support.mcp_servers import Desk
from tests.support.proxy import Proxy

DESK = """
resources:
  booking: {read: mcp get_booking, args: {booking_id: "{id}"}, watch: [status]}
actions:
  cancel:
    match: mcp cancel_booking
    state: {booking: booking(args.booking_id)}
    undo:
      send: mcp set_booking
      args: {booking_id: "${args.booking_id}", status: "${state.booking.status}"}
  reopen:
    match: mcp set_booking
    undo: {send: mcp cancel_booking, args: {booking_id: "${args.booking_id}"}}
"""
SHOP = "actions: {put: {match: 'PUT /files/{id}', undo: {send: 'DELETE /files/${path.id}'}}}"


@pytest.fixture(scope="module")
def servers(shared_api, tmp_path_factory):
    with Desk() as desk:
        policies = {"shop": (shared_api.url, SHOP), "desk": (desk.url, DESK)}
        with Proxy(tmp_path_factory.mktemp("across"), policies) as proxy:
            yield proxy, desk


@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_tools_and_rest_calls_are_undone(servers, api, mode):
    proxy, desk = servers
    desk.reset()
    desk.bookings |= {n: {"id": n, "status": "open"} for n in (2, 3)}
    shop = proxy.agent()
    headers = {"Checkvalve-Run": shop.run, "Authorization": shop.key}
    async with httpx2.AsyncClient(headers=headers, trust_env=False) as http:
        transport = streamable_http_client(f"{proxy.about['gateway']}/desk", http_client=http)
        async with Client(transport, mode=mode) as client:
            await client.call_tool("cancel_booking", {"booking_id": 1})
            shop.put("/files/a", json={})
            await client.call_tool("cancel_booking", {"booking_id": 2})
            await client.call_tool("set_booking", {"booking_id": 3, "status": "paid"})
    desk.bookings[2]["status"] = desk.bookings[3]["status"] = "theirs"
    report = proxy.admin.post(f"/v1/runs/{shop.run}/rollback").json()
    assert [call["status"] for call in report["calls"]] == [
        "changed",
        "changed",
        "undone",
        "undone",
    ]
    assert desk.effects[3:] == [("set", 1, "open")] and not api.records
