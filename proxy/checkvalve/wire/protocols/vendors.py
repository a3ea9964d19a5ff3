"""Plain HTTP calls to APIs whose clients or servers give a status an unusual meaning."""

from typing import Any

from checkvalve.core.address import Segments
from checkvalve.core.http import Bounds, Reply
from checkvalve.core.lifecycle import State
from checkvalve.core.verdicts import Refusal
from checkvalve.wire.protocols.base import PLAIN, Message, Proof, json_reply


def slack_error(refusal: Refusal, text: str) -> dict[str, Any]:
    # Slack has only a short code in `error`, so that is all that most tools pass on to the model.
    return {"ok": False, "error": text, "code": refusal.verdict}


class SlackMethod(Message):
    """Slack's errors are 200s. Its Node client retries any other status for half an hour."""

    def refusal(self, refusal: Refusal, text: str) -> Reply:
        reply = json_reply(slack_error(refusal, text))
        reply.headers["Cache-Control"] = "no-store"
        return reply


class GitHubCall(Message):
    """GitHub redirects a call to something that has moved, and does nothing else with it."""

    def proof(self, head: Reply, whole: Reply | None, bounds: Bounds) -> Proof:
        is_moved = head.status == 301
        return Proof(State.FAILED) if is_moved else super().proof(head, whole, bounds)


def detect(dialect: str, segments: Segments | None) -> Message:
    # Only a method such as `chat.postMessage`: a webhook's client takes any 200 for success.
    if dialect == "slack" and segments and len(segments) == 1 and "." in segments[0]:
        return SlackMethod()
    return GitHubCall() if dialect == "github" else PLAIN
