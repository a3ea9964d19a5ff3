"""Picks a request's protocol.

A message's own word is not enough: `POST /refunds` must not become a read because its body looks
like an MCP ping. So a protocol rules only at its endpoint. Elsewhere it is a guess, which adds the
rules of the tools and fields that it names to those of the HTTP call.
"""

from typing import Any

from checkvalve.core.address import Segments, plain_segments
from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Bounds, Reply, Request, media_type
from checkvalve.core.values import dig
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.policy.model import Api
from checkvalve.wire.jsontext import parse_json
from checkvalve.wire.payload import Payload
from checkvalve.wire.protocols import aws, git, jsonrpc, mcp, oauth, tool, vendors
from checkvalve.wire.protocols.base import PLAIN, Message, json_reply


def detect(
    api: Api, segments: Segments | None, request: Request, payload: Payload, bounds: Bounds
) -> Message:
    """`segments` is the path below the base URL, or None if it lies elsewhere."""
    if api.is_model:
        return tool.ToolMessage(request, payload)
    if _is_old_mcp(api, request, payload):
        return _OldTransport()
    if _is_sign_in(api, segments, request, payload):
        return oauth.SignIn()
    message = _named_protocol(api, segments, request, payload, bounds)
    if message is PLAIN and request.method == "POST" and jsonrpc.is_json_rpc(payload.json):
        return jsonrpc.JsonRpcMessage(payload.json)
    return vendors.detect(api.dialect, segments) if message is PLAIN else message


class _OldTransport(Message):
    """Its results come on another connection, so no outcome could be known."""

    def __init__(self) -> None:
        reason = "MCP's old HTTP+SSE transport cannot be guarded. Connect by streamable HTTP."
        self.problem = Refusal(Verdict.INVALID, reason)

    def refusal(self, refusal: Refusal, text: str) -> Reply:
        reply = json_reply({"error": {"code": refusal.verdict, "message": text}}, refusal.status)
        reply.reason = "The HTTP+SSE transport is not supported"  # all that some clients show
        return reply


def _is_old_mcp(api: Api, request: Request, payload: Payload) -> bool:
    if request.method == "GET":
        is_stream = "text/event-stream" in request.headers.get("Accept", "")
        # Where writes pass unnamed, such a stream may be anything, and does no harm.
        may_be_mcp = "mcp" in api.protocols or (
            not api.actions and not api.resources and api.unmatched["write"] != "allow"
        )
        is_new = mcp.SESSION_HEADER in request.headers or mcp.VERSION_HEADER in request.headers
        return is_stream and may_be_mcp and not is_new and request.path.rstrip("/").endswith("/sse")
    if "mcp" not in api.protocols and api.unmatched["write"] == "allow":
        return False
    return (
        any(name in ("sessionId", "session_id") for name, _ in payload.query)
        and not request.path.rstrip("/").endswith("/mcp")
        and dig(payload.json, "method") in ("initialize", "tools/call")
    )


def _is_sign_in(api: Api, segments: Segments | None, request: Request, payload: Payload) -> bool:
    """Never with an injected key: the agent would get a token that works without Checkvalve."""
    if request.method != "POST" or api.inject:
        return False
    may_be_mcp = "mcp" in api.protocols or not api.actions
    looks_so = oauth.token_request(request, payload) or (
        may_be_mcp and oauth.registers_client(request, payload, plain_segments(request.path))
    )
    return bool(looks_so) and not api.action_router.find("POST", segments)


def _named_protocol(
    api: Api, segments: Segments | None, request: Request, payload: Payload, bounds: Bounds
) -> Message:
    if segments is None:
        return PLAIN
    last = segments[-1].lower() if segments else ""
    if api.dialect == "aws" or "aws" in api.protocols:
        return aws.detect(api, segments, request, payload) or PLAIN
    if last.startswith("git-") and (push := git.detect(api, segments, request, payload)):
        return push
    if not api.protocols and last not in ("", "mcp", "graphql"):
        return PLAIN
    message = _mcp(api, segments, last, request, payload)
    return message or _graphql(api, segments, last, request, payload, bounds) or PLAIN


def _mcp(
    api: Api, segments: Segments, last: str, request: Request, payload: Payload
) -> Message | None:
    declared = "mcp" in api.protocols
    # A policy that names nothing at all may be for an MCP server too.
    if not declared and (api.actions or api.resources or len(segments) > 1):
        return None
    at_endpoint = last in ("", "mcp")
    headers = request.headers
    if request.method != "POST":
        in_session = mcp.SESSION_HEADER in headers or mcp.VERSION_HEADER in headers
        is_traffic = at_endpoint and in_session and request.method in ("GET", "DELETE")
        return mcp.SessionTraffic() if is_traffic and not request.body else None
    try:
        body, problem = payload.body(), None
    except Unreadable as error:
        body, problem = None, error
    entries = body if isinstance(body, list) else [body]
    objects = [entry for entry in entries if isinstance(entry, dict)]
    is_rpc = any(entry.keys() & {"jsonrpc", "method"} for entry in objects)
    if not at_endpoint:
        return _guess(mcp.McpMessage(body, headers)) if is_rpc and "jsonrpc" in objects[0] else None
    says_so = any(name.lower().startswith("mcp-") for name in headers)
    says_so |= any(mcp.is_mcp_method(entry.get("method")) for entry in objects)
    shares_endpoint = last == "" and "graphql" in api.protocols and not is_rpc
    if says_so or (declared and not shares_endpoint) or last == "mcp":
        return mcp.McpMessage(body, headers, problem)
    return None


def _graphql(
    api: Api, segments: Segments, last: str, request: Request, payload: Payload, bounds: Bounds
) -> Message | None:
    declared = "graphql" in api.protocols
    names_nothing = not api.actions and not api.resources
    if declared:
        at_endpoint = last == "" or last.partition(".")[0] == "graphql"
    else:
        at_endpoint = (last == "graphql" and len(segments) == 1) or (last == "" and names_nothing)
    if request.method not in ("GET", "POST") or not (at_endpoint or declared):
        return None

    from checkvalve.wire.protocols import graphql  # slow to load, and most servers never need it

    try:
        body, problem = _graphql_request(request, payload, bounds), None
    except Unreadable as error:
        body, problem = None, error
    is_strict = at_endpoint and request.method == "POST" and (declared or last == "graphql")
    if not is_strict and not graphql.looks_like_graphql(body) and not (declared and problem):
        return None
    message = graphql.GraphqlMessage(body, bounds, problem)
    if at_endpoint and (declared or last == "graphql"):
        return message
    # Many other APIs have a field called `query` or `id`.
    if message.problem or not any(operation.name for operation in message.operations):
        return None
    return message if at_endpoint else _guess(message)


def _graphql_request(request: Request, payload: Payload, bounds: Bounds) -> Any:
    """Servers take the query from the URL, a form, JSON, or the whole body; `args` merges them."""
    args, body = payload.inputs({"args"})["args"], payload.body()
    if media_type(request.headers) == "application/graphql":
        body = {"query": body}
    elif payload.form and isinstance(args.get("operations"), str):  # a multipart upload
        body = parse_json(args.pop("operations"), bounds.depth, bounds.values)
    elif not isinstance(body, list):
        return args
    if "query" in args:
        raise Unreadable("The GraphQL query is given in two places.")
    return body if isinstance(body, list) else {**args, **body} if isinstance(body, dict) else body


def _guess(message: Message) -> Message:
    message.is_guess = True
    return message
