"""Compares what was just fetched with what the run, or the reviewer, last saw."""

from typing import Any

from checkvalve.core.values import as_text, canonical, rough_duration, shown
from checkvalve.core.verdicts import Facts, Ref
from checkvalve.masking.masker import Masker
from checkvalve.policy.model import Policy, Resource
from checkvalve.policy.routes import PROTOCOLS

Watched = dict[str, Any] | None


def changes(resource: Resource, before: Watched, now: Watched, masker: Masker) -> list[str]:
    """Each difference in words. Only the fields that `before` has can differ."""
    if not resource.watch or (before is None and now is None):
        return []
    if before is None or now is None:
        return ["it exists now" if before is None else "it no longer exists"]
    old, new = masker.mask(before), masker.mask(now)
    return [
        f"{name} was {shown(old[name])} and is now {shown(new.get(name))}"
        for name in resource.watch
        if name in before and canonical(before[name]) != canonical(now.get(name))
    ]


def why_stale(policy: Policy, facts: Facts) -> str:
    """Empty if nothing is stale."""
    sentences = []
    for ref, value in facts.fetched.items():
        if problem := _problem(policy, facts, ref, value):
            read = _describe_read(policy.resource(ref), ref)
            sentences.append(f"{ref} {problem}. Read it with {read}.")
    return " ".join(sentences)


def _problem(policy: Policy, facts: Facts, ref: Ref, value: Any) -> str:
    resource, masker = policy.resource(ref), policy.apis[ref.api].masker
    now = resource.watched(value)
    belief = facts.beliefs.get(ref)
    if ref in facts.when_held and (found := changes(resource, facts.when_held[ref], now, masker)):
        return f"changed while this call was held: {'; '.join(found)}"
    if belief and (found := changes(resource, belief.watched, now, masker)):
        if belief.is_borrowed:
            return "differs from what this run read under another credential"
        return f"changed since you read it: {'; '.join(found)}"
    if resource.must_read is not None:
        if belief is None:
            return "must be read before it is written to"
        if facts.now - belief.read_at > resource.must_read:
            return f"was last read {rough_duration(facts.now - belief.read_at)} ago, too long"
    return ""


def _describe_read(resource: Resource, ref: Ref) -> str:
    read = resource.read.fill(ref)
    if read.method in PROTOCOLS:
        kind = "tool" if read.method == "mcp" else "query"
        return f"the {kind} {read.path} {shown(read.query)}"
    query = "&".join(f"{name}={as_text(value)}" for name, value in read.query.items())
    body = read.json if read.json is not None else read.form
    return f"{read.method} {read.path}{query and '?' + query}" + (f" {shown(body)}" if body else "")


def as_replied(resource: Resource, value: Any, reply: Any, *, is_it: bool = False) -> Any:
    """A resource that was read after a write, with the fields that the write's own reply shows.

    Someone else may have written in between. The reply counts as the resource if it has the same
    fields and id, or if `is_it` says so: a bare `{"status": "ok"}` must not.
    """
    if not (isinstance(value, dict) and isinstance(reply, dict) and value.keys() == reply.keys()):
        return value
    if value.get("id") != reply.get("id") or not (is_it or value.get("id") is not None):
        return value
    watched = {name.partition(".")[0] for name in resource.watch}
    return value | {
        name: item
        for name, item in reply.items()
        # Replies and reads often differ in how much they say of nested things.
        if type(value[name]) is type(item)
        and (name in watched or not isinstance(item, dict | list))
    }
