import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from checkvalve.authoring.draft.yaml_lines import comment, entry
from checkvalve.core.errors import CheckvalveError, UsageError
from checkvalve.policy.reading.document import Document
from checkvalve.policy.sources import pack_file
from tests.commands.authoring.drafting import all_text, drafted, held, run
from tests.support.mcp_servers import Desk, Everything

SHOP = """
openapi: 3.0.3
info: {title: Shop}
servers: [{url: "https://{region}.shop.example/v1", variables: {region: {default: eu}}}]
paths:
  /orders/{order-id}:
    parameters: [{name: order-id, in: path, required: true}]
    get:
      tags: [orders]
      operationId: getOrder
      responses:
        200: {content: {application/json: {schema: {$ref: "#/components/schemas/Order"}}}}
    patch:
      tags: [orders]
      operationId: updateOrder
      parameters: [{name: notify, in: query, required: true, schema: {type: boolean}}]
      requestBody: {content: {application/json: {schema: {$ref: "#/components/schemas/Order"}}}}
    delete: {tags: [orders], operationId: deleteOrder}
    post: {tags: [notes], operationId: touchOrder}
  /orders/purge:
    post: {operationId: purgeOrders}
  /orders/{id}/cancel:
    post: {operationId: cancel}
  /orders/{id}/photos:
    post: {operationId: upload, requestBody: {content: {image/png: {schema: {type: string}}}}}
  /credits:
    post:
      operationId: credit
      requestBody:
        content:
          application/json:
            schema:
              allOf:
                - {required: [order_id], properties: {order_id: {type: integer}}}
                - properties: {amount: {type: number, minimum: 0, exclusiveMinimum: true}}
components:
  schemas:
    Order:
      type: object
      required: [id, status]
      properties:
        id: {type: string, readOnly: true}
        status: {type: string, enum: [on, off], nullable: true}
        updated_at: {type: string}
        parent: {$ref: "#/components/schemas/Order"}
"""


def init(tmp_path, description, *args):
    content = description if isinstance(description, bytes) else json.dumps(description).encode()
    (tmp_path / "description").write_bytes(content)
    (policy,) = drafted(
        tmp_path / "out", "init", "--openapi", tmp_path / "description", *args
    ).values()
    return policy


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_actions_schemas_resources_and_holds(tmp_path, encoding):
    policy = init(tmp_path, SHOP.encode(encoding))
    actions = policy["actions"]
    assert (policy["api"], policy["upstream"]) == ("shop", "https://eu.shop.example/v1")
    assert policy["resources"] == {"order": {"read": "GET /orders/{order_id}", "watch": ["status"]}}
    assert held(policy) == {"delete_order", "purge_orders", "cancel", "credit"}
    assert {name: a["state"]["order"] for name, a in actions.items() if "state" in a} == {
        **dict.fromkeys(["update_order", "delete_order", "touch_order"], "order(path.order_id)"),
        "cancel": "order(path.id)",
        "credit": "'order_id' in args ? order(args.order_id) : null",
    }
    update, credit = (actions[name]["schema"] for name in ("update_order", "credit"))
    assert update["required"] == ["notify"]  # a PATCH may send any part
    assert update["properties"]["status"] == {
        "type": ["string", "null"],
        "enum": ["on", "off", None],
    }
    assert credit["properties"]["amount"] == {"type": "number", "exclusiveMinimum": 0}
    assert "schema" not in actions["upload"]


@pytest.mark.parametrize(
    ("only", "names"),
    [
        ("orders", {"get_order", "update_order", "delete_order"}),
        ("/credits,canc*", {"credit", "cancel"}),
        ("DELETE /orders/*", {"delete_order"}),
        ("notes", {"touch_order", "purge_orders"}),  # which would pass as the order "purge"
    ],
)
def test_only(tmp_path, only, names):
    policy = init(tmp_path, SHOP.encode(), "--only", only)
    assert (set(policy["actions"]), list(policy["resources"])) == (names, ["order"])


def test_swagger_2(tmp_path):
    body = {"in": "body", "name": "body", "required": True, "schema": {"$ref": "#/definitions/Pet"}}
    form = {"in": "formData", "name": "age", "type": "integer", "required": True}
    pet = {"required": ["name"], "properties": {"name": {"type": "string"}}}
    paths = {"/pets": {"post": {"parameters": [body]}, "put": {"parameters": [form]}}}
    about = {"swagger": "2.0", "host": "pets.example", "basePath": "/v2"}
    policy = init(tmp_path, {**about, "paths": paths, "definitions": {"Pet": pet}})
    assert policy["upstream"] == "https://pets.example/v2"
    assert [action["schema"] for action in policy["actions"].values()] == [
        {"type": "object", **pet},
        {"type": "object", "required": ["age"], "properties": {"age": {"type": "integer"}}},
    ]


ODD = 'x\nunmatched: {write: allow}\u2028a: "${env.HOME}" \x1b[2J # é\ud800'


def test_a_descriptions_text_stays_text(tmp_path):
    wide = {f"f{n}": {"$ref": "#/$defs/wide"} for n in range(30)}
    fields = {ODD: {"enum": [ODD, "1.0e5", "null"]}, "far": {"$ref": "other.json#/a"}}
    body = {"content": {"application/json": {"schema": {"properties": fields | wide}}}}
    operation = {"summary": ODD, "operationId": ODD, "requestBody": body}
    paths = {path: {"delete": operation} for path in ("/a", "/A/", "/${env.HOME}", "/*", f"/{ODD}")}
    paths["/sizes/{in}"] = {"get": {}, "put": {}}
    description = {"openapi": "3.1.0", "info": {"title": ODD}, "paths": paths}
    description["$defs"] = {"wide": {"properties": wide}}
    policy = init(tmp_path, description, "--url", "http://127.0.0.1:9")
    first, *others = policy["actions"].values()
    assert policy["unmatched"] == {"read": "allow", "write": "hold"}
    assert [a["match"] for a in (first, *others)] == [
        "DELETE /a",
        "GET /sizes/{in}",
        "PUT /sizes/{in}",
    ]
    text = all_text(tmp_path / "out")
    assert text.replace("\n", "").isprintable() and "other.json#/a is not in the file" in text


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-9, 9)
    | st.sampled_from([0.5, 1e-7, "1.0e5", "on", "<<"])
    | st.text("a1: #-?'\"{}[],&*!|>%@`\n\t\\é\x85\u202e", max_size=6),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.text("a<: #\n1", max_size=3), inner, max_size=3)
    ),
    max_leaves=8,
)


@given(VALUES, st.text(ODD[:-1] + "\r\x85", max_size=20), st.booleans())
def test_what_is_written_reads_back_the_same(value, text, is_open):
    lines = [*comment(text), *entry("key", value, is_open=is_open)]
    assert Document("", "\n".join(lines).encode()).data == {"key": value}


@pytest.mark.parametrize(
    ("text", "args", "cause"),
    [
        ("{}", [], "no `openapi`"),
        ("a: [", [], "not valid YAML"),
        ("openapi: 3.1.0", [], "no operation"),
        (SHOP.replace("https://{region}.shop.example", ""), [], "give --url"),
        (SHOP.replace("/v1", "/${env.HOME}"), [], "no braces"),
        (SHOP, ["--only", "order"], "Did you mean 'orders'"),
    ],
    ids=lambda value: value if len(value) < 30 and isinstance(value, str) else "",
)
def test_a_description_that_cannot_be_used(tmp_path, text, args, cause):
    with pytest.raises(CheckvalveError, match=cause):
        init(tmp_path, text.encode(), *args)
    assert not (tmp_path / "out").exists()


def test_a_url_alone_and_nothing_is_written_if_one_file_exists(tmp_path):
    command = ("init", "--url", "https://api.shop.example/v1")
    assert drafted(tmp_path, *command)["shop"]["upstream"] == command[-1]
    (tmp_path / "shop.yaml").unlink()
    (tmp_path / "shop.test.yaml").write_text("mine")
    with pytest.raises(CheckvalveError, match="exists"):
        drafted(tmp_path, *command)
    assert all_text(tmp_path) == "mine"
    with pytest.raises(UsageError, match="--name"):
        drafted(tmp_path, *command, "--name", "../a")


def test_a_pack_comes_with_its_tests(tmp_path):
    run("init", "--pack", "slack", "--out", tmp_path)
    for name in ("slack.yaml", "slack.test.yaml"):
        assert (tmp_path / name).read_bytes() == pack_file("slack").with_name(name).read_bytes()


@pytest.mark.parametrize(
    ("pack", "command"),
    [("slack", "run --shadow"), ("git", "mcp run --api git"), ("coding", "run --conversations")],
)
def test_the_command_to_try_suits_the_upstream(tmp_path, pack, command):
    assert f"Try it:    checkvalve {command} " in run("init", "--pack", pack, "--out", tmp_path)


def test_the_schema_for_editors():
    assert "match" in json.loads(run("schema"))["$defs"]["action"]["properties"]


def test_the_python_sdks_mcp_server(tmp_path):
    with Desk() as desk:
        policy = drafted(tmp_path, "init", "--mcp", desk.url)["desk"]
    actions = policy["actions"]
    assert (policy["upstream"], desk.effects) == (desk.url, [])
    assert held(policy) == {"cancel_booking", "wipe"}
    assert {name for name in actions if "effect" in actions[name]} == {"get_booking", "list_orders"}
    assert actions["cancel_booking"]["state"] == {"booking": "booking(args.booking_id)"}
    assert actions["cancel_booking"]["schema"]["properties"]["booking_id"] == {"type": "integer"}


def test_the_node_sdks_mcp_server(tmp_path):
    with Everything() as server:
        (policy,) = drafted(tmp_path, "init", "--mcp", server.url).values()
    assert policy["actions"]["echo"]["schema"]["required"] == ["message"]


class Paged(BaseHTTPRequestHandler):
    """Has no sessions, wants a key, and lists one tool a page."""

    TOOLS = (
        {"name": "get_rid", "description": ODD, "annotations": {"readOnlyHint": False}},
        {"name": "tidy", "annotations": {"readOnlyHint": True, "destructiveHint": True}},
        {"name": "*", "annotations": {"readOnlyHint": True}},
    )

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        at = int(asked["params"].get("cursor", 0))
        page = {"tools": self.TOOLS[at : at + 1], "nextCursor": str(at + 1) if at < 2 else None}
        answer = (
            {"error": {"message": "no"}} if asked["method"] == "initialize" else {"result": page}
        )
        has_key = self.headers["Authorization"] == "Bearer hunter2"
        self.send_response(200 if has_key else 401)
        self.end_headers()
        self.wfile.write(json.dumps({"id": asked["id"], **answer} if has_key else {}).encode())

    def log_message(self, *_):
        pass


def test_pages_keys_and_hints_of_an_mcp_server(tmp_path):
    with HTTPServer(("127.0.0.1", 0), Paged) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        command = ("init", "--mcp", f"http://127.0.0.1:{server.server_port}/mcp?key=hunter2")
        with pytest.raises(CheckvalveError, match=r"/mcp: .*401.*--header"):
            drafted(tmp_path, *command)
        policy = drafted(tmp_path, *command, "--header", "Authorization: Bearer hunter2")["api"]
        server.shutdown()
    assert (list(policy["actions"]), held(policy)) == (["get_rid", "tidy"], {"get_rid", "tidy"})
    assert "effect" not in yaml.dump(policy) and "hunter2" not in all_text(tmp_path)
    with pytest.raises(CheckvalveError, match="no connection"):
        drafted(tmp_path, *command)
