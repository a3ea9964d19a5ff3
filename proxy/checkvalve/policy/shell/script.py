"""Walks a script's syntax tree, and follows its `cd`s and its variables on the way."""

import contextlib
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import tree_sitter_bash
from tree_sitter import Language, Node

from checkvalve.policy.shell import heredocs, programs
from checkvalve.policy.shell.budget import Budget, TooMuch

Command = dict[str, Any]

_BASH = Language(tree_sitter_bash.language())
_MOST_WORDS = 256  # that one word can stand for
_BRACES = re.compile(r"(?<!\$)\{([^{},]*(?:,[^{},]*)+)\}")
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)(?::?\?[^}]*)?\}")
_HERE = ("$(pwd)", "`pwd`", "$PWD", "${PWD}")
_START = "$PWD"  # in a word, the working folder, whatever `cd` has done since
_TEMPORARY = re.compile(r"[$(`]+mktemp\b")
_SUBSHELLS = ("subshell", "command_substitution", "process_substitution")


def unreadable(text: str) -> Command:
    """Stands for a script of which some part was not understood."""
    lists: Command = {name: [] for name in ("args", "flags", "paths", "deletes", "writes")}
    return {"name": "", "line": text[:200], "input": "", "workdir": ".", **lists}


def commands(script: str | list[str], workdir: str, budget: Budget) -> list[Command]:
    """A list is one command's words, as for `execvp`. Raises TooMuch or RecursionError."""
    reader = Reader(workdir, budget)
    if isinstance(script, list):
        reader.run(script, _Streams())
    else:
        reader.read(script)
    return reader.found


@dataclass
class _Streams:
    """What a command is given beside its own words."""

    text: str = ""  # a here-document, or what an earlier command of the pipeline has or says
    paths: list[str] | None = None  # what an earlier `find` lists
    writes: list[str] = field(default_factory=list)
    more_words: list[str] = field(default_factory=list)  # those after a redirection


def text_of(node: Node | None) -> str:
    return (node.text or b"").decode(errors="replace") if node else ""


class Reader:
    """Takes every branch, one after the other, and takes each `cd` to succeed."""

    def __init__(self, folder: str, budget: Budget) -> None:
        self.found: list[Command] = []
        self._start = self._folder = programs.resolved(".", folder)
        self._previous = "$OLDPWD"
        self._pushed: list[str] = []
        self._variables: dict[str, list[str]] = {}
        self._budget = budget
        self._documents: dict[str, heredocs.Document] = {}  # lifted out, and not yet met

    def read(self, script: str) -> None:
        root = self._budget.parse(_BASH, script)
        outer, self._documents = self._documents, {}
        if root.has_error and "<<" in script:
            without, documents = heredocs.lifted(script)
            if documents and not (again := self._budget.parse(_BASH, without)).has_error:
                root, self._documents = again, documents
        self._walk(root, _Streams())
        if root.has_error or self._documents:
            self.found.append(unreadable(script))
        self._documents = outer

    @contextlib.contextmanager
    def _subshell(self, folder: str | None = None) -> Iterator[None]:
        before = self._folder, self._variables
        self._budget.spend(list(self._variables))
        self._folder, self._variables = folder or self._folder, dict(self._variables)
        yield
        self._folder, self._variables = before

    def _walk(self, node: Node, given: _Streams) -> None:
        children = node.named_children
        match node.type:
            case "command":
                self._command(node, given)
            case "redirected_statement":
                self._redirected(node, given)
            case "pipeline":
                self._pipeline(children, given)
            case "list":  # a redirection after `a && b` is b's
                for child in children:
                    self._walk(child, given if child == children[-1] else _Streams())
            case "variable_assignment" | "for_statement":
                values = node.children_by_field_name("value")
                words = [word for value in values for word in self._words(value)]
                self._variables[text_of(children[0])] = words
                if not words:
                    del self._variables[text_of(children[0])]
                self._each(children, given)
            case kind if kind in _SUBSHELLS:
                with self._subshell():
                    self._each(children, given if kind == "subshell" else _Streams())
            case _:
                self._each(children, given)

    def _each(self, nodes: list[Node], given: _Streams) -> None:
        for node in nodes:
            self._walk(node, given)

    def _pipeline(self, parts: list[Node], given: _Streams) -> None:
        text, paths = given.text, given.paths
        for part in parts:
            before, is_last = len(self.found), part == parts[-1]
            own = _Streams(text, paths, *((given.writes, given.more_words) if is_last else ()))
            with self._subshell():
                self._walk(part, own)
            if len(self.found) > before:
                text, paths = _output(self.found[-1], paths)

    def _redirected(self, node: Node, given: _Streams) -> None:
        own, later = self._redirections(node, given)
        if not (body := node.child_by_field_name("body")):
            self.run([":"], own)
        else:
            self._walk(body, own)
        # The grammar puts what follows `<<EOF` on its line below the here-document.
        for part in later:
            if part.type == "pipeline" and self.found:
                self._pipeline(part.named_children, _Streams(*_output(self.found[-1], None)))
            else:
                self._walk(part, _Streams())

    def _redirections(self, node: Node, given: _Streams) -> tuple[_Streams, list[Node]]:
        own = _Streams(given.text, given.paths, list(given.writes), list(given.more_words))
        later = []
        redirects = [child for child in node.named_children if child.type.endswith("_redirect")]
        for redirect in redirects:
            parts = redirect.named_children
            if redirect.type == "file_redirect":
                targets = redirect.children_by_field_name("destination")
                if targets and any(
                    c.type in (">", ">>", "&>", "&>>", ">|") for c in redirect.children
                ):
                    own.writes += self._words(targets[0])
                if targets and (document := self._documents.pop(text_of(targets[0]), None)):
                    own.text = document.text
                    if document.expanded:
                        self.read(document.expanded)
                own.more_words += [word for more in targets[1:] for word in self._words(more)]
            elif redirect.type == "herestring_redirect":
                own.text = " ".join(self._words(parts[-1]))
            else:
                own.text = "".join(text_of(part) for part in parts if part.type == "heredoc_body")
                arguments = redirect.children_by_field_name("argument")
                own.more_words += [word for more in arguments for word in self._words(more)]
                redirects += [part for part in parts if part.type.endswith("_redirect")]
            later += [part for part in parts if not part.type.endswith("_redirect")]
        return own, later

    def _command(self, node: Node, given: _Streams) -> None:
        own, later = self._redirections(node, given)
        parts = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
        settings = [c for c in node.named_children if c.type == "variable_assignment"]
        with self._subshell():  # for the commands inside `$(…)`
            self._each([*parts, *settings, *later], _Streams())
        words = [word for part in parts for word in self._words(part)]
        self.run(words + own.more_words, own)

    def _words(self, node: Node) -> list[str]:
        """Without quotes, and with what is known of variables. The rest stays as it is written."""
        words = []
        for spelling in self._spellings(node):
            words += self._braced(spelling) if node.type == "concatenation" else [spelling]
        if node.type in ("simple_expansion", "expansion"):
            return [part for word in words for part in word.split()]
        return words

    def _braced(self, word: str) -> list[str]:
        if not (found := _BRACES.search(word)):
            return [word]
        each = (word[: found.start()] + one + word[found.end() :] for one in found[1].split(","))
        return [spelt for one in each for spelt in self._budget.spend(self._braced(one))]

    def _spellings(self, node: Node) -> list[str]:
        """More than one where a loop's variable is in it."""
        text = text_of(node)
        match node.type:
            case "word":
                return [re.sub(r"\\(.)", r"\1", text)]
            case "raw_string":
                return [text[1:-1]]
            case "ansi_c_string":
                return [re.sub(r"\\[nrt]", "\n", text[2:-1])]
            case "string" | "concatenation" | "command_name":
                return self._joined(node)
            case "array":
                return [word for item in node.named_children for word in self._words(item)]
        if text in _HERE:
            return [_fixed(self._folder)]
        if node.type == "command_substitution" and _TEMPORARY.match(text):
            return [f"{_START}/(a new temporary folder)"]
        if named := _VARIABLE.fullmatch(text.replace("[@]", "")):
            return self._budget.spend(self._variables.get(named[1] or named[2], [text]))
        return [f"$({text[1:-1]})" if text.startswith("`") else text]

    def _joined(self, node: Node) -> list[str]:
        source, is_quoted = node.text or b"", node.type == "string"
        words, at = [""], int(is_quoted)

        def literal(end: int) -> str:
            text = source[at:end].decode(errors="replace")
            return re.sub(r'\\([$`"\\])', r"\1", text) if is_quoted else text

        for part in (part for part in node.named_children if part.type != "string_content"):
            before, spellings = literal(part.start_byte - node.start_byte), self._spellings(part)
            if len(words) * len(spellings) > _MOST_WORDS:
                raise TooMuch
            words = self._budget.spend([word + before + one for word in words for one in spellings])
            at = part.end_byte - node.start_byte
        return [word + literal(len(source) - is_quoted) for word in words]

    def _path(self, word: str) -> str:
        if word.startswith(_START):
            return programs.resolved(".", word.replace(_START, ".", 1))
        return programs.resolved(self._folder, word)

    def run(self, words: list[str], given: _Streams) -> None:
        if not words:
            return
        self._budget.spend([*words, given.text, *given.writes])
        name = posixpath.basename(words[0]) or words[0] or ":"
        args = programs.own_args(name, words[1:])
        if inner := programs.wrapped(name, args):
            self._run_wrapped(name, args[: -len(inner)], inner, given)
            return
        operands = programs.operands(name, args)
        paths = self._budget.spend([self._path(operand) for operand in operands])
        written = given.writes + programs.written(name, args, given.text)
        self.found.append(
            {
                "name": name,
                "args": args,
                "line": " ".join([name, *args]),
                "flags": programs.flags(args),
                "paths": paths,
                "deletes": programs.deleted(name, args, paths),
                "writes": self._budget.spend([self._path(path) for path in written]),
                "input": given.text,
                "workdir": self._start,
            }
        )
        if name in ("cd", "pushd", "popd"):
            self._move(name, args, paths)
        elif name == "eval":
            self.read(" ".join(args))
        elif name == "find":
            for command in programs.run_by_find(args):
                self.run(_filled(command, "{}", _below(paths)), _Streams())
        elif name == "ssh":
            with self._subshell("~"):
                self.read(given.text)
        elif name in (*programs.SHELLS, "su"):
            script = programs.script_of(args)
            with self._subshell():
                self.read(script if script is not None else "" if operands else given.text)

    def _run_wrapped(self, name: str, own: list[str], inner: list[str], given: _Streams) -> None:
        if name == "ssh":  # no folder there is the working folder
            with self._subshell("~"):
                before = len(self.found)
                self.read(" ".join(inner))
                for command in self.found[before:]:
                    command["input"] = command["input"] or given.text
        elif name == "xargs":
            items, mark = given.paths or ["$(its input)"], programs.option(own, "-I")
            self.run(_filled(inner, mark, items) if mark else inner + items, _Streams())
        elif name in ("env", "sudo") and (to := programs.option(own, "--chdir", "-C", "-D")):
            with self._subshell(self._path(to)):
                self.run(inner, given)
        else:
            self.run(inner, given)

    def _move(self, name: str, args: list[str], paths: list[str]) -> None:
        if name == "popd":
            target = self._pushed.pop() if self._pushed else "$OLDPWD"
        else:
            target = self._previous if args == ["-"] else paths[0] if paths else "~"
            self._pushed += [self._folder] if name == "pushd" else []
        self._previous, self._folder = self._folder, target


def _fixed(path: str) -> str:
    """A resolved path as a word that means the same after any `cd`."""
    return path if path.startswith(("/", "~", "$")) else f"{_START}/{path}"


def _below(folders: list[str]) -> list[str]:
    return [posixpath.join(_fixed(folder), "*") for folder in folders]


def _filled(words: list[str], mark: str, items: list[str]) -> list[str]:
    each = (
        [word.replace(mark, item) for item in items] if mark in word else [word] for word in words
    )
    return [word for spellings in each for word in spellings]


def _output(command: Command, paths: list[str] | None) -> tuple[str, list[str] | None]:
    """A guess at what a command passes down a pipeline: text, and the files that it lists."""
    if command["name"] in ("echo", "printf"):
        said = (arg for arg in command["args"] if arg not in ("-e", "-n"))
        return " ".join(said).replace("\\n", "\n"), None
    if command["name"] == "find":
        return "", _below(command["paths"])
    return command["input"], paths if command["name"] in ("grep", "sort", "head", "tail") else None
