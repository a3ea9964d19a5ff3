"""Whose call a request is, and what makes two calls equal. Stored calls are found by these.

A call's identity is its credential, or the account if the token was issued through Checkvalve. What
a JWT claims is kept apart from that, as anyone can write one: see `accounts.lookalikes`.
"""

from collections.abc import Mapping
from typing import Any

from checkvalve.core.address import plain_segments
from checkvalve.core.call import Caller
from checkvalve.core.errors import StoreError
from checkvalve.core.http import Headers
from checkvalve.core.ids import digest
from checkvalve.engine.context import Context
from checkvalve.engine.stages import Matched, Names
from checkvalve.engine.state.accounts import Account
from checkvalve.masking.names import TOKEN_PARAMS
from checkvalve.policy.model import Api
from checkvalve.wire import credentials
from checkvalve.wire.credentials import bare_token
from checkvalve.wire.payload import Payload
from checkvalve.wire.protocols.oauth import claimed_account

_MOST_TOKENS = 8


async def identify(
    ctx: Context, api: Api | None, headers: Headers, payload: Payload, caller: Caller
) -> tuple[str, str, Account, StoreError | None]:
    """The identity, the run and the account; and the outage, if one kept them from being sure."""
    name, outage = ctx.vault.name, None
    is_injected = bool(api and api.inject)
    given = [] if is_injected else credentials.credential(headers, [*payload.query, *payload.form])
    further = [] if is_injected else credentials.further_credentials(headers)
    secrets = [str(value) for kind, value in [*given, *further] if kind != "cookie"]
    tokens = {bare_token(secret) for secret in secrets[:_MOST_TOKENS]}
    parts: Any
    released: Any
    if api and api.identity:
        scope = {**payload.inputs(api.identity_reads), "path": {}}
        released = parts = [expression.value(scope) for expression in api.identity]
        if all(part is None for part in parts):
            raise api.identity[0].failure("an identity cannot be null")
        chosen, is_narrower = _replaced(parts, dict.fromkeys(tokens, "")), False
    else:
        released = given or caller.agent
        chosen = [] if is_injected else credentials.account_headers(headers)
        parts = [(kind, _as_bearer(value)) for kind, value in given] or caller.agent
        if is_narrower := bool(further or chosen):
            parts = [parts, further, chosen]
    try:
        issued = await ctx.accounts.of(tokens)
    except StoreError as error:
        issued, outage = {}, error
    claims = {token: found for token in tokens if (found := claimed_account(token))}
    as_released = name(released)
    known = _replaced(parts, issued) if issued else parts
    identity = as_released if known == released else name(known)
    is_issued = known != parts
    in_params = bool(given) and given[0][0].lower() in TOKEN_PARAMS and given[0][0] not in headers
    claimed = _replaced(parts, claims) if claims else parts
    run = await ctx.runs.name(caller, identity if is_issued else as_released)
    account = Account(
        as_released,
        is_narrower,
        is_issued,
        name(claimed) if claimed != parts else identity if is_issued and in_params else "",
        name(chosen) if chosen else "",
        in_params,
        await ctx.runs.name(caller, ""),
        name(*tokens) if is_issued and len(tokens) == 1 else "",
    )
    return identity, run, account, outage


def _as_bearer(value: Any) -> Any:
    is_token = isinstance(value, str) and value.startswith("token ")
    return f"bearer {bare_token(value)}" if is_token else value


def _replaced(parts: Any, accounts: Mapping[str, Any]) -> Any:
    """With each of these tokens' accounts in its place."""
    if isinstance(parts, list | tuple):
        return type(parts)(_replaced(part, accounts) for part in parts)
    if isinstance(parts, str) and (token := bare_token(parts)) in accounts:
        return {"account": accounts[token]}
    return parts


def fingerprints(matched: Matched) -> tuple[str, Names]:
    call, payload, message = matched.call, matched.payload, matched.message
    account, dedupe = matched.account, matched.action.dedupe
    ignore = dedupe.ignore if dedupe else ()
    methods = sorted({call.request.method, *payload.method_overrides()})
    where = [matched.base.site, methods, plain_segments(call.request.path)]
    if matched.api.is_model and matched.action.repeatable and call.link and call.link.fit:
        # The same words mean something else in another conversation, which no approval covers.
        where.append(call.link.fit.believer)
    meaning = message.meaning(payload, ignore)
    own = digest(call.identity, *where, meaning)
    if not matched.is_write:
        return own, Names()
    before, released = message.released_meaning(payload, ignore), ""
    if before is not None or account.released != call.identity:
        released = digest(account.released, *where, meaning if before is None else before)
    first_round = digest(call.identity, *where, before) if message.is_later_round else ""
    if account.in_params:
        meaning = message.meaning(payload, [*ignore, *TOKEN_PARAMS])
    is_shared = account.is_narrower or message.is_later_round
    return own, Names(released, is_shared, first_round, digest(account.chosen, *where, meaning))
