"""From `--redis URL` to a client that never repeats a command by itself."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from redis.asyncio import Redis, Sentinel
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from checkvalve.core.errors import UsageError
from checkvalve.store.base import TIMEOUT

_SENTINEL_PORT = 26379
_FORMS = "redis://HOST:PORT/DB, rediss://…, unix://PATH or redis+sentinel://HOST,HOST/SERVICE/DB"


@dataclass(frozen=True)
class Target:
    client: Redis
    name: str  # without the password
    replicas: int | None  # how many must confirm a commit; None for all that are up
    sentinel: Sentinel | None = None
    service: str = ""

    async def replicas_needed(self) -> int:
        """Any may be promoted, and for a moment the others still confirm for the old primary."""
        if self.replicas is not None or self.sentinel is None:
            return self.replicas or 0
        return max(1, len(await self.sentinel.discover_slaves(self.service)))


def connect(url: str) -> Target:
    try:
        return _connect(url)
    except (ValueError, TypeError):
        raise UsageError(f"--redis takes {_FORMS}; write any @ in its query as %40") from None


def _connect(url: str) -> Target:
    scheme, _, rest = url.partition("://")
    user, at, rest = rest.rpartition("@")
    user = quote(user, safe=":%")  # else a / in the password would make a host of its first part
    parts = urlsplit(f"//{rest}")
    query = dict(parse_qsl(parts.query))
    watched = scheme.endswith("+sentinel")
    replicas = int(query.pop("wait_replicas")) if "wait_replicas" in query else None
    name = f"Redis at {scheme}://{parts.netloc}{parts.path}"
    # A script that is sent again after a lost reply would run twice.
    common: dict[str, Any] = {
        "retry": Retry(NoBackoff(), 0),
        "socket_connect_timeout": TIMEOUT,
        "socket_timeout": None,
        "socket_keepalive": True,
        "protocol": 2,
    }
    if scheme == "unix":
        del common["socket_keepalive"]  # an option of TCP
    if not watched:
        plain = f"{scheme}://{user}{at}{parts.netloc}{parts.path}?{urlencode(query)}"
        client = Redis.from_url(plain, **common)
        client.connection_pool.make_connection()  # type: ignore[no-untyped-call]
        return Target(client, name, replicas or 0)

    service, _, database = parts.path.strip("/").partition("/")
    if not service:
        raise ValueError("no service")
    login = {key: query.pop(f"sentinel_{key}", None) for key in ("username", "password")}
    plain = f"{scheme.removesuffix('+sentinel')}://{user}{at}-/{database}?{urlencode(query)}"
    options: dict[str, Any] = dict(parse_url(plain))
    del options["host"]
    if options.pop("connection_class", None):
        options["ssl"] = True
    tls = {key: value for key, value in options.items() if key.startswith("ssl")}
    nodes = [urlsplit(f"//{node}") for node in parts.netloc.split(",")]
    sentinel = Sentinel(
        [(node.hostname or "", node.port or _SENTINEL_PORT) for node in nodes],
        # Short, so that one dead sentinel leaves time to ask the next.
        sentinel_kwargs={
            **common,
            **login,
            **tls,
            "socket_connect_timeout": 1,
            "socket_timeout": 1,
        },
    )
    client = sentinel.master_for(service, **common, **options)
    return Target(client, name, replicas, sentinel, service)
