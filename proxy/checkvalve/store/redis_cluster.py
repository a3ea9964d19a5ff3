"""The shard of a Redis Cluster that holds a namespace.

redis-py's cluster client finds the shard. The commands do not go through that client, as it would
send WAIT on any connection, and a script again after a lost reply.
"""

from typing import Any

from redis.asyncio import Redis
from redis.asyncio.cluster import ClusterNode, RedisCluster
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import MovedError, RedisClusterException, RedisError, ResponseError

from checkvalve.store.redis_link import Target

Address = tuple[str, int]


class Shard(Target):
    def __init__(
        self,
        named: list[Address],
        prefix: str,
        options: dict[str, Any],
        asking_options: dict[str, Any],
        replicas: int | None,
    ) -> None:
        super().__init__(replicas)
        self._named = named
        self._prefix = prefix
        self._options = options
        self._asking_options = asking_options
        # The other nodes, for when all that the URL names are down.
        self._learnt: list[Address] = []
        self._moved_to: Address | None = None
        self._clients: dict[Address, Redis] = {}
        self._cluster(named)  # refuses an option that it does not know

    def _cluster(self, nodes: list[Address]) -> RedisCluster:
        return RedisCluster(
            startup_nodes=[ClusterNode(*node) for node in nodes],
            require_full_coverage=False,  # the other shards are no concern of this namespace
            **self._asking_options,
        )

    async def primary(self) -> Redis:
        # A MOVED is newer than what most nodes would say: they hear of a failover by gossip.
        moved_to, self._moved_to = self._moved_to, None
        host, port = address = moved_to or await self._find()
        if address not in self._clients:
            self._clients[address] = Redis(host=host, port=port, **self._options)
        return self._clients[address]

    def follow(self, move: MovedError) -> None:
        self._moved_to = (move.host, move.port) if move.host else None

    async def _find(self) -> Address:
        try:
            return await self._ask(self._named)
        except RedisError:
            if not self._learnt:
                raise
            return await self._ask(self._learnt)

    async def _ask(self, nodes: list[Address]) -> Address:
        cluster = self._cluster(nodes)
        try:
            # Only the map of slots. The client's own `initialize` also needs the first shard up.
            await cluster.nodes_manager.initialize()
            primary = cluster.get_node_from_key(self._prefix)
            assert primary
            known = [(node.host, int(node.port)) for node in cluster.get_nodes()]
            self._learnt = [node for node in known if node not in self._named]
            return primary.host, int(primary.port)
        except RedisClusterException as error:
            cause = error.__cause__ or error
            # It says that cluster mode is off whatever a node answered, also to a missing right.
            if isinstance(cause.__context__, ResponseError):
                cause = cause.__context__
            raise RedisError(str(cause)) from None
        except IndexError:
            raise RedisError("no node of this Redis Cluster has been given slots") from None
        finally:
            await cluster.nodes_manager.aclose("startup_nodes")
            await cluster.nodes_manager.aclose()

    async def _replicas_up(self, primary: AbstractConnection) -> int:
        """A node is flagged `fail` only by a majority, so a primary that is cut off waits for all.

        The map of slots will not do: it leaves out a replica that has had no write yet.
        """
        await primary.send_command("CLUSTER", "NODES")
        rows = [line.split() for line in (await primary.read_response()).splitlines()]
        nodes = [(name, flags.split(b","), follows) for name, _, flags, follows, *_ in rows]
        (own_name,) = (name for name, flags, _ in nodes if b"myself" in flags)
        return sum(follows == own_name and b"fail" not in flags for _, flags, follows in nodes)

    async def close(self) -> None:
        for client in self._clients.values():
            await client.connection_pool.disconnect()
