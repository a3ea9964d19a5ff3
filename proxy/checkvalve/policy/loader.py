"""From files to one Policy, or to a list of every mistake found."""

import os
from collections.abc import Mapping, Sequence

from checkvalve.core.address import BaseUrl
from checkvalve.core.errors import UsageError
from checkvalve.core.ids import digest
from checkvalve.masking.scanner import Scanner
from checkvalve.policy.compiling.compiler import Compiler
from checkvalve.policy.compiling.hidden import hidden_requests
from checkvalve.policy.compiling.linker import Linker
from checkvalve.policy.model import Api, Policy
from checkvalve.policy.reading.document import Document, Mistake, PolicyError
from checkvalve.policy.reading.shape import check_shape
from checkvalve.policy.sources import Source


def load(
    sources: Sequence[Source],
    upstreams: Mapping[str, str] | None = None,
    environ: Mapping[str, str] = os.environ,
    *,
    shadow: bool = False,
) -> Policy:
    """`upstreams` replaces the base URL of the APIs that it names. `shadow` is for all of them."""
    documents, mistakes = _documents(sources)
    scanner = Scanner()
    compilers = [Compiler(document, environ, shadow, scanner) for document in documents]
    by_name: dict[str, Compiler] = {}
    for compiler in compilers:
        compiler.has_all_peers = len(documents) == len(sources)
        first = by_name.setdefault(compiler.name, compiler)
        if first is not compiler:
            cause = f"the API {compiler.name!r} is also defined in {first.document.file}"
            compiler.note(("api",), cause, "Keep each API in one file.")
    # The API that --upstream names may be in a file that could not be read.
    given = {n: url for n, url in (upstreams or {}).items() if n in by_name or not mistakes}
    replacements = _replacements(given, by_name)
    peers = list(by_name.values())
    apis = {name: c.api(peers, replacements.get(name)) for name, c in by_name.items()}

    owners: dict[tuple[str, tuple[str, ...]], str] = {}
    for api in apis.values():
        for url in api.upstreams:
            if (owner := owners.setdefault((url.site, url.segments), api.name)) != api.name:
                hint = "Merge the two files, or give each API its own base path."
                by_name[api.name].note(("upstream",), f"{url} is also {owner}'s upstream", hint)
    linker = Linker(apis)
    for compiler in peers:
        linker.add(compiler)
    linked = linker.linked()
    for compiler in peers:
        _note_hidden(compiler, linked[compiler.name])
    if mistakes := mistakes + [mistake for c in compilers for mistake in c.mistakes]:
        raise PolicyError(mistakes)
    name = digest(sorted(source.hash for source in sources))[:12]
    variables = tuple(sorted({name for c in compilers for name in c.secret_variables}))
    return Policy(linked, name, variables, linker.limits, linker.workflows, scanner)


def _documents(sources: Sequence[Source]) -> tuple[list[Document], list[Mistake]]:
    """Those that can be compiled, if need be with stand-ins for their mistakes."""
    documents = []
    mistakes: list[Mistake] = []
    for source in sources:
        try:
            document = Document(source.file, source.content, lenient=True)
        except PolicyError as error:
            mistakes += error.mistakes
            continue
        if check_shape(document):
            documents.append(document)
        mistakes += document.mistakes
    return documents, mistakes


def _note_hidden(file: Compiler, api: Api) -> None:
    for action, index, earlier in hidden_requests(api):
        unsure = [("actions", a.name, key) for a in (action, earlier) for key in ("match", "when")]
        if not any(map(file.is_faulty, unsure)):
            line = file.document.line(("actions", earlier.name))
            cause = f"{action.name!r} is hidden: {earlier.name!r} on line {line} takes every"
            hint = f"The first match wins. Move it above {earlier.name!r}, or narrow that one."
            at = ("actions", action.name, "match", index)
            file.note(at, f"{cause} {action.patterns[index]}", hint)


def _replacements(upstreams: Mapping[str, str], apis: Mapping[str, object]) -> dict[str, BaseUrl]:
    urls = {}
    for name, text in upstreams.items():
        if name not in apis:
            raise UsageError(f"--upstream names {name!r}, but the APIs are: {', '.join(apis)}")
        try:
            urls[name] = BaseUrl.parse(text)
        except ValueError as error:
            raise UsageError(f"--upstream {name}: {error}") from None
        if "*" in urls[name].host:
            raise UsageError(f"--upstream {name}: give one host, with no *")
    return urls
