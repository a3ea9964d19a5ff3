"""Sends a reviewer's decision, and puts what came of it into words."""

from checkvalve.admin_client import AdminClient
from checkvalve.cli.options import operator
from checkvalve.cli.queue.items import Item


def decide(client: AdminClient, call_id: str, verb: str, **body: str) -> Item:
    item: Item = client.post(
        "queue", call_id, verb, body={**body, "reviewer": operator()}, timeout=None
    )
    return item


def asked_for(item: Item) -> str:
    """Such as `refund ch_1 500`."""
    what = item["action"] or item["operation"] or item["method"]
    return " ".join(filter(None, [what, item["subject"], item["amount"]]))


def in_short(item: Item) -> str:
    """Who asks for what, for a confirmation."""
    return f"{asked_for(item)} by {item['agent']}"


def decision_lines(item: Item) -> list[str]:
    return [
        " ".join(
            filter(None, [made["kind"], made["by"] and f"by {made['by']}", made.get("waiver")])
        )
        + (f": {made['note']}" if made["note"] else "")
        for made in item["decisions"]
    ]


def awaits_others(item: Item) -> bool:
    return bool(item["state"] == "held" and item["approvers"])


def awaits_retry(item: Item) -> bool:
    return bool(item["state"] == "approved" and item["release"] == "retry")


def outcome(item: Item) -> str:
    reason = item["reason"]
    if said := item.get("upstream_error"):
        reason += f" It said: {said}"
    if awaits_others(item):
        approvers = ", ".join(item["approvers"])
        return f"approved by {approvers}. Not sent yet: it still needs {item['needs']}."
    if item["state"] == "denied":
        return "denied, and not sent."
    if awaits_retry(item):
        return "approved. It is sent when the agent next makes the same call."
    if item["verdict"] == "unverified":
        return f"sent, and unverified. {reason}"
    if item["state"] == "applied":
        return f"sent and applied; {item['api']} answered {item['status']}."
    if item["verdict"]:
        return f"not sent: {item['verdict']}. {reason}"
    return {
        "failed": f"sent, and failed. {reason}",
        "unknown": f"sent, and its outcome is unknown. {reason} It stays in the queue.",
        "held": f"not sent: held again. {reason}",
        "approved": f"approved, but not sent yet. {reason} It is sent once that is over.",
    }.get(item["state"], f"{item['state']}. {reason}")
