"""What is known of the account behind a credential, which changes whenever a token is refreshed."""

from collections.abc import Iterable
from dataclasses import dataclass

from checkvalve.engine.state import keys
from checkvalve.store.base import Op, Put, Store
from checkvalve.store.vault import Vault

_MOST_CACHED = 10_000


@dataclass(frozen=True, slots=True)
class Account:
    """Whose a call is, beside its identity. All are keyed digests, and empty if unknown."""

    released: str = ""  # the identity that a released version gives the call
    is_narrower: bool = False  # that one may stand for several accounts
    is_issued: bool = False  # the identity is the account that a token exchange has shown
    claimed: str = ""  # the account that the credential names, as a JWT does
    chosen: str = ""  # all that picks an account and is no credential, such as a tenant's header
    in_params: bool = False  # the credential is part of the payload
    run: str = ""  # the call's run; if it names none, one for all of its caller's credentials
    token: str = ""  # its only token, if that was issued through Checkvalve


class Accounts:
    """Which account each token was issued for.

    That is stored before any agent has the token, so an answer never goes out of date, and each
    process asks the store once for each token.
    """

    def __init__(self, store: Store, vault: Vault) -> None:
        self._store, self._vault = store, vault
        self._known: dict[str, str] = {}

    def _key(self, token: str, site: str) -> str:
        return keys.issued_token(self._vault.name("token", site, token))

    async def of(self, tokens: Iterable[str], site: str = "") -> dict[str, str]:
        """A refresh token counts only at the site that gave it. Raises StoreError."""
        names = {token: self._key(token, site) for token in tokens}
        found = {name: self._known[name] for name in names.values() if name in self._known}
        if missing := [name for name in names.values() if name not in found]:
            for name, entry in zip(missing, await self._store.read(missing), strict=True):
                found[name] = entry.value.decode() if entry else ""
            if len(self._known) > _MOST_CACHED:
                self._known.clear()
            # A refresh token is often in use before its first exchange is seen.
            self._known |= {} if site else found
        return {token: found[name] for token, name in names.items() if found[name]}

    def link(self, token: str, account: str, ttl: float, site: str = "") -> Op:
        self._known.pop(key := self._key(token, site), None)
        return Put(key, account.encode(), ttl)
