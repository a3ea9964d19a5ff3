"""The requests that Checkvalve makes itself, in whichever protocol the policy wrote them."""

from dataclasses import dataclass, replace

from yarl import URL

from checkvalve.core.address import BaseUrl, plain_segments
from checkvalve.core.http import Headers, Request
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.ports import Broken
from checkvalve.engine.stages import Matched
from checkvalve.engine.upstream import exchanges, mcp_sessions
from checkvalve.policy.model import Api
from checkvalve.policy.requests import Read
from checkvalve.wire.credentials import carried_params, credential
from checkvalve.wire.forms import Pairs
from checkvalve.wire.protocols.base import PLAIN, Answer, Message
from checkvalve.wire.reads import client_headers, graphql_query, http_read

TIMEOUT = 30.0  # locks are held meanwhile
_MOST_REDIRECTS = 5


@dataclass(frozen=True)
class Access:
    """How to reach an API as a call's own client does."""

    api: Api
    base: BaseUrl
    headers: Headers  # those that say who the client is
    tokens: Pairs  # the same, where it says so in parameters
    has_credential: bool
    protocol: str = ""
    target: str = ""  # where the call went, which is that protocol's endpoint

    @staticmethod
    def of(matched: Matched) -> "Access":
        request, operation = matched.call.request, matched.call.operation
        fields = [*matched.payload.query, *matched.payload.form]
        tokens = carried_params(request.headers, matched.payload.query, matched.payload.form)
        client = client_headers(request.headers), tokens, bool(credential(request.headers, fields))
        protocol = operation.protocol if operation else ""
        return Access(matched.api, matched.base, *client, protocol, request.target)

    def to(self, api: Api) -> "Access":
        """The call's credential goes only to the call's own API."""
        if api is not self.api:
            if api.default_base is None or api.credentials is None:
                raise Refusal(Verdict.BLOCKED, f"{api.name} has no fixed host or no credentials.")
            return Access(api, api.default_base, Headers(api.credentials), [], True)
        headers = self.headers.copy()
        headers.update({} if self.has_credential else api.credentials or {})
        return replace(self, headers=headers)

    def endpoint(self, protocol: str) -> Request:
        path = self.base.path
        is_endpoint = path.endswith(protocol) or (protocol == "mcp" and path)
        usual = self.base.as_written if is_endpoint else f"{path}/{protocol}"
        target = self.target if protocol == self.protocol else usual
        return Request("POST", self.base.origin, target, self.headers)


async def ask(
    ctx: Context,
    access: Access,
    read: Read,
    *,
    timeout: float = TIMEOUT,
    breaker: bool = True,
    page: str = "",
) -> Answer:
    """`page` is from `hints.next_page`. Raises NotSent, Broken or Unreadable."""
    if page and read.method != "GET":
        raise Broken("only the pages of a GET can be followed")
    if read.method == "mcp":
        endpoint = access.endpoint("mcp")
        return await mcp_sessions.call_tool(ctx, access.api, endpoint, read, timeout, breaker)
    request, message = _over_http(ctx, access, read, "query")
    request = _moved(access, request, page) if page else request
    for _ in range(_MOST_REDIRECTS):
        reply = await exchanges.fetch(ctx, access.api, request, timeout, breaker)
        follows = (301, 302, 303, 307, 308) if request.method == "GET" else (307, 308)
        if reply.status not in follows or "Location" not in reply.headers:
            return message.answer(reply, ctx.bounds, next(iter(message.operations), None))
        request = _moved(access, request, reply.headers["Location"])
    raise Broken(f"it was redirected {_MOST_REDIRECTS} times")


def _moved(access: Access, request: Request, to: str) -> Request:
    """The request at another address. Its credential must not leave the API."""
    here = URL(request.origin + request.target, encoded=True)
    try:
        if to.startswith("&"):
            there = here.update_query(to[1:])
        else:
            there = here.join(URL(to, encoded=True))
        # A server behind a proxy that ends TLS often names itself with http://.
        is_here = BaseUrl.parse(str(there.origin())).site == access.base.site
    except ValueError:
        is_here = False
    if not is_here or access.base.below(plain_segments(there.raw_path)) is None:
        raise Broken("it points to an address outside the API")
    if lacking := {name: str(value) for name, value in access.tokens if name not in there.query}:
        there = there.extend_query(lacking)
    return replace(request, target=there.raw_path_qs)


async def as_write(ctx: Context, access: Access, read: Read) -> tuple[Request, Message]:
    """An undo's request, ready to be sent."""
    if read.method == "mcp":
        return await mcp_sessions.tool_request(ctx, access.api, access.endpoint("mcp"), read)
    return _over_http(ctx, access, read, "mutation")


def _over_http(ctx: Context, access: Access, read: Read, kind: str) -> tuple[Request, Message]:
    path, message = access.base.path, PLAIN
    if read.method == "graphql":
        from checkvalve.wire.protocols.graphql import GraphqlMessage  # slow to load

        path = access.endpoint("graphql").path
        read = replace(read, method="POST", path="", query={}, json=graphql_query(read, kind))
        message = GraphqlMessage(read.json, ctx.bounds)
    for sent, named in access.api.aliases.items():
        if read.path.startswith(f"{named}/"):
            read = replace(read, path=sent + read.path.removeprefix(named))
            break
    return http_read(read, access.base.origin, path, access.headers, access.tokens), message
