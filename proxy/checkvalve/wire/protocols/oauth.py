"""OAuth's requests for a token, and what a JWT says of itself. Nothing here verifies anything."""

import base64
import re
from typing import Any

from checkvalve.core.address import Segments, loose_segments, plain_segments
from checkvalve.core.call import Operation
from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Bounds, Reply, Request
from checkvalve.wire.forms import parse_form
from checkvalve.wire.jsontext import parse_json
from checkvalve.wire.payload import Payload, reply_data
from checkvalve.wire.protocols.base import Message

_GRANT = re.compile(r"authorization_code|refresh_token|password|\w+_credentials|(urn|https?):.+")
_TOKEN_ENDPOINT = re.compile(r"(\w*[-_.]?token)s?(\.\w+)?|oauth[\w.]*")
_OAUTH_PATH = re.compile(r"/token|.*/(oauth|oidc|openid|connect/token).*")
_APP_TOKEN_PATH = re.compile(r".*/app/installations/\d+/access_tokens/?")
# Any of these may differ between two requests for one account's token.
OF_ONE_REQUEST = frozenset(
    {"grant_type", "scope", "code", "code_verifier", "device_code", "redirect_uri", "refresh_token"}
)
OF_THE_CLIENT = frozenset(
    {"client_id", "client_secret", "client_assertion", "client_assertion_type"}
    | {"resource", "audience"}
)
_TOKEN_FIELDS = (
    OF_ONE_REQUEST
    | OF_THE_CLIENT
    | {"username", "password", "assertion", "requested_token_type"}
    | {"subject_token", "subject_token_type", "actor_token", "actor_token_type"}
)
_REGISTRATION_FIELD = re.compile(
    r"(client|token_endpoint|software|jwks)(_\w+)?|\w+_uris?|(grant|response)_types"
    r"|scope|contacts|application_type"
)
_JWT = re.compile(r"ey[\w-]{2,2000}\.([\w-]{2,16000})=*\.[\w=-]*", re.ASCII)
_NEW_IN_EACH_JWT = ("iat", "exp", "nbf", "jti", "nonce")
# One subject can have an account with each of several tenants.
_SAYS_WHOSE = (
    *("iss", "sub", "aud", "act", "tid", "tenant", "tenant_id", "account_id"),
    *("org", "org_id", "organization_id", "workspace_id"),
)


class SignIn(Message):
    """It counts as a read: it changes no business data, and each one needs an answer of its own."""

    operations = (Operation("oauth", "", "read", None, label="OAuth sign-in"),)


def _fields(request: Request, payload: Payload) -> dict[str, Any]:
    if request.method != "POST" or payload.method_overrides():
        return {}
    fields: dict[str, Any] = payload.inputs(())["args"]
    return fields


def may_ask_for_token(path: str) -> bool:
    return bool(_TOKEN_ENDPOINT.fullmatch(path.rstrip("/").rpartition("/")[2].lower()[-100:]))


def token_request(request: Request, payload: Payload) -> dict[str, Any]:
    """Its fields, or none. The path counts too, or `grant_type` would make any write a read."""
    if not may_ask_for_token(request.path):
        return {}
    fields, path = _fields(request, payload), plain_segments(request.path)
    if not _GRANT.fullmatch(str(fields.get("grant_type"))) or path != loose_segments(request.path):
        return {}
    is_sure = fields.keys() <= _TOKEN_FIELDS or _OAUTH_PATH.fullmatch("/" + "/".join(path).lower())
    return fields if is_sure else {}


def mints_app_token(request: Request) -> bool:
    """As a GitHub App does, for one installation."""
    return request.method == "POST" and bool(_APP_TOKEN_PATH.fullmatch(request.path))


def registers_client(request: Request, payload: Payload, path: Segments) -> bool:
    """RFC 7591, with which an MCP client begins its sign-in."""
    fields = _fields(request, payload) if path[-1:] == ("register",) else {}
    return "redirect_uris" in fields and all(map(_REGISTRATION_FIELD.fullmatch, fields))


def issued(reply: Reply, bounds: Bounds) -> tuple[str, str]:
    """The access token and the refresh token. Either may be empty."""
    try:
        body, is_json = reply_data(reply, bounds)
        fields = body if is_json else dict(parse_form(body.encode()))
    except Unreadable:
        return "", ""
    if not 200 <= reply.status < 300 or not isinstance(fields, dict):
        return "", ""
    access, refresh = fields.get("access_token") or fields.get("token"), fields.get("refresh_token")
    return access if isinstance(access, str) else "", refresh if isinstance(refresh, str) else ""


def lasting_claims(token: Any) -> dict[str, Any]:
    """Those that the next JWT of its kind has too. Empty for anything that is no JWT."""
    if not (isinstance(token, str) and (found := _JWT.fullmatch(token))):
        return {}
    try:
        claims = parse_json(base64.urlsafe_b64decode(found[1] + "==").decode(), Bounds().depth)
    except (ValueError, Unreadable):
        return {}
    fields = claims.items() if isinstance(claims, dict) else ()
    return {name: value for name, value in fields if name not in _NEW_IN_EACH_JWT}


def claimed_account(token: str) -> dict[str, Any]:
    claims = lasting_claims(token)
    return {n: claims[n] for n in _SAYS_WHOSE if n in claims} if claims.get("sub") else {}
