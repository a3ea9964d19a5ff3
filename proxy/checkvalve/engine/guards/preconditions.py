"""`precondition: etag`: the write carries If-Match, which closes the gap after the re-fetch."""

from checkvalve.core.address import plain_segments
from checkvalve.core.verdicts import Ref, Refusal, Verdict
from checkvalve.engine.stages import Guard, Judged


def etag_for(judged: Judged) -> str | None:
    """None if no header is to be added. Raises a Refusal if the resource has no ETag."""
    resources, facts = judged.api.resources, judged.facts
    guarded = [
        ref
        for ref, value in facts.fetched.items()
        if ref.api == judged.api.name and resources[ref.resource].precondition and value is not None
    ]
    if not guarded or "If-Match" in judged.call.request.headers:
        return None

    def closeness(ref: Ref) -> int:
        path = plain_segments(resources[ref.resource].read.fill(ref).path)
        return len(path) if plain_segments(judged.call.path)[: len(path)] == path else 0

    # Of several, the header can only be about the one whose own path the call writes to.
    ref = max(guarded, key=closeness)
    if facts.etags.get(ref) == "":
        raise Refusal(Verdict.BLOCKED, f"The policy needs an ETag of {ref}, and it has none.")
    return facts.etags.get(ref)


def _check(judged: Judged) -> None:
    etag_for(judged)


GUARD = Guard(lambda policy, api, action, effect: action.state and effect == "write", check=_check)
