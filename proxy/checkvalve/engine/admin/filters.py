"""Which items a filter means. The queue, its history, the CLI and the console all come here.

An item and a filter each become a set of *terms*, such as `agent:support-bot` or `word:refund`.
The item matches if it has all of the filter's. So `cus_1` never finds `cus_12`.
"""

import re
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from urllib.parse import unquote

from checkvalve.core.errors import UsageError
from checkvalve.core.values import as_text
from checkvalve.engine.admin.items import leaves
from checkvalve.engine.admin.views import CallItem, Item, PastItem
from checkvalve.engine.state.runs import lineage

Terms = frozenset[str]

FIELDS = ("kind", "state", "agent", "run", "api", "action", "label", "arg", "reviewer", "decision")

_WORD = re.compile(r"\w+(?:[.@-]+\w+)*")
_PART = re.compile(r'(?:"[^"]*"|\S)+')  # of a search; quotes keep a value's spaces
_MOST_TERMS = 5000  # of one item, whose arguments may be megabytes


def _words(*texts: str | None) -> Iterator[str]:
    return (f"word:{word}" for text in texts for word in _WORD.findall((text or "").casefold()))


def wanted(given: Iterable[tuple[str, str]]) -> Terms:
    """From fields with their values, and from `search`, which has words and `FIELD:VALUE`.

    An empty value, as an unset shell variable gives, matches nothing.
    """
    terms: set[str] = set()
    for name, value in given:
        if name == "search":
            terms |= _searched(value)
        elif name in ("label", "arg") and "=" not in value:
            raise UsageError(f"{name} takes NAME=VALUE, such as customer=cus_1")
        else:
            terms.add(f"{name}:{value.casefold() if name == 'reviewer' else value}")
    return frozenset(terms)


def _searched(text: str) -> Terms:
    terms: set[str] = set()
    for part in _PART.findall(text):
        name, colon, value = part.replace('"', "").partition(":")
        terms.update(wanted([(name, value)]) if colon and name in FIELDS else _words(part))
    return frozenset(terms or ["word:"])


def terms_of(item: Item) -> Terms:
    """Of the item as it is shown, so a search cannot confirm a guess at a secret."""
    return frozenset(map(sys.intern, islice(_terms(item), _MOST_TERMS)))


def _terms(item: Item) -> Iterator[str]:
    fields = [("kind", item.kind), ("state", item.state), ("agent", item.agent)]
    fields += [("action", item.action), *(("run", run) for run in lineage(item.run or ""))]
    fields += [("label", f"{name}={value}") for name, value in item.labels.items()]
    if isinstance(item, CallItem):
        fields += [("api", item.api), ("action", item.action and f"{item.api}.{item.action}")]
        fields.append(("state", item.verdict))
        yield from _words(item.operation, item.method, unquote(item.url))
    if isinstance(item, PastItem):
        for decision in item.decisions:
            fields.append(("decision", decision.kind))
            fields += [("reviewer", name.casefold()) for name in decision.by.split(", ")]
            yield from _words(decision.note, decision.waiver)
        yield from _words(item.why)
    yield from (f"{name}:{value}" for name, value in fields if value)
    yield from _words(item.id, item.reason, *(value for _, value in fields))
    # The short ones first, so that a long text cannot crowd them out.
    given = leaves((isinstance(item, CallItem) and item.exact_args) or item.args)
    args = sorted(((name, as_text(value)) for name, value in given), key=lambda arg: len(arg[1]))
    for name, value in args:
        yield f"arg:{name}={value}"
        yield from _words(name, value)
