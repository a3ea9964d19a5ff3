"""A tool call that a model proposes, in the form in which the engine takes any call: a request."""

from urllib.parse import quote, unquote

from checkvalve.core.address import BaseUrl
from checkvalve.core.http import Headers, Request

PROTOCOL = "tool"

_NAME_HEADER = "Checkvalve-Tool"  # the doors drop such headers, so that no agent can set it
_DOMAIN = ".model.invalid"  # reserved, so that it never resolves


def base_of(api: str) -> BaseUrl:
    """The engine knows each upstream by a URL, so `upstream: model` is given one."""
    return BaseUrl("http", api.lower() + _DOMAIN, None, "")


def is_model(origin: str) -> bool:
    return origin.endswith(_DOMAIN)


def as_request(api: str, name: str, args: str) -> Request:
    """`args` is JSON text, as the model wrote it."""
    headers = {"Content-Type": "application/json", _NAME_HEADER: quote(name, errors="replace")}
    body = args.encode(errors="surrogatepass")
    return Request("POST", base_of(api).origin, "/", Headers(headers), body)


def name_in(request: Request) -> str:
    return unquote(request.headers.get(_NAME_HEADER, ""))
