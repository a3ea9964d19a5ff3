"""Finds the credential in a request."""

import re

from checkvalve.core.http import Headers
from checkvalve.masking.names import (
    TOKEN_PARAMS,
    is_credential_header,
    may_be_credential,
    picks_account,
)
from checkvalve.wire.forms import Pairs

_OAUTH1_ACCOUNT = re.compile(r'oauth_(?:consumer_key|token)="[^"]*"')
_PRESIGNED = ("X-Amz-Credential", "AWSAccessKeyId")
_AWS_KEY_ID = re.compile(r"AWS4-\S+ Credential=([^/]+)/")


def key_headers(headers: Headers) -> list[tuple[str, str]]:
    return [(name.lower(), value) for name, value in headers.items() if is_credential_header(name)]


def token_params(pairs: Pairs) -> Pairs:
    return [(name, value) for name, value in pairs if name.lower() in TOKEN_PARAMS]


def carried_params(headers: Headers, query: Pairs, form: Pairs) -> Pairs:
    """The parameters that Checkvalve's own reads need in order to be let in."""
    if key_headers(headers):
        return []
    doubtful = [(name, value) for name, value in query if may_be_credential(name)]
    return list(dict([*doubtful, *token_params([*query, *form])]).items())


def further_credentials(headers: Headers) -> Pairs:
    """The headers that `credential` leaves out, and that may be one all the same."""
    names = (name for name in headers if may_be_credential(name) and not is_credential_header(name))
    return sorted({(name.lower(), value) for name in names for value in headers.getall(name)})


def account_headers(headers: Headers) -> Pairs:
    return sorted((name.lower(), value) for name, value in headers.items() if picks_account(name))


def bare_token(value: str) -> str:
    scheme, _, rest = value.partition(" ")
    return rest.strip() if scheme.lower() in ("bearer", "token", "dpop") else value


def credential(headers: Headers, pairs: Pairs) -> Pairs:
    """What says whose account this is; empty if nothing does.

    Parameters count only without a header, as a field named `token` may be business data.
    """
    found = [(name, _account(value)) for name, value in key_headers(headers)]
    found = found or token_params(pairs)
    found = found or [
        ("authorization", str(v).partition("/")[0]) for n, v in pairs if n in _PRESIGNED
    ]
    cookies = (part.strip() for line in headers.getall("Cookie", ()) for part in line.split(";"))
    return sorted(found or [("cookie", cookie) for cookie in cookies], key=str)


def _account(value: str) -> str:
    if signed := _AWS_KEY_ID.match(value):  # the signature differs on every attempt
        return signed[1]
    if account := _OAUTH1_ACCOUNT.findall(value):  # likewise its nonce
        return ",".join(sorted(account))
    scheme, space, rest = value.partition(" ")
    return f"{scheme.lower()} {rest.strip()}" if space else value
