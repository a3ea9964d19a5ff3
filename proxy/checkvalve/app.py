"""Builds a server's parts, connects them, and runs them until it is told to stop."""

import asyncio
import contextlib
import dataclasses
import functools
import gc
import os
import secrets
import signal
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import uvloop

from checkvalve import __version__, logs
from checkvalve.core.errors import StoreError, UsageError
from checkvalve.home import Home
from checkvalve.policy.sources import Source, read_sources
from checkvalve.server.process.children import Child
from checkvalve.server.process.listeners import bind_all, make_room, url_of
from checkvalve.settings import Settings

if TYPE_CHECKING:
    from aiohttp.typedefs import Handler

    from checkvalve.node import Node
    from checkvalve.policy.model import Api, Policy
    from checkvalve.server.admin.api import Admin

Ready = Callable[[dict[str, Any]], None]

_FIRST_USE_WAIT = 10.0  # for the `run` that started an on-demand server to attach


def serve(settings: Settings, on_ready: Ready) -> None:
    """Libraries are loaded late here, so that the child processes load theirs meanwhile."""
    gc.disable()  # until the node has started: loading makes much that lasts, and little garbage
    logs.configure(settings.log_format)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is a policy to reload
    make_room(settings.max_calls)
    sources = read_sources(settings.policies, settings.packs)
    home = Home()
    home.create()
    with contextlib.ExitStack() as stack:
        sockets = {name: stack.enter_context(s) for name, s in bind_all(settings).items()}
        inward = {name: sockets[name] for name in ("gateway", "private")}
        children = [
            *(Child("interceptor", {"proxy": sockets["proxy"]}) for _ in range(settings.workers)),
            *(Child("gateway", inward) for _ in range(settings.workers - 1)),
        ]
        for child in children:
            stack.callback(child.end)

        from checkvalve.server.process.policy_files import compile_policy

        policy = compile_policy(sources, settings)
        uvloop.run(_Server(settings, home, sockets, children).run(sources, policy, on_ready))


class _Server:
    def __init__(
        self,
        settings: Settings,
        home: Home,
        sockets: dict[str, socket.socket],
        children: list[Child],
    ) -> None:
        self._home = home
        self._sockets = sockets
        self._children = children
        self._ports = {name: listener.getsockname()[1] for name, listener in sockets.items()}
        # The gateway tells agents the proxy's port, which may have been chosen just now.
        self._settings = dataclasses.replace(settings, proxy_port=self._ports["proxy"])
        self._note_secret = secrets.token_hex(16)
        self._about: dict[str, Any] = {}  # shared with the admin API

    def _check(self, policy: "Policy") -> None:
        from checkvalve.engine.conversations import needs
        from checkvalve.server.gateway.upstream import with_certificate

        for url, api in policy.guarded:
            if url.port in self._ports.values() and url.covers(self._settings.host, url.port):
                raise UsageError(f"{api.name}'s upstream {url} is one of Checkvalve's own ports")
        needs.check(policy, self._settings.dividing)
        for api in policy.apis.values():
            if api.certificate:
                with_certificate(self._settings.upstream_ca, api.certificate)

    async def run(self, sources: Sequence[Source], policy: "Policy", on_ready: Ready) -> None:
        from checkvalve.engine.admin import workflows
        from checkvalve.node import DRAIN, Node
        from checkvalve.server.process.reloading import Reloader
        from checkvalve.server.proxy.destinations import refuse_own_proxy

        self._check(policy)
        loop, stop, children = asyncio.get_running_loop(), asyncio.Event(), self._children
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, stop.set)
        node = self._node = Node(self._settings, self._home, policy)
        await refuse_own_proxy(node.proxies, self._ports.values())
        async with contextlib.AsyncExitStack() as stack:
            await node.start(stack, self._sockets, self._note_secret)
            reloader = Reloader(node.engine, self._settings, sources, children, self._check)
            self._reloader = reloader
            reloader.warnings = await workflows.warnings(node.engine.context)
            loop.add_signal_handler(signal.SIGHUP, reloader.request)
            await asyncio.gather(*(child.start(self._config(child)) for child in children))
            self._describe()
            admin = await self._open_admin(stack, stop, self._start_notifying(node))

            spawn = functools.partial(node.engine.context.background.spawn, drain=False)
            reloading = spawn(reloader.run())
            for child in children:
                spawn(child.keep_alive(functools.partial(self._config, child), reloader.lock))
            if self._settings.on_demand:
                spawn(_stop_when_unused(admin))
            on_ready(self._about)
            await stop.wait()

            reloading.cancel()
            finishing = [child.finish() for child in children]
            for listener in self._sockets.values():
                listener.close()
            gateways = [child.wait(DRAIN + 2) for child in children if child.role == "gateway"]
            await asyncio.gather(*finishing, node.drain(), *gateways)

    def _start_notifying(self, node: "Node") -> Mapping[str, int]:
        """Returns the counts for the metrics."""
        if not self._settings.notify:
            return {}
        from checkvalve.server.notify.notifier import Notifier
        from checkvalve.server.notify.webhook import signing_key

        key = signing_key(self._home, node.vault)
        types, site = self._settings.notify_on, self._settings.console_url or self._about["admin"]
        notifier = Notifier(node.engine, node.upstream, self._settings.notify, key, types, site)
        node.engine.context.background.spawn(notifier.run(), drain=False)
        return notifier.counts

    async def _open_admin(
        self, stack: contextlib.AsyncExitStack, stop: asyncio.Event, notified: Mapping[str, int]
    ) -> "Admin":
        from aiohttp import web

        from checkvalve.server.admin.api import Admin
        from checkvalve.server.telemetry.metrics import Metrics

        @web.middleware
        async def keep_current(request: web.Request, handler: "Handler") -> web.StreamResponse:
            """A `run` that follows an edit at once must not be told that its policies differ."""
            if request.path == "/v1/server":
                await self._reloader.catch_up()
                self._describe()
            return await handler(request)

        node, token = self._node, self._home.admin_token()
        admin = Admin(node.engine, node.recovery, node.tokens, token, self._about, stop)
        metrics = Metrics(node.engine, node.report, self._children, self._reloader, notified)
        application = admin.application()
        application.router.add_get("/metrics", metrics.scrape)
        application.middlewares.append(keep_current)
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.SockSite(runner, self._sockets["admin"].dup()).start()
        stack.enter_context(self._home.announce(self._about["admin"], token))
        return admin

    def _config(self, child: Child) -> dict[str, Any]:
        from checkvalve.server.process.policy_files import packed
        from checkvalve.server.process.reloading import guarded_hosts
        from checkvalve.server.proxy.destinations import redis_nodes

        settings, secret = self._settings, {"note_secret": self._note_secret}
        if child.role == "gateway":
            sources = packed(self._reloader.sources)
            return {**secret, "settings": dataclasses.asdict(settings), "sources": sources}
        return {
            **secret,
            **self._modes(),
            **guarded_hosts(self._reloader.policy),
            "ports": self._ports,
            "redis": redis_nodes(settings.redis),
            "upstream_proxy": settings.upstream_proxy,
            "stamps": settings.dividing.needs_stamps,
            "max_calls": settings.max_calls,
            "log_format": settings.log_format,
        }

    def _modes(self) -> dict[str, Any]:
        names = ("unknown_hosts", "require_auth", "transparent")
        return {name: getattr(self._settings, name) for name in names}

    def _describe(self) -> None:
        reloader, policy = self._reloader, self._reloader.policy
        apis, files = policy.apis.values(), [source.file for source in reloader.sources]
        files += filter(None, [self._settings.upstream_ca])
        if not self._about:  # the sockets are closed while the server drains
            self._about |= {
                **{name: url_of(self._sockets[name]) for name in ("proxy", "gateway", "admin")},
                **self._modes(),
                "version": __version__,
                "pid": os.getpid(),
                "on_demand": self._settings.on_demand,
                "store": self._node.store.name,
                "ca": self._home.ca.read_text(),
                "upstream_proxies": sorted(set(map(str, self._node.proxies.by_scheme.values()))),
                "ca_file": str(self._home.ca),
            }
        self._about |= {
            "warnings": self._node.warnings + reloader.warnings,
            "policy": policy.hash,
            "policy_loaded_at": reloader.loaded_at,
            "reload_error": reloader.problem or None,
            "apis": {api.name: _upstreams_of(api) for api in apis},
            "stdio": {api.name: api.commands for api in apis if api.is_stdio},
            # What `run --confine` keeps its command from changing, and from reading.
            "policy_paths": list(map(os.path.abspath, [*files, *self._settings.policies])),
            "module_paths": list(map(os.path.abspath, sys.path)),
            "secret_paths": [
                str(self._home.path),
                *(a.certificate[1] for a in apis if a.certificate),
            ],
            "stamped": [(url.host, url.port) for url, _ in policy.guarded]
            if self._settings.dividing.needs_stamps
            else None,
            "private_variables": policy.secret_variables,
            "options": self._settings.comparable(reloader.sources, self._ports),
        }


def _upstreams_of(api: "Api") -> list[str]:
    """As a policy writes them."""
    if api.is_stdio:
        return ["stdio"]
    return ["model"] if api.is_model else list(map(str, api.upstreams))


async def _stop_when_unused(admin: "Admin") -> None:
    await asyncio.sleep(_FIRST_USE_WAIT)
    while True:
        with contextlib.suppress(StoreError):
            await admin.stop_if_unused()
        await asyncio.sleep(1)
