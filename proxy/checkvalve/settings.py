"""How a server is set up. Light to import, as every command needs it."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from checkvalve.core.http import Bounds
from checkvalve.core.ids import digest
from checkvalve.core.run_sources import Dividing
from checkvalve.policy.sources import Source

DEFAULT_PORTS = {"proxy": 8080, "gateway": 8081, "admin": 8082}
# The types of notices: of an item that is open, which are the default, and of one that has ended.
OPEN_NOTICES = ("item.new", "item.expiring", "item.unknown", "item.overdue")
END_NOTICES = ("item.applied", "item.failed", "item.denied", "item.stale", "item.expired")


@dataclass
class Settings:
    policies: list[str] = field(default_factory=list)
    packs: list[str] = field(default_factory=list)
    upstreams: dict[str, str] = field(default_factory=dict)
    upstream_ca: str | None = None
    redis: str | None = None
    host: str = "127.0.0.1"
    # None: the default port. 0: any free one.
    proxy_port: int | None = None
    gateway_port: int | None = None
    admin_port: int | None = None
    no_auth: bool = False
    require_auth: bool = False
    unknown_hosts: str = "pass"  # or "block"
    transparent: bool = False
    shadow: bool = False
    workers: int = 1
    max_body: int = Bounds().size
    max_depth: int = Bounds().depth
    max_values: int = Bounds().values
    max_holds: int = Bounds().holds
    max_held: int = Bounds().held_size
    retention: float = 30 * 86400.0
    max_calls: int = 4096
    max_buffered: int = 256 * 2**20
    no_watch: bool = False
    notify: str | None = field(default=None, repr=False)
    notify_on: Sequence[str] = OPEN_NOTICES  # may hold "all"
    console_url: str | None = None
    log_format: str = "text"  # or "json"
    log_calls: bool = False
    # Started by `run`: takes any port if the default is taken, and stops when it is not needed.
    on_demand: bool = False
    upstream_proxy: str | None = field(default=None, repr=False)  # a URL, or "env"
    run_from: Sequence[str] = ()
    conversations: bool = False
    brief: bool = False
    namespace: str | None = None

    @property
    def dividing(self) -> Dividing:
        return Dividing(tuple(self.run_from), self.conversations or self.brief, self.brief)

    @property
    def bounds(self) -> Bounds:
        return Bounds(self.max_body, self.max_depth, self.max_values, self.max_holds, self.max_held)

    def comparable(self, sources: Sequence[Source], ports: Mapping[str, int]) -> dict[str, Any]:
        """By flag: what `run` compares with a server that is up. Holds no password."""
        ca = self.upstream_ca and os.path.realpath(self.upstream_ca)
        return {
            "policies": sorted(source.hash for source in sources),
            "upstream": {api: url.rstrip("/") for api, url in self.upstreams.items()},
            "upstream-ca": ca,
            "upstream-proxy": self.upstream_proxy and self.upstream_proxy.rpartition("@")[2],
            "redis": self.redis and digest(re.sub(r"//.*@|\?.*", "", self.redis)),
            "namespace": self.namespace,
            "host": self.host,
            "require-auth": self.require_auth,
            "unknown-hosts": self.unknown_hosts,
            "transparent": self.transparent,
            "shadow": self.shadow,
            "run-from": list(self.run_from),
            "conversations": self.dividing.conversations,
            "brief": self.brief,
            "workers": self.workers,
            "max-body": self.max_body,
            "max-depth": self.max_depth,
            "max-values": self.max_values,
            "max-holds": self.max_holds,
            "max-held": self.max_held,
            "retention": self.retention,
            "max-calls": self.max_calls,
            "max-buffered": self.max_buffered,
            "no-watch": self.no_watch,
            "notify": self.notify and digest(self.notify),
            "notify-on": sorted(set(self.notify_on)),
            "console-url": self.console_url,
            "log-format": self.log_format,
            "log-calls": self.log_calls,
            **{f"{name}-port": ports.get(name) for name in DEFAULT_PORTS},
        }
