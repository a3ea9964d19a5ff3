"""Pairs the reads that fetch one thing with the writes that change it."""

import re
from collections.abc import Iterator
from typing import Any

from checkvalve.authoring.draft.model import (
    Draft,
    Endpoint,
    Resource,
    identifier,
    is_plain_name,
    is_plural,
    selector,
    singular,
    unused,
    words,
)
from checkvalve.masking.masker import Masker
from checkvalve.policy import functions
from checkvalve.policy.compile_expressions import UNDOING
from checkvalve.policy.expressions import CompileError, Language
from checkvalve.policy.routes import PARAMETER

_MOST_WATCHED = 12
_STATES = ("status", "state")
_FETCHING = ("get", "read", "fetch", "retrieve", "describe", "show")
# These change by themselves or never, and would make writes stale for nothing.
_NOT_WATCHED = re.compile(r"(^|_)(id|url|uri|href|at|time|timestamp|date|count|etag|object)$")

Pairing = tuple[Endpoint, list[str]]  # a read, and the expressions for its parameters


def pair_resources(draft: Draft, reads: list[Endpoint]) -> None:
    """`reads` may have more than the draft's own."""
    by_path = {_shape(r.path): r for r in reads if r.method == "GET"}
    by_noun: dict[tuple[str, str], list[Endpoint]] = {}
    for read in filter(_fetches_one, reads):
        by_noun.setdefault((read.method, _noun(read)), []).append(read)
    names: dict[Endpoint, str] = {}
    writers: dict[Endpoint, list[Endpoint]] = {}
    for write in (endpoint for endpoint in draft.endpoints if not endpoint.is_read):
        for read, values in _pairings(write, by_path, by_noun):
            if read not in names:
                names[read] = _resource_name(read, set(names.values()))
            write.state.setdefault(names[read], f"{names[read]}({', '.join(values)})")
            writers.setdefault(read, []).append(write)
    for read, name in names.items():
        watch = _watched(read, writers[read])
        draft.resources[name] = Resource(read, _params(read), watch, read.reply_fields is None)


def _shape(path: str) -> str:
    return PARAMETER.sub("{}", path).rstrip("/").lower()


def _params(read: Endpoint) -> list[str]:
    return [name for name, _ in PARAMETER.findall(read.path)] if read.is_http else read.required


def _fetches_one(read: Endpoint) -> bool:
    if read.is_list or len(_params(read)) > functions.MOST_PARAMS:
        return False
    if read.is_http:
        return read.method == "GET" and not read.required
    is_fetch = read.method == "mcp" and set(words(read.path)) & set(_FETCHING)
    return bool(is_fetch and read.required and all(_is_key(read, n) for n in read.required))


def _is_key(endpoint: Endpoint, name: str) -> bool:
    kind = _kind(endpoint.properties.get(name))
    is_given = name in endpoint.required and is_plain_name(name) and not Masker().hides(name)
    return is_given and kind in ("string", "integer", "number")


def _kind(schema: Any) -> Any:
    return schema.get("type") if isinstance(schema, dict) else None


def _nouns(read: Endpoint) -> list[str]:
    if not read.is_http:
        return ["_".join(word for word in words(read.path) if word not in _FETCHING)]
    parts = [part for part in read.path.split("/") if part]
    return [
        singular(name) if "{" in after else name
        for part, after in zip(parts, [*parts[1:], ""], strict=False)
        if "{" not in part and (name := "_".join(words(part)))
    ] or [""]


def _noun(read: Endpoint) -> str:
    return _nouns(read)[-1]


def _pairings(
    write: Endpoint, by_path: dict[str, Endpoint], by_noun: dict[tuple[str, str], list[Endpoint]]
) -> Iterator[Pairing]:
    if write.method == "mcp":
        mentioned = f"_{'_'.join(words(' '.join([write.path, *write.required])))}_"
        for (method, noun), reads in by_noun.items():
            keys = reads[0].required
            if (
                method == "mcp"
                and f"_{noun}_" in mentioned
                and all(_is_key(write, k) for k in keys)
            ):
                yield reads[0], [selector("args", key) for key in keys]
    elif write.is_http:
        if read := _read_of_path(write, by_path):
            yield read, [selector("path", name) for name in _params(write)]
        for name in write.required:
            noun = "_".join(words(name)).removesuffix("_id")
            for other in by_noun.get(("GET", noun), ()):
                if _is_beside(other, write, noun) and _is_key(write, name):
                    yield other, [selector("args", name)]


def _is_beside(read: Endpoint, write: Endpoint, noun: str) -> bool:
    """As GET /v1/charges/{id} is beside POST /v1/refunds, which names a `charge`."""
    above, _, last = _shape(write.path).rpartition("/")
    is_own = noun in map(singular, words(last))  # then the field is what it creates
    is_beside = re.fullmatch(re.escape(above) + r"/[^/{]+/\{\}", _shape(read.path))
    return bool(is_beside) and "{" not in above and not is_own


def _read_of_path(write: Endpoint, by_path: dict[str, Endpoint]) -> Endpoint | None:
    """The read of the same path, or for a verb such as /orders/{id}/cancel, of the one above."""
    shape = _shape(write.path)
    above, _, last = shape.rpartition("/")
    if read := by_path.get(shape):
        is_one = last == "{}" or (write.method != "POST" and read.reply_fields)
        return read if is_one and _fetches_one(read) else None
    read = by_path.get(above)
    is_verb = above.endswith("{}") and "{}" not in last and not is_plural(last)
    return read if read and is_verb and _fetches_one(read) else None


def _resource_name(read: Endpoint, taken: set[str]) -> str:
    nouns = _nouns(read)
    for size in range(1, len(nouns) + 1):
        name = identifier("_".join(nouns[-size:]), "thing")
        if name not in taken and _is_free_in_cel(name, len(_params(read))):
            return name
    return unused(f"{name}_record", taken)


def _is_free_in_cel(name: str, arity: int) -> bool:
    if "_" in name:
        return True
    try:
        language = Language(UNDOING, [functions.resource_function(name, "", name, arity)])
        language.compile(f"{name}({', '.join(['args.a'] * arity)})")
    except (RuntimeError, CompileError):
        return False
    return name not in (*UNDOING, "type", "dyn")


def _watched(read: Endpoint, writes: list[Endpoint]) -> list[str]:
    """What the writes can set, and its status. Failing that, its plain fields."""
    on_it = [write for write in writes if not read.is_http or write.path.startswith(read.path)]
    set_by_writes = [name for write in on_it for name in write.properties]
    wanted = [name for name in (*_STATES, *set_by_writes) if name not in _params(read)]
    has = wanted if read.reply_fields is None else read.reply_fields
    has = [
        name
        for name in has
        if is_plain_name(name)
        and not Masker().hides(name)
        and not _NOT_WATCHED.search("_".join(words(name)))
    ]
    chosen = [name for name in wanted if name in has]
    return list(dict.fromkeys(chosen + has if len(has) <= _MOST_WATCHED else chosen or has))[
        :_MOST_WATCHED
    ]
