"""A Redis primary, its two replicas, and the three sentinels that watch them."""

import contextlib
import subprocess

import redis

from tests.faults.fleet import PATIENCE
from tests.support.ports import free_port
from tests.support.redis_server import RedisServer
from tests.support.waiting import accepts, until

SERVICE = "checkvalve"
DURABLE = ("--appendfsync", "always")
_SYNC_AT_ONCE = ("--repl-diskless-sync-delay", 0)


class Watched(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        self.servers = [
            RedisServer(folder / f"redis-{n}", *DURABLE, *_SYNC_AT_ONCE) for n in range(3)
        ]
        self.sentinels = []
        self._clients = []

    def start(self):
        primary, *replicas = self.servers
        for server in self.servers:
            self.enter_context(server)
        for replica in replicas:
            replica.client.replicaof("127.0.0.1", primary.port)
        until(lambda: primary.client.info("replication")["connected_slaves"] == len(replicas))
        ports = [self._start_sentinel(n, primary) for n in range(3)]
        hosts = ",".join(f"127.0.0.1:{port}" for port in ports)
        self.url = f"redis+sentinel://{hosts}/{SERVICE}/0"
        for port, client in zip(ports, self._clients, strict=True):
            until(lambda port=port: accepts(port))
            # With the usual periods, most of a test would be spent waiting for gossip.
            client.execute_command("SENTINEL", "DEBUG", "info-period", 1000, "publish-period", 500)
        self.wait_until_whole()

    def _start_sentinel(self, number, primary):
        port, config = free_port(), self._folder / f"sentinel-{number}.conf"
        config.write_text(
            f"bind 127.0.0.1\nport {port}\ndir {self._folder}\nlogfile sentinel-{number}.log\n"
            f"sentinel monitor {SERVICE} 127.0.0.1 {primary.port} 2\n"
            f"sentinel down-after-milliseconds {SERVICE} 2000\n"
            f"sentinel failover-timeout {SERVICE} 5000\n"
        )
        process = subprocess.Popen(["redis-server", str(config), "--sentinel"])
        self.callback(process.wait)
        self.callback(process.kill)
        self.sentinels.append(process)
        self._clients.append(self.enter_context(redis.Redis("127.0.0.1", port, protocol=2)))
        return port

    @property
    def primary(self):
        port = self._clients[-1].sentinel_master(SERVICE)["port"]
        return next(server for server in self.servers if server.port == port)

    def wait_until_whole(self):
        """Until every sentinel knows the others, and that it could promote any replica."""
        whole = ["ok"] * (len(self.servers) - 1)

        def is_whole(client):
            links = [r.get("master-link-status") for r in client.sentinel_slaves(SERVICE)]
            return client.sentinel_master(SERVICE)["num-other-sentinels"] == 2 and links == whole

        until(lambda: all(map(is_whole, self._clients)), PATIENCE)

    def wait_for_replication(self):
        client = self.primary.client
        offset = client.role()[1]
        until(lambda: all(int(at) >= offset for _, _, at in client.role()[2]))

    def kill_primary(self):
        old = self.primary
        old.kill()
        until(lambda: self.primary is not old, PATIENCE)

    def depose_primary(self):
        """It lives on, and for some seconds takes writes that it is about to lose."""
        old = self.primary
        self._clients[-1].execute_command("SENTINEL", "FAILOVER", SERVICE)

        def is_replica():
            with contextlib.suppress(redis.ConnectionError):  # Sentinel ends every connection to it
                return old.client.info("replication")["role"] == "slave"

        until(is_replica, PATIENCE)
        self.wait_until_whole()
