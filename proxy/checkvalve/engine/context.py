"""What every part of the engine shares."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from checkvalve.core.http import Bounds
from checkvalve.engine.background import Background
from checkvalve.engine.state.ledger import Ledger
from checkvalve.engine.upstream.exchanges import Exchanges
from checkvalve.policy.model import DAY, Policy
from checkvalve.store.base import Store
from checkvalve.store.vault import Vault

_pinned: ContextVar["tuple[Context, Policy] | None"] = ContextVar("policy", default=None)


@dataclass
class Context:
    latest_policy: Policy  # a reload sets this
    bounds: Bounds
    store: Store
    vault: Vault
    ledger: Ledger
    exchanges: Exchanges
    background: Background
    followed: Counter[str] = field(default_factory=Counter)  # calls that a retry is waiting for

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
