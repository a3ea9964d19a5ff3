"""What every part of the engine shares."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from checkvalve.core.http import Bounds
from checkvalve.core.run_sources import Dividing
from checkvalve.engine.background import Background
from checkvalve.engine.ports import Upstream
from checkvalve.engine.state.accounts import Accounts
from checkvalve.engine.state.ledger import Ledger
from checkvalve.engine.state.replies import Replies
from checkvalve.engine.state.runs import Runs
from checkvalve.policy.model import DAY, Action, Policy
from checkvalve.store.base import Conflict, Expect, Op, Put, Store
from checkvalve.store.vault import Vault

T = TypeVar("T")

_pinned: ContextVar["tuple[Context, Policy] | None"] = ContextVar("policy", default=None)


class Context:
    def __init__(
        self, policy: Policy, store: Store, vault: Vault, upstream: Upstream, bounds: Bounds
    ) -> None:
        self.latest_policy = policy  # a reload sets this
        self.store, self.vault, self.upstream, self.bounds = store, vault, upstream, bounds
        self.dividing = Dividing()  # a server sets this
        self.background = Background()
        self.ledger = Ledger(store)
        self.replies = Replies(store, vault, self.background, bounds.size)
        self.runs = Runs(store)
        self.accounts = Accounts(store, vault)
        self._local: dict[type, Any] = {}

    @property
    def policy(self) -> Policy:
        pinned = _pinned.get()
        return pinned[1] if pinned and pinned[0] is self else self.latest_policy

    @contextlib.contextmanager
    def one_policy(self) -> Iterator[None]:
        """A reload changes nothing for the work in this block, nor for the tasks that it starts."""
        token = _pinned.set((self, self.latest_policy))
        try:
            yield
        finally:
            _pinned.reset(token)

    @property
    def keep(self) -> float:
        """For how long what is known of a run is kept."""
        return max(DAY, self.store.retention)

    def action(self, api: str, name: str | None) -> Action | None:
        """By the names that were stored with a call. None if the policy has no such one now."""
        found = self.policy.apis.get(api)
        return found.actions.get(name or "") if found else None

    def local(self, kind: type[T]) -> T:
        """This engine's one instance of a class, for what a module keeps in memory."""
        if kind not in self._local:
            self._local[kind] = kind()
        instance: T = self._local[kind]
        return instance

    async def unseal(self, key: str, kind: type[T]) -> T | None:
        (entry,) = await self.store.read([key])
        return self.vault.load(key, entry, kind) if entry else None

    async def commit_once(self, name: str, ops: list[Op], keep: float = 3600) -> None:
        """Goes on in the background through an outage. Counts once, even if an answer is lost."""
        key = f"once:{name}"

        async def commit() -> None:
            with contextlib.suppress(Conflict):
                await self.store.commit([Expect(key, None), Put(key, b"", keep), *ops])

        if ops:
            await self.background.persist(commit)
