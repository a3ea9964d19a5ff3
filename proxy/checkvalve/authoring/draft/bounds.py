"""With no action a write is held. So a write that gets an action also gets a hold or a limit."""

from collections.abc import Iterator

from checkvalve.authoring.draft.model import Draft, Endpoint
from checkvalve.authoring.draft.naming import (
    PAYING_WORDS,
    is_plain_name,
    path_shape,
    singular,
    snake,
    words,
)
from checkvalve.authoring.draft.outline import Outline
from checkvalve.policy.routes import PARAMETER

_HOURLY = 60
_HOURLY_MESSAGES = 10
_HOURLY_IN_ALL = 200
_HOURLY_SEARCHES = 600
_ACCESS = frozenset(
    {"role", "permission", "privilege", "grant", "acl", "access", "admin", "collaborator", "member"}
    | {"membership", "invite", "invitation", "owner", "ownership", "share", "impersonate", "policy"}
    | {"key", "apikey", "token", "secret", "password", "credential", "hook", "webhook"}
    | {"rolebinding", "clusterrole", "clusterrolebinding", "serviceaccount"}
    | {"protection", "ruleset"}
)
# All that is below one of these is about access too, as /hooks/{id}/config is.
_ACCESS_ABOVE = {"role", "permission", "protection", "secret", "hook", "webhook", "token"}
_ACCESS_ABOVE |= {"membership"}
# Below a payment, these are what makes it happen.
_COMPLETING = {"confirm", "approve", "authorize", "finalize", "complete", "release", "reverse"}
_MONEY = PAYING_WORDS | {"credit", "payment", "charge", "capture", "withdrawal", "purchase", "buy"}
_MONEY |= {"deposit", "topup", "debit", "checkout", "transaction", "disbursement"}
_MONEY |= {"bank", "payee", "beneficiary"}  # where it goes
_SENDING = {"send", "email", "mail", "sms", "message", "notify", "broadcast", "call", "fax"}
_ACCESS_FIELDS = {"role", "permission", "privilege", "scope", "acl", "admin", "superuser", "owner"}
_ACCESS_FIELDS |= {"password", "visibility", "private", "public"}
_MONEY_FIELDS = {"amount", "price", "cent", "credit", "balance", "iban"}
# A GET of a path that ends so acts as the write to it does: it opens a shell, or is the verb.
_STREAMS = frozenset({"exec", "shell", "attach", "portforward", "proxy"})
_ACTING = frozenset(
    {*_STREAMS, "execute", "eval", "cancel", "revoke"}
    | {"terminate", "kill", "reset", "disable", "deactivate", "suspend", "shutdown", "flush"}
)


def treat_alike(endpoints: list[Endpoint]) -> None:
    """One operation under several methods is held under all of them, or under none."""
    by_path: dict[str, list[Endpoint]] = {}
    for endpoint in endpoints:
        if endpoint.is_http:
            by_path.setdefault(path_shape(endpoint.path), []).append(endpoint)
    for path, group in by_path.items():
        writes = [e for e in group if not e.is_read and e.method != "DELETE"]
        last = next((part for part in reversed(path.split("/")) if "{" not in part), "")
        is_acting = last in _ACTING and (last == "proxy" or path.endswith(last))
        is_acting &= any(write.method in ("POST", "GET") for write in writes)
        # After an upgrade nothing is checked, so it can do all that the write does.
        is_acting |= bool(writes) and any(endpoint.upgrades for endpoint in group)
        for endpoint in group:
            if is_acting:
                endpoint.is_read, endpoint.is_destructive = False, True
            if is_acting and last in _STREAMS and not endpoint.properties.keys() - endpoint.query:
                endpoint.schema = None  # clients repeat `command`, which is described as one text
            for write in writes:
                has_same_id = any(write.tags[:1]) and write.tags[:1] == endpoint.tags[:1]
                if has_same_id or {write.method, endpoint.method} == {"PUT", "PATCH"}:
                    endpoint.is_read = False
                    endpoint.is_destructive |= write.is_destructive


def bound_writes(draft: Draft) -> None:
    """For a description, which cannot say what amount or rate is usual."""
    for write in draft.endpoints:
        if write.is_read and write.method == "POST":  # in case it does write
            write.hourly = _HOURLY_SEARCHES
        if write.is_read or write.is_destructive:
            continue
        fields = dict(_weighty_fields(write.body))
        can_hide = write.is_opaque or write.takes_any_type  # no rule sees a field in YAML, say
        if reason := weighty_subject(write):
            write.hold = reason
        elif always := [name for name, is_always in fields.items() if is_always or can_hide]:
            write.hold = f"`{always[0]}` may give access or move money, so this needs a person."
        else:
            write.held_fields = list(fields)
            write.hourly = _HOURLY_MESSAGES if _subject(write) & _SENDING else _HOURLY
            draft.hourly = _HOURLY_IN_ALL


def weighty_subject(write: Endpoint) -> str:
    """Why its name alone calls for a person, if it does. A count of calls bounds neither kind."""
    subject = _subject(write)
    if subject & _ACCESS:
        return "This may give access, so it needs a person."
    if subject & _MONEY and not any(ceiling.field in write.required for ceiling in write.ceilings):
        return "This may move money, so it needs a person."
    return ""


def reaches_out(write: Endpoint) -> bool:
    """Deleting its record does not call a message or a payment back."""
    return bool(_subject(write) & (_SENDING | _MONEY))


def _subject(write: Endpoint) -> set[str]:
    """The words of a tool's name, or of a path's last fixed part and the weighty ones above."""
    parts = [part for part in PARAMETER.sub("", write.path).split("/") if words(part)]
    parts = [part for part in parts if part != ".json"]
    above = {singular(word) for part in parts[-3:-1] for word in words(part)[-1:]}
    last = {singular(word) for part in parts[-1:] for word in words(part)}
    completed = {singular(word) for part in parts[-2:-1] for word in words(part)} & _MONEY
    return last | (above & _ACCESS_ABOVE) | (completed if last & _COMPLETING else set())


def _weighty_fields(body: Outline, *, is_top: bool = True) -> Iterator[tuple[str, bool]]:
    """Each that gives access or names money, dotted, and whether every call has it."""
    if is_top:  # a body that is a list
        yield from ((name, True) for name, _ in _weighty_fields(body.items, is_top=False))
    for name, field in body.fields.items():
        if field.is_read_only or not is_plain_name(name):
            continue
        parts = [singular(word) for word in snake(name).removesuffix("_id").split("_")]
        # A required `owner`, as of a repository, says where the call goes.
        is_address = name == "owner" and name in body.required
        if not is_address and (parts[-1] in _ACCESS_FIELDS | _MONEY_FIELDS or parts[0] == "amount"):
            yield name, name in body.required
        elif is_top and any(_weighty_fields(field.items, is_top=False)):
            yield name, name in body.required  # a batch is held whole
        elif is_top:
            for inner, is_always in _weighty_fields(field, is_top=False):
                yield f"{name}.{inner}", is_always and name in body.required
