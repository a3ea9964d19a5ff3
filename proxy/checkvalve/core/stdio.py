"""The link between `mcp run` and the gateway: one HTTP request, with lines going both ways.

Each line starts with one of the marks below. The link carries both of the wrapper's ends, so that
nothing passes between the MCP client and the MCP server but through the gateway.
"""

from checkvalve.core.address import BaseUrl

LINK_PATH = "/_checkvalve/stdio/"  # and the API's name
SERVER_HEADER = "Checkvalve-Server"  # a digest of what the wrapper has started
LONGEST_HEADER = "Checkvalve-Longest-Line"  # in the gateway's reply
# On each call that came by a link. The doors drop such headers, so that no agent can set it.
ROUTE_HEADER = "Checkvalve-Stdio"

CLIENT, SERVER = b"C", b"S"  # a message from that end, or for it
CLIENT_TOO_LONG, SERVER_TOO_LONG = b"c", b"s"  # only the start and the end of one
INPUT_ENDED = b"E"  # the client has closed its output; back: now close the server's input
EXITED = b"X"  # the server has, and how
NOTE = b"!"  # for standard error
EXCERPT = 1024  # of each end of a line that is too long

_DOMAIN = ".stdio.invalid"  # reserved, so that it never resolves


def base_of(api: str) -> BaseUrl:
    """The engine knows each upstream by a URL, so `upstream: stdio` is given one."""
    return BaseUrl("http", api.lower() + _DOMAIN, None, "/mcp")


def is_stdio(origin: str) -> bool:
    return origin.endswith(_DOMAIN)
