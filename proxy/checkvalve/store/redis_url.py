"""From `--redis URL` to a client that never repeats a command by itself."""

from typing import Any
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from redis.asyncio import Redis, Sentinel
from redis.asyncio.connection import AbstractConnection, parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from checkvalve.core.errors import UsageError
from checkvalve.store.base import TIMEOUT
from checkvalve.store.redis_cluster import Shard
from checkvalve.store.redis_link import Target

_PORTS = {"sentinel": 26379, "cluster": 6379}
_FORMS = (
    "redis://HOST:PORT/DB, rediss://…, unix://PATH, redis+sentinel://HOST,HOST/SERVICE/DB "
    "or redis+cluster://HOST,HOST"
)
# For asking where the primary is. Short, so that one dead node leaves time to ask the next.
_BRIEFLY = {"socket_connect_timeout": 1, "socket_timeout": 1}


class _Server(Target):
    def __init__(self, client: Redis, replicas: int | None) -> None:
        super().__init__(replicas)
        self._client = client

    async def primary(self) -> Redis:
        return self._client

    async def close(self) -> None:
        await self._client.connection_pool.disconnect()


class _Watched(_Server):
    """Its client asks the sentinels for the primary whenever it connects."""

    def __init__(
        self, sentinel: Sentinel, service: str, options: dict[str, Any], replicas: int | None
    ) -> None:
        super().__init__(sentinel.master_for(service, **options), replicas)
        self._sentinel = sentinel
        self._service = service

    async def _replicas_up(self, primary: AbstractConnection) -> int:
        return len(await self._sentinel.discover_slaves(self._service))

    async def close(self) -> None:
        await super().close()
        for sentinel in self._sentinel.sentinels:
            await sentinel.aclose()


def connect(url: str, prefix: str) -> tuple[Target, str]:
    """Where the keys with this prefix are, and a name for that without the password."""
    try:
        return _connect(url, prefix)
    except (ValueError, TypeError):
        raise UsageError(f"--redis takes {_FORMS}; write any @ in its query as %40") from None


def _connect(url: str, prefix: str) -> tuple[Target, str]:
    scheme, _, rest = url.partition("://")
    user, at, rest = rest.rpartition("@")
    user = quote(user, safe=":%")  # else a / in the password would make a host of its first part
    parts = urlsplit(f"//{rest}")
    query = dict(parse_qsl(parts.query))
    transport, _, kind = scheme.partition("+")
    replicas = int(query.pop("wait_replicas")) if "wait_replicas" in query else None
    if replicas and replicas < 0:
        raise ValueError("WAIT would take it for none")
    name = f"Redis at {scheme}://{parts.netloc}{parts.path}"
    if int(query.get("db") or 0):
        name += f"?db={query['db']}"  # a home folder tells its stores apart by their names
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
    if kind not in _PORTS:
        plain = f"{scheme}://{user}{at}{parts.netloc}{parts.path}?{urlencode(query)}"
        client = Redis.from_url(plain, **common)
        client.connection_pool.make_connection()  # type: ignore[no-untyped-call]
        return _Server(client, replicas or 0), name

    addresses = [urlsplit(f"//{node.strip()}") for node in parts.netloc.split(",")]
    nodes = [(node.hostname or "", node.port or _PORTS[kind]) for node in addresses]

    def options_for(database: str) -> dict[str, Any]:
        plain = f"{transport}://{user}{at}-/{database}?{urlencode(query)}"
        options: dict[str, Any] = dict(parse_url(plain))
        options.pop("host", None)
        if options.pop("connection_class", None):
            options["ssl"] = True
        return options

    if kind == "cluster":
        options = {**common, **options_for("")}
        if parts.path.strip("/") not in ("", "0") or options.pop("db", 0):
            raise UsageError("a Redis Cluster has only database 0; use --namespace instead")
        if transport == "unix" or not all(host for host, _ in nodes):
            raise ValueError("no host")
        return Shard(nodes, prefix, options, {**options, **_BRIEFLY}, replicas), name

    service, _, database = parts.path.strip("/").partition("/")
    if not service or transport == "unix":
        raise ValueError("no service")
    login = {key: query.pop(f"sentinel_{key}", None) for key in ("username", "password")}
    options = options_for(database)
    tls = {key: value for key, value in options.items() if key.startswith("ssl")}
    sentinel = Sentinel(nodes, sentinel_kwargs={**common, **login, **tls, **_BRIEFLY})
    return _Watched(sentinel, service, {**common, **options}, replicas), name
