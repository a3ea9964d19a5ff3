"""Requests as a test writes them: `[API] METHOD /path`, `METHOD URL`, `mcp TOOL` and so on."""

import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from checkvalve.core import tools
from checkvalve.core.address import BaseUrl, plain_segments
from checkvalve.core.call import Operation
from checkvalve.core.http import Headers, Request
from checkvalve.core.values import as_text, compact
from checkvalve.core.verdicts import Ref
from checkvalve.policy.model import Api, Policy
from checkvalve.policy.requests import Read
from checkvalve.policy.routes import PROTOCOLS, Pattern, split_request
from checkvalve.wire.forms import encode_form
from checkvalve.wire.payload import FORM
from checkvalve.wire.protocols.aws import CALLED_BY_FORM
from checkvalve.wire.protocols.mcp import VERSION_HEADER
from checkvalve.wire.reads import graphql_query, set_length

BODIES = ("json", "form", "text", "push")

_MCP_VERSION = "2025-11-25"
_AWS_REGION = "us-east-1"
_AS_SENT = "%/?&=:@!$'()*+,;[]~#\\"


@dataclass(frozen=True)
class Line:
    api: str  # empty if it names none
    method: str  # or a protocol
    origin: str  # empty unless it is a whole URL
    name: str  # the path, tool, field or operation
    query: str

    @staticmethod
    def parse(text: str, policy: Policy) -> "Line":
        """Raises ValueError with the cause."""
        words = text.split()
        if len(words) not in (2, 3):
            raise ValueError(
                "write METHOD /path, tool NAME, mcp TOOL, graphql FIELD or aws SERVICE:Operation"
            )
        api, method, target = ["", *words][-3:]
        if api and api not in policy.apis:
            raise ValueError(f"{api!r} is no API; the APIs are: {', '.join(policy.apis)}")
        name, _, query = target.partition("?")
        origin = ""
        if re.match("https?://", name):
            parts = urlsplit(name)
            origin = BaseUrl.parse(f"{parts.scheme}://{parts.netloc}").origin
            name = parts.path or "/"
        method, name = split_request(f"{method} {name}")
        return Line(api, method, origin, name, query)

    def __str__(self) -> str:
        target = self.origin + self.name + (self.query and f"?{self.query}")
        return f"{self.api} {self.method} {target}".strip()

    @property
    def pattern(self) -> Pattern:
        return Pattern.parse(self.method, self.name)

    @property
    def fields(self) -> dict[str, str]:
        return dict(parse_qsl(self.query, keep_blank_values=True))

    @property
    def operation(self) -> Operation | None:
        return Operation(self.method, self.name, "write", {}) if self.method in PROTOCOLS else None


def build(call: dict[str, Any], policy: Policy, default_api: str = "") -> Request:
    """The request that a client would send for a `call` step. Raises ValueError."""
    line = Line.parse(call["call"], policy)
    bodies = [key for key in BODIES if key in call]
    if len(bodies) > 1:
        raise ValueError(f"give only one of {' and '.join(bodies)}")
    if line.method == "ANY":
        raise ValueError("a call needs a real method, such as POST")
    if not line.operation:
        request = _http(line, call, policy, default_api)
    elif bodies:
        raise ValueError(f"the arguments of {line.method} go in args, not in {bodies[0]}")
    else:
        make = {"mcp": _mcp, "graphql": _graphql, "aws": _aws, "tool": _tool}[line.method]
        request = make(
            line.name, line.fields | call.get("args", {}), _api(line, policy, default_api)
        )
    request.headers.update({n: as_text(value) for n, value in call.get("headers", {}).items()})
    set_length(request)
    return request


def read_line(policy: Policy, ref: Ref) -> str:
    """The key of `upstream` that a resource's read fits."""
    read = policy.resource(ref).read.fill(ref)
    sent = [part for part in (read.query, read.json, read.form) if isinstance(part, dict)]
    pairs = [pair for part in sent for pair in parse_qsl(encode_form(part))]
    query = urlencode([(name, value) for name, value in pairs if value in ref.params], safe="[]")
    api = f"{ref.api} " if len(policy.apis) > 1 else ""
    return f"{api}{read.method} {read.path}{query and '?' + query}"


def read_step(policy: Policy, ref: Ref) -> dict[str, Any]:
    """The step in which the agent reads a resource."""
    read = policy.resource(ref).read.fill(ref)
    parts = {"args": read.query, "json": read.json, "form": read.form}
    call = read_line(policy, ref).partition("?")[0]
    return {"call": call, **{name: part for name, part in parts.items() if part}}


def _api(line: Line, policy: Policy, default: str) -> Api:
    if line.api or default or len(policy.apis) == 1:
        return policy.apis[line.api or default or next(iter(policy.apis))]
    where = (line.method, None if line.operation else plain_segments(line.name), line.operation)
    fitting = [
        api
        for api in policy.apis.values()
        if api.action_router.find(*where) or api.resource_router.find(*where)
    ]
    if line.method == tools.PROTOCOL and not fitting:
        fitting = policy.tool_apis[:1]
    if len(fitting) != 1:
        example = f"{(fitting or list(policy.apis.values()))[0].name} {line.method} {line.name}"
        raise ValueError(f"say which API this call is for, as in `{example}`")
    return fitting[0]


def _base(api: Api, label: str = "test") -> BaseUrl:
    return api.default_base or BaseUrl.parse(str(api.upstreams[0]).replace("*", label))


def _http(line: Line, call: dict[str, Any], policy: Policy, default_api: str) -> Request:
    origin, path = line.origin, line.name
    if not origin:
        base = _base(_api(line, policy, default_api))
        origin, path = base.origin, base.as_written if path == "/" else base.path + path
    query = "&".join(filter(None, [line.query, encode_form(call.get("args", {}))]))
    target = quote(path + (query and f"?{query}"), safe=_AS_SENT, errors="surrogatepass")
    if "json" in call:
        return _with_body(line.method, origin, target, compact(call["json"]))
    if "form" in call:
        return _with_body(line.method, origin, target, encode_form(call["form"]), FORM)
    if "text" in call:
        return _with_body(line.method, origin, target, call["text"], "text/plain")
    if "push" in call:
        kind = "application/x-git-receive-pack-request"
        return _with_body(line.method, origin, target, _git_push(call["push"]), kind)
    return Request(line.method, origin, target, Headers())


def _git_push(push: dict[str, Any]) -> str:
    old, new = "0" if push.get("creates") else "a", "0" if push.get("deletes") else "b"
    command = f"{old * 40} {new * 40} {push['ref']}"
    return f"{len(command.encode()) + 4:04x}{command}0000"


def _with_body(
    method: str, origin: str, target: str, body: str, kind: str = "application/json"
) -> Request:
    content = body.encode(errors="surrogatepass")
    return Request(method, origin, target, Headers({"Content-Type": kind}), content)


def _post(api: Api, protocol: str, body: Any) -> Request:
    base = _base(api)
    is_endpoint = base.path.endswith(protocol) or (protocol == "mcp" and base.path)
    target = base.as_written if is_endpoint else f"{base.path}/{protocol}"
    return _with_body("POST", base.origin, target, compact(body))


def _mcp(tool: str, args: dict[str, Any], api: Api) -> Request:
    params = {"name": tool, "arguments": args}
    request = _post(
        api, "mcp", {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    )
    request.headers[VERSION_HEADER] = _MCP_VERSION
    return request


def _tool(name: str, args: dict[str, Any], api: Api) -> Request:
    if not api.is_model:
        raise ValueError(f"tool NAME needs a policy with `upstream: model`, and {api.name} is none")
    return tools.as_request(api.name, name, compact(args))


def _graphql(field: str, args: dict[str, Any], api: Api) -> Request:
    where = ("POST", None, Operation("graphql", field, "read", args))
    actions = [action for action, _ in api.action_router.find(*where)]
    reads = api.resource_router.find(*where) or (actions and actions[0].effect == "read")
    read = Read("graphql", field, args, fields=("__typename",))
    return _post(api, "graphql", graphql_query(read, "query" if reads else "mutation"))


def _aws(name: str, args: dict[str, Any], api: Api) -> Request:
    service, _, operation = name.partition(":")
    if service == "s3" or operation.isupper():
        example = "DELETE https://BUCKET.s3.amazonaws.com/KEY"
        raise ValueError(f"{service} is called by method and URL, such as {example}")
    base = _base(api, f"{service}.{_AWS_REGION}")
    if service in CALLED_BY_FORM:
        form = encode_form({"Action": operation, **args})
        request = _with_body("POST", base.origin, base.as_written, form, FORM)
    else:
        kind = "application/x-amz-json-1.1"
        request = _with_body("POST", base.origin, base.as_written, compact(args), kind)
        request.headers["X-Amz-Target"] = f"{service}.{operation}"
    scope = f"TEST/20270115/{_AWS_REGION}/{service}/aws4_request"
    signature = f"AWS4-HMAC-SHA256 Credential={scope}, SignedHeaders=host, Signature=0"
    request.headers["Authorization"] = signature
    return request
