"""Whose a belief is: the store keys that a call writes its beliefs to, and looks for them under."""

from checkvalve.core.ids import digest
from checkvalve.core.links import Link
from checkvalve.core.verdicts import Ref
from checkvalve.engine.stages import Matched
from checkvalve.engine.state import keys


def _key(matched: Matched, ref: Ref, identity: str | None, run: str = "") -> str:
    """With no identity, the key for other APIs' calls, which do not carry this one's credential."""
    call, account = matched.call, identity and [identity, matched.base.site]
    run = run or (call.link.fit.believer if call.link and call.link.fit else call.run)
    return keys.belief(digest(run, call.agent, account, ref.api, ref.resource, ref.params))


def shared(matched: Matched, link: Link, ref: Ref) -> str:
    call = matched.call
    whose = "shared", link.callers_run, call.agent, call.identity, matched.base.site
    return keys.callers_belief(digest(*whose, ref.api, ref.resource, ref.params))


def _callers_key(matched: Matched, ref: Ref, claimed: str = "") -> str:
    """For whichever credential the run has, or for whichever token that claims this account."""
    call, account = matched.call, matched.account
    whose = account.run or call.run, call.agent, account.chosen, claimed, matched.base.site
    return keys.callers_belief(digest(*whose, ref.api, ref.resource, ref.params))


def _own_keys(matched: Matched, ref: Ref) -> list[str]:
    if ref.api != matched.call.api:
        return [_key(matched, ref, None)]
    claimed = filter(None, [matched.account.claimed])
    return [
        _key(matched, ref, matched.call.identity),
        *(_callers_key(matched, ref, name) for name in claimed),
    ]


def written(matched: Matched, ref: Ref) -> list[str]:
    """Every key under which what this call sees is kept."""
    link = matched.call.link
    names = [shared(matched, link, ref)] if link else []
    return names if link and link.is_ambiguous else names + of_run(matched, ref)


def of_run(matched: Matched, ref: Ref) -> list[str]:
    names = _own_keys(matched, ref)
    if ref.api == matched.call.api:
        names.append(_callers_key(matched, ref))
        names += [_key(matched, ref, None)] if len(matched.policy.apis) > 1 else []
    return names


def consulted(matched: Matched, ref: Ref) -> tuple[list[str], list[str], list[str]]:
    """The keys of the account's own belief, of one that may be its own, and of those to borrow."""
    account, own, borrowed = matched.account, _own_keys(matched, ref), list[str]()
    if ref.api == matched.call.api:
        if account.released not in ("", matched.call.identity):
            (borrowed if account.is_narrower else own).append(_key(matched, ref, account.released))
        borrowed.append(_callers_key(matched, ref))
    unlinked = []
    if (link := matched.call.link) and link.fit:  # a read that was not linked may have been its
        identity = matched.call.identity if ref.api == matched.call.api else None
        unlinked.append(_key(matched, ref, identity, link.callers_run))
    elif link:
        own.append(shared(matched, link, ref))
    # Another account's read must not satisfy `must_read`, which then stops the write anyway.
    return own, unlinked, borrowed if matched.policy.resource(ref).must_read is None else []
