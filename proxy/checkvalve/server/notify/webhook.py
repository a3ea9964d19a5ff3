"""A notification as a request: signed as Standard Webhooks says, or shaped for Slack."""

import base64
import hmac
import json
import os
import time
from datetime import UTC, datetime
from typing import Any, NamedTuple

from msgspec import Struct
from yarl import URL

from checkvalve.core.codec import plain
from checkvalve.core.errors import UsageError
from checkvalve.core.http import Headers, Request
from checkvalve.core.values import printable
from checkvalve.home import Home
from checkvalve.store.vault import Vault

SECRET_VARIABLE = "CHECKVALVE_NOTIFY_SECRET"

_PREFIX = "whsec_"
_SHORTEST_KEY = 16
_SLACK_HOSTS = ("hooks.slack.com", "hooks.slack-gov.com")
_LONGEST_FIELD = 500  # escaped, it still fits the 3,000 characters of a section
_HEADLINES = {
    "item.new": "{id} is held for review",
    "item.expiring": "{id} is still held, and expires soon",
    "item.unknown": "the outcome of {id} is not known",
    "item.overdue": "{id} is past its deadline",
    "item.applied": "{id} took effect",
    "item.failed": "{id} had no effect",
    "item.denied": "{id} was denied",
    "item.stale": "{id} was approved, but was stale and not sent",
    "item.expired": "{id} expired, and was not sent",
}


class Outcome(Struct):
    """How an item ended."""

    state: str
    verdict: str | None
    status: int | None
    reviewer: str | None
    note: str | None
    upstream_error: str | None


class NoticeItem(Struct, kw_only=True):
    """The part of a queue's item that a receiver gets."""

    id: str
    kind: str
    api: str | None = None
    action: str | None
    operation: str | None = None
    agent: str | None
    run: str | None
    method: str | None = None
    url: str | None = None
    reason: str
    args: dict[str, Any]
    created_at: float
    expires_at: float | None = None
    exact_args: Any = None
    labels: dict[str, str] = {}
    outcome: Outcome | None = None
    link: str | None = None  # to the item in the console


class Notice(NamedTuple):
    id: str  # the same for each attempt
    type: str
    item: NoticeItem


def signing_key(home: Home, vault: Vault) -> bytes:
    """Replicas derive the same one. It is left in the home folder, for the receiver's operator."""
    if not (secret := os.environ.get(SECRET_VARIABLE, "").strip()):
        key = bytes.fromhex(vault.name("webhook", "key", 1) + vault.name("webhook", "key", 2))
    else:
        key = _given_key(secret)
    if not secret.startswith(_PREFIX):  # the only form that the standard's libraries take
        home.write(home.path / "notify.secret", _PREFIX.encode() + base64.b64encode(key) + b"\n")
    return key


def _given_key(secret: str) -> bytes:
    key = os.fsencode(secret)
    if secret.startswith(_PREFIX):
        try:
            key = base64.b64decode(secret.removeprefix(_PREFIX) + "==")
        except ValueError:
            raise UsageError(f"{SECRET_VARIABLE} must be base64 after {_PREFIX}") from None
    if len(key) < _SHORTEST_KEY:
        raise UsageError(f"{SECRET_VARIABLE} must hold at least {_SHORTEST_KEY} bytes")
    return key


class Webhook:
    def __init__(self, url: str, key: bytes) -> None:
        self._url = URL(url.removeprefix("slack+")).with_fragment(None)
        self._is_slack = url.startswith("slack+") or self._url.host in _SLACK_HOSTS
        self._key = key

    def request(self, notice: Notice) -> Request:
        body = json.dumps(_for_slack(notice) if self._is_slack else _plain(notice)).encode()
        now = str(int(time.time()))
        signature = hmac.digest(self._key, f"{notice.id}.{now}.".encode() + body, "sha256")
        headers = {
            "Content-Type": "application/json",
            "Content-Length": str(len(body)),
            "User-Agent": "Checkvalve",
            "webhook-id": notice.id,
            "webhook-timestamp": now,
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }
        if self._url.user is not None:
            login = f"{self._url.user}:{self._url.password or ''}".encode()
            headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
        origin = str(self._url.origin())
        return Request("POST", origin, self._url.raw_path_qs, Headers(headers), body)


def _headline(notice: Notice) -> str:
    """Receivers read this as markup, so it holds no word of an agent's or an upstream's."""
    return "Checkvalve: " + _HEADLINES[notice.type].format(id=notice.item.id)


def _plain(notice: Notice) -> dict[str, Any]:
    now = datetime.now(UTC).isoformat(timespec="seconds")
    return {
        "type": notice.type,
        "timestamp": now,
        "text": _headline(notice),
        "data": plain(notice.item),
    }


def _for_slack(notice: Notice) -> dict[str, Any]:
    item, end = notice.item, notice.item.outcome
    what = item.action or item.operation or f"{item.method} {item.url}"
    lines = [
        f"Call: {what}" if item.kind != "deadline" else "",
        f"Agent: {item.agent}, in run {item.run}" if item.agent else "",
        f"Reason: {item.reason}" if item.reason else "",
        f"Arguments: {json.dumps(item.exact_args or item.args, ensure_ascii=False)}"
        if item.args
        else "",
        f"Labels: {json.dumps(item.labels, ensure_ascii=False)}" if item.labels else "",
        f"Decided by {end.reviewer}. {end.note or ''}" if end and end.reviewer else "",
        f"Next: checkvalve {'trace' if end else 'queue show'} {item.id}",
    ]
    blocks = [_section(line) for line in [_headline(notice), *lines] if line]
    if item.link:
        label = {"type": "plain_text", "text": "Open"}
        blocks[0]["accessory"] = {"type": "button", "text": label, "url": item.link}
    return {
        "text": _headline(notice),
        "blocks": blocks,
        "unfurl_links": False,
        "unfurl_media": False,
    }


def _section(text: str) -> dict[str, Any]:
    text = printable(text)
    if len(text) > _LONGEST_FIELD:
        text = text[:_LONGEST_FIELD] + "…"
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return {"type": "section", "text": {"type": "plain_text", "text": text, "emoji": False}}
