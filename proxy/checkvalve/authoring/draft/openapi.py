"""Drafts a policy from an OpenAPI 3 or Swagger 2 description."""

import fnmatch
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from checkvalve.authoring.draft.bounds import bound_writes, treat_alike
from checkvalve.authoring.draft.model import Draft, Endpoint, api_name, base_url, passes_as
from checkvalve.authoring.draft.naming import (
    erases,
    identifier,
    is_destructive,
    is_plain_name,
    last_parameter,
    singular,
    unused,
    words,
)
from checkvalve.authoring.draft.openapi_requests import describe_request
from checkvalve.authoring.draft.openapi_schemas import References, mapping, sequence
from checkvalve.authoring.draft.outline import Outline
from checkvalve.authoring.draft.recovery import add_recovery
from checkvalve.authoring.draft.resources import pair_resources
from checkvalve.authoring.draft.watching import is_page
from checkvalve.core.address import BaseUrl
from checkvalve.core.errors import CheckvalveError, UsageError
from checkvalve.policy.reading.document import Document, PolicyError
from checkvalve.policy.reading.shape import suggestion
from checkvalve.policy.routes import READ_METHODS, Router
from checkvalve.wire.payload import is_json

_METHODS = ("get", "head", "post", "put", "patch", "delete")
_TEXT = re.compile(r"text/(?!html|event-stream)|application/(x-)?yaml")
_VERB_NAMES = {"action", "verb", "command", "operation", "op", "method"}
# Not `query`, which may run any statement.
_SEARCHES = {"search", "filter", "count", "list", "lookup", "paginate", "history"}
_READING_VERBS = _SEARCHES | {"read", "get", "find"}


def from_openapi(file: str, url: BaseUrl | None, only: Sequence[str] = ()) -> Draft:
    description = _Description(_read(file))
    title = str(mapping(description.data.get("info")).get("title", ""))
    everything = Draft("", [], "")
    described = list(description.endpoints())
    treat_alike(described)
    everything.take(described)
    if not everything.endpoints:
        raise CheckvalveError(f"{file} describes no operation that a policy can name")
    endpoints = _narrowed(everything.endpoints, only)
    urls = description.upstreams(url, endpoints)
    origin = f"Drafted from the OpenAPI description of {title[:100] or Path(file).name}."
    draft = Draft(api_name(urls[0], title), list(map(str, urls)), origin, endpoints)
    bound_writes(draft)
    pair_resources(draft, [endpoint for endpoint in everything.endpoints if endpoint.is_read])
    add_recovery(draft, everything.endpoints)
    draft.notes = everything.notes
    for reference in sorted(description.references.lost):
        draft.notes.append(f"{reference} is not in the file, so what it describes is not checked.")
    return draft


def _read(file: str) -> dict[str, Any]:
    try:
        content = Path(file).read_bytes()
    except OSError as error:
        hint = "; download it first" if re.match("https?:", file) else ""
        raise CheckvalveError(f"cannot read {file}: {error.strerror}{hint}") from None
    try:
        data = json.loads(content)
    except (ValueError, RecursionError):
        data = _read_yaml(file, content)
    version = str(mapping(data).get("openapi") or mapping(data).get("swagger"))
    if not version.startswith(("2", "3")):
        raise CheckvalveError(f"{file} is no OpenAPI description: it has no `openapi` or `swagger`")
    return mapping(data)


def _read_yaml(file: str, content: bytes) -> Any:
    try:
        document = Document(file, content, lenient=True)
    except PolicyError as error:
        last = error.mistakes[-1]
        raise CheckvalveError(f"{file}:{last.line}:{last.column}: {last.cause}") from None
    if mistakes := [m for m in document.mistakes if "second document" in m.cause]:
        raise CheckvalveError(f"{file}:{mistakes[0].line}: {mistakes[0].cause}")
    return document.data


def _narrowed(endpoints: list[Endpoint], only: Sequence[str]) -> list[Endpoint]:
    selectors = [part.strip() for text in only for part in text.split(",") if part.strip()]
    if not selectors:
        return endpoints
    chosen: set[Endpoint] = set()
    for selector in selectors:
        if not (found := [e for e in endpoints if _is_selected(e, selector.lower())]):
            tags = sorted({tag for endpoint in endpoints for tag in endpoint.tags[1:]})
            hint = suggestion(selector, tags) if tags else ""
            raise UsageError(f"--only {selector} is no tag, operation id or path. {hint}".strip())
        chosen.update(found)
    router: Router[Endpoint] = Router()
    for endpoint in chosen:
        router.add(endpoint.pattern, endpoint)
    return [e for e in endpoints if e in chosen or passes_as(router, e)]


def _is_selected(endpoint: Endpoint, selector: str) -> bool:
    path = endpoint.path.replace("...}", "}").lower()
    names = [*endpoint.tags, endpoint.name, path, f"{endpoint.method} {path}"]
    if selector.startswith("/") and f"{path}/".startswith(selector.rstrip("/") + "/"):
        return True
    return any(fnmatch.fnmatchcase(name.lower(), selector) for name in names)


class _Description:
    def __init__(self, data: dict[str, Any]) -> None:
        self.data = data
        self.references = References(data)
        self._outline = Outline(None, self.references)
        self._own_servers: dict[Endpoint, list[Any]] = {}

    def upstreams(self, given: BaseUrl | None, endpoints: list[Endpoint]) -> list[BaseUrl]:
        servers = [_server_url(server) for server in sequence(self.data.get("servers"))]
        if "swagger" in self.data:
            schemes = sequence(self.data.get("schemes"))
            scheme = "http" if "http" in schemes and "https" not in schemes else "https"
            host = f"{scheme}://{self.data['host']}" if self.data.get("host") else ""
            servers = [host + str(self.data.get("basePath") or "")]
        if given:
            is_relative = servers and servers[0].startswith("/") and not given.path
            servers = [str(given) + servers[0] if is_relative else str(given)]
        else:
            servers += [_server_url(s) for e in endpoints for s in self._own_servers[e]]
        urls: dict[tuple[str, str], BaseUrl] = {}
        problem = "it names none"
        for text in servers:
            try:
                url = base_url(text)
                urls.setdefault((url.site, url.path), url)
            except ValueError as error:
                public = re.sub(r"//.*@", "//", text).partition("?")[0]
                problem = f"in {public[:100]!r}: {error}" if text else problem
        if not urls:
            raise UsageError(f"the description has no usable server ({problem}); give --url URL")
        return list(urls.values())

    def endpoints(self) -> Iterator[Endpoint]:
        for path, given in mapping(self.data.get("paths")).items():
            item = self.references.follow(given)
            for method, operation in item.items() if not path.startswith("x-") else ():
                if method.lower() in _METHODS and isinstance(operation, dict):
                    yield self._endpoint(method.upper(), path, item, operation)

    def _endpoint(
        self, method: str, path: str, item: dict[str, Any], operation: dict[str, Any]
    ) -> Endpoint:
        listed = sequence(item.get("parameters")) + sequence(operation.get("parameters"))
        by_place = {
            (str(parameter.get("in")), str(parameter.get("name"))): parameter
            for parameter in map(self.references.follow, listed)
        }
        given_id = str(operation.get("operationId") or "")
        reply = self._reply(operation)
        outline = self._outline.of(reply)
        about = str(operation.get("summary") or operation.get("description") or "")
        is_read = method in READ_METHODS and not erases(path, given_id)
        says_so = erases("", *map(singular, words(about)[:1]))  # "Deletes every item."
        endpoint = Endpoint(
            name=given_id or f"{method} {path}",
            method=method,
            path=_template(path, by_place),
            is_read=is_read,
            about=[about],
            query=frozenset(name for place, name in by_place if place == "query"),
            tags=(given_id, *map(str, sequence(operation.get("tags")))),
            is_destructive=not is_read and (says_so or is_destructive(method, path, given_id)),
            is_list="array" in outline.kinds and not outline.fields,  # a file or a folder, say
            reply=outline,
            gives_json=reply is not None and not outline.is_plain,
            gives_text=self._gives_text(operation),
            statuses=frozenset(map(str, mapping(operation.get("responses")))),
        )
        endpoint.is_read |= _is_search(endpoint, about or given_id)
        headers = {name.lower() for place, name in by_place if place == "header"}
        endpoint.upgrades = "101" in endpoint.statuses or "upgrade" in headers
        describe_request(endpoint, self.references, self._outline, operation, by_place, self.data)
        if _VERB_NAMES & set(words(last := last_parameter(endpoint.path))[-1:]):
            endpoint.maybe_verb = last
        self._own_servers[endpoint] = sequence(operation.get("servers") or item.get("servers"))
        return endpoint

    def _gives_text(self, operation: dict[str, Any]) -> bool:
        responses = {str(k): v for k, v in mapping(operation.get("responses")).items()}
        if "200" not in responses:
            return "204" in responses
        labels = list(mapping(self.references.follow(responses["200"]).get("content")))
        return bool(labels) and all(map(_TEXT.match, labels))

    def _reply(self, operation: dict[str, Any]) -> Any:
        """The schema of its JSON; None if it is known to give none."""
        responses = {str(k): v for k, v in mapping(operation.get("responses")).items()}
        status = next((s for s in ("200", "201", "202", "2XX") if s in responses), None)
        if not status and any(s.startswith(("1", "2", "3")) for s in responses):
            return None
        reply = self.references.follow(responses.get(status or ""))
        for label, content in mapping(reply.get("content")).items():
            if is_json(label.partition(";")[0].strip().lower()) or label == "*/*":
                return mapping(content).get("schema") or {}
        return None if reply.get("content") else reply.get("schema") or {}


def _is_search(endpoint: Endpoint, summary: str) -> bool:
    """A POST whose path, summary and reply all say that it only reads."""
    if endpoint.method != "POST" or endpoint.is_destructive or endpoint.statuses & {"201", "202"}:
        return False
    last = re.split("[/:]", endpoint.path.rstrip("/"))[-1].lower()
    said = [singular(word) for word in words(summary)]
    is_named = last in _SEARCHES and bool(_READING_VERBS.intersection(said[:1]))
    does_more = bool({"and", "or", "then"}.intersection(said))  # "Get or create a list"
    is_count = last == "count" and endpoint.reply.kinds == {"integer"}
    return is_named and not does_more and (endpoint.is_list or is_page(endpoint.reply) or is_count)


def _server_url(server: Any) -> str:
    variables = mapping(mapping(server).get("variables"))

    def default(found: re.Match[str]) -> str:
        return str(mapping(variables.get(found[1])).get("default", found[0]))

    url = re.sub(r"\{([^{}]*)\}", default, str(mapping(server).get("url", "")))
    return f"https:{url}" if url.startswith("//") else url


def _template(path: str, parameters: dict[tuple[str, str], dict[str, Any]]) -> str:
    """With a name for each parameter that an expression can use."""
    long = [n for (at, n), p in parameters.items() if at == "path" and p.get("x-multi-segment")]
    names: list[str] = []

    def renamed(found: re.Match[str]) -> str:
        name = found[1] if is_plain_name(found[1]) else identifier(found[1], "id")
        names.append(unused(name, names))
        takes_rest = [found[1]] == long[-1:] and f"/{found[0]}/" in f"{path}/"
        return f"{{{names[-1]}{'...' if takes_rest else ''}}}"

    return re.sub(r"\{([^{}/]*)\}", renamed, path).replace(" ", "%20")
