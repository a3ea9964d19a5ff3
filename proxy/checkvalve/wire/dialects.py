"""Puts a refusal into the error shape that the API's own SDK understands."""

from collections.abc import Callable
from typing import Any

from checkvalve.core.http import Headers, Reply
from checkvalve.core.values import compact
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.wire.protocols.base import PLAIN, Message
from checkvalve.wire.protocols.vendors import slack_error

_NOT_SENT = "This call was not sent"
# Whether the call ran, and what the agent can do next. Never how to approve it.
WORDING = {
    Verdict.BLOCKED: (
        f"{_NOT_SENT}: the policy forbids it",
        "Do not retry it unless that changes.",
    ),
    Verdict.DENIED: (f"{_NOT_SENT}: a reviewer denied it", "Do not try another way to do it."),
    Verdict.FROZEN: (f"{_NOT_SENT}: calls are stopped", "Stop, and report this to a person."),
    Verdict.INVALID: (f"{_NOT_SENT}: it is invalid", "Correct it, then send it again."),
    Verdict.MISMATCH: (
        f"{_NOT_SENT}: it conflicts with an earlier one",
        "Check what the earlier call did before you go on.",
    ),
    Verdict.STALE: (
        f"{_NOT_SENT}: it rests on stale state",
        "Then decide whether the call is still right.",
    ),
    Verdict.HELD: (
        "This call has not run: it is held for review",
        "Do not change it or work around it. Send the same call later to get its result.",
    ),
    Verdict.UNAVAILABLE: (f"{_NOT_SENT}: a service is unavailable", "Try again shortly."),
    Verdict.UNKNOWN: (
        "This call was sent, and it is not known whether it took effect",
        "Do not do it another way. Send the same call later to get its result.",
    ),
    Verdict.UNVERIFIED: ("This call ran", "Do not send it again; read the current state instead."),
}


def message(refusal: Refusal, call_id: str) -> str:
    what, next_step = WORDING[refusal.verdict]
    if refusal.status == 401:
        what, next_step = f"{_NOT_SENT}: its credential was refused", "Renew it, and try again."
    reason = refusal.reason.strip()
    if not reason.endswith((".", "!", "?")):
        reason += "."
    return f"{what}. {reason} {next_step} (Checkvalve: {refusal.verdict}, call {call_id})"


def _generic(refusal: Refusal, text: str, headers: Headers) -> dict[str, Any]:
    error = {"type": "checkvalve_error", "code": refusal.verdict, "message": text}
    return {"ok": False, "message": text, "error": error}


def _stripe(refusal: Refusal, text: str, headers: Headers) -> dict[str, Any]:
    passing = refusal.status >= 500
    headers["Stripe-Should-Retry"] = "true" if passing else "false"
    kind = "api_error" if passing else "invalid_request_error"
    return {"error": {"type": kind, "code": refusal.verdict, "message": text}}


def _github(refusal: Refusal, text: str, headers: Headers) -> dict[str, Any]:
    detail = {"resource": "Checkvalve", "code": refusal.verdict}
    return {"message": text, "errors": [detail], "status": str(refusal.status)}


def _openai(refusal: Refusal, text: str, headers: Headers) -> dict[str, Any]:
    """With the outer `type`, this is Anthropic's shape too."""
    passing = refusal.status >= 500
    headers["X-Should-Retry"] = "true" if passing else "false"
    kind = "api_error" if passing else "invalid_request_error"
    error = {"type": kind, "code": refusal.verdict, "message": text, "param": None}
    return {"type": "error", "error": error}


def _aws(refusal: Refusal, text: str, headers: Headers) -> dict[str, Any]:
    """For a call that was refused before its service was known."""
    return {**_generic(refusal, text, headers), "__type": f"Checkvalve{refusal.verdict.title()}"}


_DIALECTS: dict[str, Callable[[Refusal, str, Headers], dict[str, Any]]] = {
    "generic": _generic,
    "stripe": _stripe,
    "github": _github,
    "slack": lambda refusal, text, _: slack_error(refusal, text),
    "openai": _openai,
    "aws": _aws,
}


def render(
    refusal: Refusal, call_id: str, dialect: str = "generic", asked: Message = PLAIN
) -> Reply:
    """A protocol's own shape comes before the API's."""
    text = message(refusal, call_id)
    if not (reply := asked.refusal(refusal, text)):
        headers = Headers({"Content-Type": "application/json", "Cache-Control": "no-store"})
        body = _DIALECTS[dialect](refusal, text, headers)
        reply = Reply(refusal.status, headers, compact(body).encode())
    reply.headers.update(refusal.headers)
    return reply
