"""A Redis Cluster of three shards. The first has the replicas, and the default namespace."""

import contextlib
import itertools
import signal

import redis
from redis.crc import key_slot

from tests.faults.fleet import PATIENCE
from tests.support.ports import free_port
from tests.support.redis_server import RedisServer
from tests.support.waiting import until

_TIMEOUT_MS = 2000  # after which a silent node has failed; gossip is also paced by it
# Any third of the slots would do. This one has the default namespace's.
THIRDS = sorted(
    (range(5461), range(5461, 10923), range(10923, 16384)),
    key=lambda slots: key_slot(b"{checkvalve}") not in slots,
)


def namespace_on(shard, stem="tenant"):
    names = (f"{stem}-{n}" for n in itertools.count())
    return next(name for name in names if slot_of(name) in THIRDS[shard])


def slot_of(namespace):
    return key_slot(f"{{checkvalve:{namespace}}}".encode())


def command(server, *words):
    """Sent as separate words, for which redis-py leaves the answer as it is."""
    return server.client.execute_command("CLUSTER", *words)


class Cluster(contextlib.ExitStack):
    def __init__(self, folder, *args, replicas=2, program="redis-server"):
        super().__init__()
        self._bus = [free_port() for _ in range(3 + replicas)]
        self.servers = [
            RedisServer(
                folder / f"node-{n}",
                *("--cluster-enabled", "yes", "--cluster-port", port),
                *("--cluster-node-timeout", _TIMEOUT_MS, "--repl-diskless-sync-delay", 0),
                *("--cluster-allow-replica-migration", "no", *args),
                program=program,
            )
            for n, port in enumerate(self._bus)
        ]
        self.first_shard = [self.servers[0], *self.servers[3:]]
        self.url = "redis+cluster://" + ",".join(f"127.0.0.1:{s.port}" for s in self.servers)

    def start(self):
        for number, server in enumerate(self.servers, 1):
            self.enter_context(server)
            command(server, "SET-CONFIG-EPOCH", number)
        for server, slots in zip(self.servers, THIRDS, strict=False):
            command(server, "ADDSLOTSRANGE", slots[0], slots[-1])
        for (one, _), (other, bus) in itertools.combinations(
            zip(self.servers, self._bus, strict=True), 2
        ):
            command(one, "MEET", "127.0.0.1", other.port, bus)
        name = command(self.servers[0], "MYID")
        for replica in self.first_shard[1:]:
            until(lambda replica=replica: name in command(replica, "NODES"))
            command(replica, "REPLICATE", name)
        self.wait_until_whole()

    def _running(self, servers):
        return [server for server in servers if server.process.poll() is None]

    @property
    def primary(self):
        return until(
            lambda: next(
                (s for s in self._running(self.first_shard) if s.client.role()[0] == b"master"),
                None,
            )
        )

    @property
    def replicas(self):
        primary = self.primary
        return [server for server in self._running(self.first_shard) if server is not primary]

    def wait_until_whole(self):
        """Until all that run agree on the first shard, and each of its replicas has its writes."""

        def is_whole():
            primary, replicas = self.primary, self.replicas
            name = command(primary, "MYID")
            for server in self._running(self.servers):
                rows = [row.split() for row in command(server, "NODES").splitlines()]
                following = sum(row[3] == name and b"fail" not in row[2] for row in rows)
                if following != len(replicas) or b"state:ok" not in command(server, "INFO"):
                    return False
            primary.client.set("{checkvalve}:probe", "", px=1)
            return primary.client.wait(len(replicas), 100) == len(replicas)

        def is_whole_now():
            with contextlib.suppress(redis.RedisError):  # roles are changing
                return is_whole()

        self._set_timeout(_TIMEOUT_MS)
        until(is_whole_now, PATIENCE)
        self._set_timeout(PATIENCE * 1000)  # so that a busy machine starts no failover of its own

    def _set_timeout(self, millis):
        for server in self._running(self.servers):
            server.client.config_set("cluster-node-timeout", millis)

    def kill_primary(self):
        """Returns it, once the cluster has elected another."""
        old = self.primary
        old.kill()
        self.wait_until_whole()
        return old

    def freeze_primary(self):
        """Returns it, still stopped, once the cluster has elected another."""
        old, replicas = self.primary, self.replicas
        self._set_timeout(_TIMEOUT_MS)
        old.process.send_signal(signal.SIGSTOP)
        until(lambda: any(replica.client.role()[0] == b"master" for replica in replicas), PATIENCE)
        return old

    def fail_over(self, *how):
        """With TAKEOVER the old primary is not asked, and takes writes that it is about to lose."""
        old, new = self.primary, self.replicas[0]
        command(new, "FAILOVER", *how)
        until(lambda: old.client.role()[0] == b"slave", PATIENCE)
        self.wait_until_whole()
