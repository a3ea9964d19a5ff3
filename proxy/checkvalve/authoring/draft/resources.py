"""Pairs the reads that fetch one thing with the writes that change it."""

import re
from collections.abc import Iterator
from typing import Any

from checkvalve.authoring.draft.model import Draft, Endpoint, Resource
from checkvalve.authoring.draft.naming import (
    identifier,
    is_plain_name,
    is_plural,
    path_shape,
    selector,
    singular,
    snake,
    unused,
    words,
)
from checkvalve.authoring.draft.watching import is_page, is_steady, watched
from checkvalve.masking.masker import Masker
from checkvalve.policy.compiling.expressions import UNDOING
from checkvalve.policy.expressions import CompileError, Language
from checkvalve.policy.functions import declared
from checkvalve.policy.routes import PARAMETER

_FETCHING = ("get", "read", "fetch", "retrieve", "describe", "show")

Pairing = tuple[Endpoint, list[str]]  # a read, and the expressions for its parameters


def pair_resources(draft: Draft, reads: list[Endpoint]) -> None:
    """`reads` may have more than the draft's own."""
    by_path = {path_shape(r.path): r for r in reads if r.method == "GET"}
    by_noun: dict[tuple[str, str], list[Endpoint]] = {}
    for read in filter(_fetches_one, reads):
        by_noun.setdefault((read.method, _noun(read)), []).append(read)
    names: dict[Endpoint, str] = {}
    writers: dict[Endpoint, list[Endpoint]] = {}
    for write in (endpoint for endpoint in draft.endpoints if not endpoint.is_read):
        for read, values in _pairings(write, by_path, by_noun):
            if read not in names:
                names[read] = resource_name(read, set(names.values()))
            source = f"{names[read]}({', '.join(values)})"
            for name in write.expected:
                if name not in write.required and selector("args", name) in values:
                    source = f"'{name}' in args ? {source} : null"
            write.state.setdefault(names[read], source)
            writers.setdefault(read, []).append(write)
    for read, name in names.items():
        is_text = _is_compared_whole(read)
        watch = ["text"] if is_text else watched(read, writers[read], _params(read))
        is_guess = not is_text and not read.reply.fields
        draft.resources[name] = Resource(read, _params(read), watch, is_guess, is_text)
    for write in draft.endpoints:
        is_update = write.method in ("PUT", "PATCH") and path_shape(write.path) in by_path
        if is_update and not write.state:
            write.about.append(
                "Tune: no re-fetch, as no resource could be made of this path's GET."
            )


def _is_compared_whole(read: Endpoint) -> bool:
    """Its reply is text, a bare value, a status alone, or a list of things with no times."""
    if read.required or len(_params(read)) > declared.MOST_PARAMS or read.reply.fields:
        return False
    if read.is_list:  # a filter or a page of it would be taken for all of it
        return not read.query and bool(read.reply.items.kinds) and is_steady(read.reply)
    return read.method == "GET" and (read.gives_text or read.reply.is_plain)


def _in_path(endpoint: Endpoint) -> list[str]:
    return [name for name, _ in PARAMETER.findall(endpoint.path)]


def _params(read: Endpoint) -> list[str]:
    return _in_path(read) + read.required


def _fetches_one(read: Endpoint) -> bool:
    params = _params(read)
    if read.is_list or read.gives_text or not read.gives_json or len(params) > declared.MOST_PARAMS:
        return False
    if len(set(params)) < len(params) or not all(_is_key(read, n) for n in read.required):
        return False
    is_fetch = read.method == "mcp" and set(words(read.path)) & set(_FETCHING) and read.required
    return read.method == "GET" or bool(is_fetch)


def _is_key(endpoint: Endpoint, name: str) -> bool:
    kind = _kind(endpoint.properties.get(name))
    is_given = name in endpoint.needs and is_plain_name(name) and not Masker().hides(name)
    return is_given and kind in ("string", "integer", "number")


def _kind(schema: Any) -> Any:
    return schema.get("type") if isinstance(schema, dict) else None


def _nouns(read: Endpoint) -> list[str]:
    if not read.is_http:
        return ["_".join(word for word in words(read.path) if word not in _FETCHING)]
    parts = [part for part in read.path.removesuffix(".json").split("/") if part]
    return [
        singular(name) if "{" in after else name
        for part, after in zip(parts, [*parts[1:], ""], strict=False)
        if "{" not in part and (name := snake(part))
    ] or [""]


def _noun(read: Endpoint) -> str:
    return _nouns(read)[-1]


def _pairings(
    write: Endpoint, by_path: dict[str, Endpoint], by_noun: dict[tuple[str, str], list[Endpoint]]
) -> Iterator[Pairing]:
    if write.method == "mcp":
        mentioned = f"_{snake(' '.join([write.path, *write.required]))}_"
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
            values = [selector("path", name) for name in _in_path(write)]
            yield read, values + [selector("args", name) for name in read.required]
        for name in write.needs:
            noun = snake(name).removesuffix("_id")
            for other in by_noun.get(("GET", noun), ()):
                if _is_beside(other, write, noun) and _is_key(write, name) and not other.required:
                    yield other, [selector("args", name)]


def _is_beside(read: Endpoint, write: Endpoint, noun: str) -> bool:
    """As GET /v1/charges/{id} is beside POST /v1/refunds, which names a `charge`."""
    above, _, last = path_shape(write.path).rpartition("/")
    is_own = noun in map(singular, words(last))  # then the field is what it creates
    is_beside = re.fullmatch(re.escape(above) + r"/[^/{]+/\{\}", path_shape(read.path))
    return bool(is_beside) and "{" not in above and not is_own


def _read_of_path(write: Endpoint, by_path: dict[str, Endpoint]) -> Endpoint | None:
    """The read of the same path, or for a verb such as /orders/{id}/cancel, of the one above."""
    shape = path_shape(write.path)
    above, _, last = shape.rpartition("/")
    if last.startswith("{}:"):  # as in /jobs/{id}:cancel
        above, last = f"{above}/{{}}", last[3:]

    def fits(read: Endpoint) -> bool:
        return _fetches_one(read) and all(_is_key(write, name) for name in read.required)

    own = by_path.get(shape)
    if own and write.method in ("PUT", "PATCH") and _is_compared_whole(own):
        return own
    if own and fits(own):
        is_one = write.method in ("PUT", "PATCH") or not is_plural(last)
        is_one |= write.method == "DELETE" and bool(own.reply.fields)
        is_one &= write.method in ("PUT", "PATCH") or not is_page(own.reply)
        if "{}" in last or (is_one and (own.reply.fields or write.method != "POST")):
            return own
    read = by_path.get(above)
    changes_it = write.method in ("PUT", "PATCH") or not (own or is_plural(last))
    is_below = above.endswith("{}") and "{}" not in last
    return read if read and is_below and changes_it and fits(read) else None


def resource_name(read: Endpoint, taken: set[str]) -> str:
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
        language = Language(UNDOING, {name: declared.resource_function(name, "", name, arity)})
        language.compile(f"{name}({', '.join(['args.a'] * arity)})")
    except (RuntimeError, CompileError):
        return False
    return name not in (*UNDOING, "type", "dyn")
