"""For an exported test: the least conversation in which a call's values have the same sources."""

from collections.abc import Iterator
from typing import Any

from checkvalve.core.origins import Origin, Place
from checkvalve.policy.model import Api, Policy
from checkvalve.policy.origins.sources import counts


def conversation(policy: Policy, api: Api, origins: list[Origin]) -> Iterator[dict[str, Any]]:
    """The log has none of the real text."""
    if not origins or origins[0].gap == "conversation":
        return
    proofs: dict[tuple[Place, Any], None] = {}
    for origin in origins:
        if place := next((p for p in origin.places if counts(p, origin.sources)), None):
            proofs[place, origin.value] = None
    said = {by: " ".join(str(v) for p, v in proofs if p.by == by) for by in ("system", "user")}
    yield from [{"system": said["system"]}] if said["system"] else []
    yield {"user": said["user"] or "…"}
    for place, value in (proof for proof in proofs if proof[0].by == "result"):
        body = value
        for name in reversed(place.path):
            body = [body] if name is None else {name: body}
        own = {"call": f"tool {place.tool}"}
        by_http = {"call": f"{api.name} GET /result", "tool": place.tool}
        yield {**(own if policy.tool_apis else by_http), "reply": {"$body": body}}
