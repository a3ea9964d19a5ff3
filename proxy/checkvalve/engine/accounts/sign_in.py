"""Notes what the upstream says of credentials: which it issues for whom, and which it accepts."""

from typing import Any
from urllib.parse import urlsplit

from checkvalve.core.address import plain_segments
from checkvalve.core.errors import StoreError
from checkvalve.core.lifecycle import State
from checkvalve.core.values import compact
from checkvalve.engine.context import Context
from checkvalve.engine.stages import Committed, Guard, Matched, Result
from checkvalve.engine.state import keys
from checkvalve.store.base import Op, Put
from checkvalve.wire.credentials import bare_token, credential
from checkvalve.wire.protocols import oauth

_MOST_NOTED = 10_000


class _Noted(dict[str, float]):
    """When this process last stored each credential as accepted."""


def accepted_key(matched: Matched) -> str:
    """With its claims, as an exchange may put a forged token into a good one's account."""
    return keys.accepted(f"{matched.api.name}:{matched.call.identity}:{matched.account.claimed}")


def vouched_key(token_name: str, api: str = "") -> str:
    """This API has issued the token. With no API, the issuer that the token names has."""
    return keys.accepted(f"issued:{api}:{token_name}")


def is_exchange(sent: Matched) -> bool:
    request = sent.call.request
    return oauth.mints_app_token(request) or bool(oauth.token_request(request, sent.payload))


async def _account(ctx: Context, sent: Committed, access: str) -> tuple[str, str]:
    """That of the new access token, and that of the refresh token."""
    request, name = sent.call.request, ctx.vault.name
    where, fields = plain_segments(request.path), oauth.token_request(request, sent.payload)
    if not fields:
        return name(sent.base.site, where), ""
    asked: dict[str, Any] = {
        field: oauth.lasting_claims(value) or value
        for field, value in fields.items()
        if field not in oauth.OF_ONE_REQUEST
    }
    if isinstance(refresh := fields.get("refresh_token"), str):
        known = await ctx.accounts.of([refresh], sent.base.site)
        root = known.get(refresh) or name(sent.base.site, refresh)
        # The path, a header or a field of the provider's own may switch to another tenant.
        own = {field: value for field, value in asked.items() if field not in oauth.OF_THE_CLIENT}
        return name(root, where, sent.account.chosen, own), root
    if fields.keys() & {"code", "device_code"}:  # a person has signed in, and nothing says who
        root = name(sent.base.site, access)
        return name(root, where, sent.account.chosen, {}), root
    client = [bare_token(value) for _, value in credential(request.headers, [])]
    client_claims = [oauth.lasting_claims(token) or token for token in client]
    scope = sorted(str(fields.get("scope", "")).split())  # it may pick a tenant
    root = name(sent.base.site, where, asked, client_claims, scope)
    return name(root, where, sent.account.chosen, {}), root


def _is_echo(sent: Committed, access: str) -> bool:
    """A reply that only repeats the request's token has issued nothing."""
    return access in compact(sent.payload.inputs(("query", "headers")))


def _vouch(ctx: Context, sent: Committed, access: str) -> list[Op]:
    """One guarded host must not vouch for a token that claims an account at another."""
    issuer, here = oauth.lasting_claims(access).get("iss"), urlsplit(str(sent.base))
    is_issuer = f"{issuer}/".startswith(f"{here.scheme}://{here.netloc}/")
    return [
        Put(vouched_key(ctx.vault.name(access), "" if is_issuer else sent.api.name), b"", ctx.keep)
    ]


async def _links(ctx: Context, sent: Committed, access: str, refresh: str) -> list[Op]:
    try:
        account, root = await _account(ctx, sent, access)
    except StoreError:  # the token then stands for itself, like any other
        return []
    links = []
    if not _is_echo(sent, access):
        links += [ctx.accounts.link(access, account, ctx.keep), *_vouch(ctx, sent, access)]
    if refresh and root:
        links.append(ctx.accounts.link(refresh, root, ctx.keep, sent.base.site))
    return links


async def _settle(ctx: Context, sent: Committed, result: Result) -> None:
    if result.reply and is_exchange(sent):
        access, refresh = oauth.issued(result.reply, ctx.bounds)
        result.if_applied += await _links(ctx, sent, access, refresh) if access else []
        return
    # Any other request may go to a public path, which answers whatever token it is given.
    has_read = any(belief.watched is not None for belief in result.seen.values())
    if has_read or (sent.is_write and sent.is_tracked and result.state is State.APPLIED):
        noted, key, now = ctx.local(_Noted), accepted_key(sent), sent.call.time
        if key not in noted or now - noted[key] > ctx.keep / 2:  # renewed before it expires
            if len(noted) >= _MOST_NOTED:
                noted.clear()
            noted[key] = now
            result.ops.append(Put(key, b"", ctx.keep))


GUARD = Guard(lambda *_: True, settle=_settle, outlasts_shadow=True)
