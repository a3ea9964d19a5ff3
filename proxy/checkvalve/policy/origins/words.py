"""Says where a value was seen. A name that came from the conversation is quoted unless plain."""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from checkvalve.core.origins import Origin, Place
from checkvalve.core.values import shown
from checkvalve.policy.origins.sources import counts
from checkvalve.policy.origins.tracing import WRAPPERS

_PLAIN = re.compile(r"[\w-]+", re.ASCII)
_TEXTS = {
    "user": "in the user's text",
    "system": "in the system's text",
    "relayed": "in text that a model or the client wrote in the user's place",
}


def where(origin: Origin) -> str:
    """Such as "only in the body of read_mail's result"."""
    if origin.gap == "conversation":
        return "in no conversation, as the call is linked to none that is known"
    if origin.gap == "value":
        return "not looked for, as it is empty or too long"
    if origin.came:
        proofs = (place for place in origin.places if counts(place, origin.sources))
        return next(map(_place, proofs), "in one of the sources")
    # What the model wrote matters only if it spoils a field, which then says so.
    found = [place for place in origin.places if place.by != "proposal"]
    places = list(dict.fromkeys(_place(place) for place in found if not _is_copy(place, found)))
    rest = {"many": ", and elsewhere", "dropped": "; part of the conversation was not kept"}
    if not places:
        return "nowhere before the model wrote it" + rest.get(origin.gap, "")
    return "only " * (not origin.gap) + ", and ".join(places) + rest.get(origin.gap, "")


def to_show(origins: Iterable[Origin]) -> list[Origin]:
    """Those with no source come first. A value that holds nothing has nothing to show."""
    return sorted((o for o in origins if o.value is not None or not o.came), key=lambda o: o.came)


def _is_copy(place: Place, others: list[Place]) -> bool:
    """A result in a wrapper is known both with it and without."""
    return place.path[:1] in [(name,) for name in WRAPPERS] and (
        replace(place, path=place.path[1:]) in others
    )


def _name(name: str) -> str:
    return name if _PLAIN.fullmatch(name) else shown(name, 200)


def _place(place: Place) -> str:
    if place.by != "result":
        return _TEXTS[place.by]
    result = f"{_name(place.tool)}'s result" if place.tool else "an unknown tool's result"
    field = ".".join(_name(step) for step in place.path if step is not None)
    what = f"the {field} of {result}" if field else result
    if place.is_part:
        return f"in {what}"
    return f"as {what}" + " (which may repeat what the model wrote)" * place.is_echo
