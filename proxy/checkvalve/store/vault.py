"""Encrypts what the store must not hold in the clear, with a key that lives outside it."""

import hashlib
import hmac
import json
import os
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from checkvalve.core import codec
from checkvalve.core.errors import CheckvalveError, StoreError
from checkvalve.core.values import canonical
from checkvalve.store.base import FORMAT, Conflict, Entry, Expect, Put, Store
from checkvalve.store.signing import Signer

T = TypeVar("T")

_KEY_CHECK = "key-check"
_SALT_SIZE = 24
_NONCE = bytes(12)  # each value has a key of its own, so the nonce need not vary


def _keyed(key: bytes) -> Callable[[bytes], bytes]:
    """HMAC-SHA256. The key is set up once, as that takes longer than a short text does."""
    prepared = hmac.new(key, digestmod="sha256")

    def digest(text: bytes) -> bytes:
        mac = prepared.copy()
        mac.update(text)
        return mac.digest()

    return digest


class Vault:
    def __init__(self, secret: str) -> None:
        root = hashlib.scrypt(os.fsencode(secret), salt=b"checkvalve", n=2**13, r=8, p=1, dklen=96)
        self._sealing, self._naming = _keyed(root[:32]), _keyed(root[32:64])
        self._signing = self._sealing(b"the event log")
        self._check = hashlib.sha256(root[64:]).hexdigest().encode()

    def name(self, *parts: Any) -> str:
        """A digest that says nothing about a credential to one who lacks the key."""
        return self._naming(canonical(parts).encode()).hex()[:40]

    def seal(self, key: str, data: Any, body: bytes = b"") -> bytes:
        """Bound to the store key, so that one sealed value cannot stand in for another."""
        salt = os.urandom(_SALT_SIZE)
        plain = codec.encode(data) + b"\n" + body
        return bytes([FORMAT]) + salt + self._cipher(salt).encrypt(_NONCE, plain, key.encode())

    def open(self, key: str, sealed: bytes) -> tuple[Any, bytes]:
        salt, secret = sealed[1 : 1 + _SALT_SIZE], sealed[1 + _SALT_SIZE :]
        if sealed[:1] != bytes([FORMAT]):
            raise StoreError(f"{key} was written by a newer version of Checkvalve")
        try:
            plain = self._cipher(salt).decrypt(_NONCE, secret, key.encode())
        except InvalidTag:
            raise StoreError(f"{key} cannot be decrypted with this secret key") from None
        data, _, body = plain.partition(b"\n")
        return json.loads(data), body

    def put(self, key: str, value: Any, ttl: float | None = None, body: bytes = b"") -> Put:
        return Put(key, self.seal(key, value, body), ttl)

    def load(self, key: str, entry: Entry, kind: type[T]) -> T:
        return msgspec.convert(self.open(key, entry.value)[0], kind)

    def _cipher(self, salt: bytes) -> AESGCM:
        return AESGCM(self._sealing(salt))

    def signer(self) -> Signer:
        return Signer(self._signing)

    async def check_against(self, store: Store) -> None:
        """With another key, no earlier write would be recognised as a duplicate.

        From here on, the store signs what it logs with this key.
        """
        store.signer = self.signer()
        (entry,) = await store.read([_KEY_CHECK])
        if entry is None:
            try:
                await store.commit([Expect(_KEY_CHECK, None), Put(_KEY_CHECK, self._check)])
            except Conflict:
                await self.check_against(store)
        else:
            self._compare(store, entry)

    async def check_to_read(self, store: Store) -> None:
        if entry := (await store.read([_KEY_CHECK]))[0]:
            self._compare(store, entry)

    def _compare(self, store: Store, entry: Entry) -> None:
        if not hmac.compare_digest(entry.value, self._check):
            raise CheckvalveError(
                f"{store.name} was written with another secret key; set CHECKVALVE_SECRET_KEY "
                "to the first server's (its own variable, or secret.key in its CHECKVALVE_HOME)"
            )
