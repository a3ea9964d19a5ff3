"""Every name that stands for a secret."""

import re
from functools import lru_cache

# What says whose account a call is for. Identities, and so fingerprints, rest on these.
TOKEN_PARAMS = frozenset({"token", "access_token", "api_key", "apikey", "private_token"})
_CREDENTIAL_HEADER = re.compile(
    r".*(authorization|token|secret|(api|access|auth|subscription|app)[-_]?key)"
)
_NEW_FOR_EACH_REQUEST = re.compile(
    r".*(csrf|xsrf|idempoten|client-token|continuation|page|next|sync|lock|request|amz-security).*"
)

# A released version left out every header that the pattern above matches. Only these are certain.
_SURELY_NEW_FOR_EACH_REQUEST = re.compile(
    r".*(csrf|xsrf|idempoten|client-token|continuation|amz-security|websocket).*"
    r"|(.*[-_])?(next|(next|prev|previous)?page|sync|lock|request(-?verification)?)[-_]?token"
    r"|(.*[-_])?(request|dedupe?|deduplication|trace|correlation|cache)[-_]key"
)
_MAYBE_CREDENTIAL = re.compile(r"(.*[-_])?(key|auth|password|passcode|jwt|credentials?)")
_ACCOUNT_HEADER = re.compile(
    r"(.*[-_])?(account|tenant|organi[sz]ation|org|project|workspace|team)([-_]?id)?"
)
URL_SECRETS = ("key", "sig")  # anywhere else, these are ordinary names
# A name ends in the secret, or in a word that only says which form or copy of it this is. So
# `SecretString` is one, and `SecretId` and `max_tokens` are not.
_SECRET = re.compile(
    r"(token|(access|refresh|api|auth|session)tokens|(authorization|cookie|password|passwd"
    r"|passphrase|secret|signature|credential|assertion|jwt|codeverifier|cards?[0-9]*number"
    r"|(api|access|private|secret|subscription|auth|app|signing|encryption|master)key)s?)"
    r"(confirm|confirmation|again|repeat|new|old|current|string|binary|value|data|text|hash"
    r"|base64|b64|hex|json|pem|plain|raw){0,2}[0-9]?$|^(auth|xauth|tokens|cv[cv]2?|t?otp|bearer)$"
)


def bare(name: str) -> str:
    """Without case and punctuation, so that `X-Api-Key` and `apiKey` are one."""
    return re.sub(r"[\W_]", "", name.lower())


def is_secret(bare_name: str) -> bool:
    return bool(_SECRET.search(bare_name[-60:]))


@lru_cache(maxsize=4096)
def is_secret_below(parent: str, name: str) -> bool:
    """For the names that are secrets in one place only."""
    if parent == "headers":
        return bare(name).endswith("key") and "idempotency" not in bare(name)
    return name.lower() == "number" and bare(parent).endswith(("card", "cards"))


@lru_cache(maxsize=1024)
def is_credential_header(name: str) -> bool:
    name = name.lower()
    return bool(_CREDENTIAL_HEADER.fullmatch(name)) and not _NEW_FOR_EACH_REQUEST.fullmatch(name)


@lru_cache(maxsize=1024)
def may_be_credential(name: str) -> bool:
    """For a header or a parameter. When in doubt it is one, so that accounts stay apart."""
    name = name.lower()
    looks_so = _CREDENTIAL_HEADER.fullmatch(name) or _MAYBE_CREDENTIAL.fullmatch(name)
    return bool(looks_so) and not _SURELY_NEW_FOR_EACH_REQUEST.fullmatch(name)


@lru_cache(maxsize=1024)
def picks_account(header: str) -> bool:
    """Such as `Stripe-Account`, which chooses among the accounts that one credential reaches."""
    return bool(_ACCOUNT_HEADER.fullmatch(header.lower()))
