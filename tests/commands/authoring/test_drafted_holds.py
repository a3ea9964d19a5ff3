"""A draft must not let a destructive call through, however the API spells it."""

import json

import pytest
from click.testing import CliRunner

from checkvalve.authoring.draft.mcp_tools import _endpoint
from checkvalve.cli import cli
from checkvalve.core.errors import CheckvalveError
from tests.commands.authoring.drafting import drafted, run

SHOP = "https://api.shop.example"
OPERATIONS = {
    "POST /users/delete/{id}": {},
    "POST /orders/cancel/{id}": {},
    "POST /cache/purge/all": {},
    "GET /users/{id}/delete": {},
    "GET /tables": {"operationId": "dropTables"},
    "POST /items/batch": {"summary": "Deletes many items."},
    "POST /graphql": {},
    "POST /things/{id}": {},
    "POST /things/all#wipe": {},
    "POST /jobs/{action}": {},
    "PUT /merge_requests/{id}": {},
    "GET /archive/{id}": {},
}
SEEN = [
    "POST /users/ann/follow",
    "GET /orders/17",
    "POST /orders/17",
    "POST /carts/delete/17",
    "GET /notes/17/delete",
    *["POST /stock/destroy", "POST /refunds"] * 3,
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafts")
    paths = {k.split()[1]: {k.split()[0].lower(): v} for k, v in OPERATIONS.items()}
    (folder / "api.json").write_text(json.dumps({"openapi": "3.1.0", "paths": paths}))
    drafted(folder / "openapi", "init", "--openapi", folder / "api.json", "--url", SHOP)
    body = {"mimeType": "application/json", "text": '{"quantity": 1}'}
    requests = [
        {"method": method, "url": SHOP + path, "postData": body if method == "POST" else {}}
        for method, path in map(str.split, SEEN)
    ]
    har = {"log": {"entries": [{"request": request} for request in requests]}}
    (folder / "seen.har").write_text(json.dumps(har))
    drafted(folder / "learn", "learn", folder / "seen.har")
    return folder


@pytest.mark.parametrize(
    ("source", "call", "verdict"),
    [
        ("openapi", "POST /users/delete/1", "held"),
        ("openapi", "POST /orders/cancel/1", "held"),
        ("openapi", "POST /cache/purge/all", "held"),
        ("openapi", "GET /users/1/delete", "held"),
        ("openapi", "GET /tables", "held"),
        ("openapi", "POST /items/batch", "held"),
        ("openapi", "POST /graphql", "held"),
        ("openapi", "POST /things/all", "held"),
        ("openapi", "POST /jobs/deleteAll", "held"),
        ("openapi", "POST /jobs/start", "allowed"),
        ("openapi", "PUT /merge_requests/1", "allowed"),
        ("openapi", "GET /archive/1", "allowed"),
        ("learn", "POST /users/ann/delete", "held"),
        ("learn", "POST /users/ann/follow", "allowed"),
        ("learn", "POST /orders/17:cancel", "held"),
        ("learn", "POST /orders/18", "allowed"),
        ("learn", "POST /carts/delete/1", "held"),
        ("learn", "GET /notes/1/delete", "held"),
        ("learn", "POST /stock/destroy", "held"),
        ("learn", "POST /refunds", "allowed"),
    ],
)
def test_verdicts(folders, source, call, verdict):
    method, path = call.split()
    args = ["explain", "--policies", str(folders / source), "-X", method, path, "--json"]
    if method != "GET":
        fields = {"query": "mutation { deleteAll }"} if "graphql" in path else {"quantity": 1}
        args += ["--json-body", json.dumps(fields)]
    if source == "learn":
        args += ["--state", "order={}"]
    assert json.loads(CliRunner().invoke(cli, args).stdout)["verdict"] == verdict


@pytest.mark.parametrize(
    ("name", "hints", "kind"),
    [
        ("trash_file", {}, "held"),
        ("execute_sql", {}, "held"),
        ("write_file", {"readOnlyHint": False}, "held"),
        ("add_note", {"readOnlyHint": False, "destructiveHint": False}, "write"),
        ("search_then_edit", {}, "write"),
        ("get_refund", {"readOnlyHint": True}, "read"),
        ("get_and_cancel", {"readOnlyHint": True}, "held"),
    ],
)
def test_tools(name, hints, kind):
    tool = _endpoint({"name": name, "annotations": hints})
    assert ("held" if tool.is_destructive else "read" if tool.is_read else "write") == kind


@pytest.mark.parametrize(
    "given", [{"swagger": ""}, {"openapi": "3.0.0", "servers": [{"url": "https://a:hunter2@b"}]}]
)
def test_a_bad_description_gets_a_message_with_no_password(tmp_path, given):
    (tmp_path / "api.json").write_text(json.dumps({**given, "paths": {"/a": {"post": {}}}}))
    with pytest.raises(CheckvalveError, match="description") as raised:
        run("init", "--openapi", tmp_path / "api.json", "--out", tmp_path)
    assert "hunter2" not in str(raised.value)
