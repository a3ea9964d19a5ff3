"""Wraps and unwraps the servers of one configuration. Each file is written whole or not at all."""

import os
import re
import stat
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from msgspec import Struct

from checkvalve.authoring.draft.files import Files, draft_files, pack_files, write_new
from checkvalve.authoring.draft.mcp_tools import from_command
from checkvalve.authoring.draft.model import Draft
from checkvalve.authoring.draft.naming import unused
from checkvalve.core.errors import CheckvalveError
from checkvalve.home import Home
from checkvalve.launch.children import api_for, is_wrapper
from checkvalve.launch.configs.formats import Config, Edit, Place
from checkvalve.launch.stdio import words_of
from checkvalve.policy.sources import packs, read_sources


class Server(Struct):
    name: str
    change: str  # wrapped, unwrapped, unchanged or unguarded
    api: str | None = None
    program: str | None = None  # without its arguments, which may hold a key
    prefix: list[str] = []  # what now stands before the program, or stood there
    note: str = ""


class Report(Struct):
    file: str
    servers: list[Server]
    copy: str | None = None  # of the file as it was, if there is one now
    policies: list[str] = []  # the files that were written
    restored: bool = False  # from the copy, byte for byte


def _read(file: Path) -> Config:
    try:
        return Config(file, file.read_bytes())
    except OSError as error:
        raise CheckvalveError(f"cannot read {file}: {error.strerror}") from None


def _copy_of(file: Path) -> Path:
    return file.with_name(f"{file.name}.before-checkvalve")


def _write(target: Path, content: bytes, like: Config) -> None:
    try:
        if like.file.read_bytes() != like.content:
            raise CheckvalveError(f"{like.file} has just changed; close its client and try again")
        Home().write(target.resolve(), content, stat.S_IMODE(like.file.stat().st_mode))
    except OSError as error:
        raise CheckvalveError(f"cannot write {target}: {error.strerror}") from None


def _command(entry: dict[str, Any]) -> list[str] | None:
    program, args = entry.get("command"), entry.get("args", [])
    is_whole = program and isinstance(args, list) and all(isinstance(a, str) for a in args)
    return [program, *args] if is_whole and isinstance(program, str) else None


def _wrapped(config: Config) -> dict[Place, tuple[list[str], list[str]]]:
    """For each server that is wrapped: the wrapper up to `--`, and the server's own command."""
    found = {}
    for place, entry in config.servers():
        command = _command(entry) or []
        if is_wrapper(command) and "--" in command[:-1]:
            at = command.index("--") + 1
            found[place] = command[:at], command[at:]
    return found


def _wrapping(place: Place, prefix: Sequence[str], program: str) -> Edit:
    return Edit(place, prefix[0], 0, [*prefix[1:], program])


def _api_in(prefix: Sequence[str]) -> str | None:
    return prefix[prefix.index("--api") + 1] if "--api" in prefix else None


def install(file: Path, folder: Path | None, *, dry_run: bool) -> Report:
    config, home = _read(file), Home()
    folder = (folder or home.path / "policies").absolute()
    if not list(config.servers()):
        raise CheckvalveError(
            f"{file} names no MCP server under mcpServers, servers or mcp_servers"
        )
    # Clients have a short PATH, and pass on few variables.
    script = Path(sys.executable).with_name("checkvalve")
    launcher = [str(script)] if script.exists() else [sys.executable, "-P", "-m", "checkvalve"]
    report, wrapped, edits, files = Report(str(file), []), _wrapped(config), [], Files()
    names = {_api_in(prefix) or "": command for prefix, command in wrapped.values()}
    known = _upstreams(folder)
    for place, entry in config.servers():
        name, command = place[-1], _command(entry)
        if place in wrapped:
            report.servers.append(Server(name, "unchanged", _api_in(wrapped[place][0])))
        elif not command or is_wrapper(command):
            why = "its command or args cannot be read" if "command" in entry else "it is not stdio"
            report.servers.append(Server(name, "unguarded", note=why))
        else:
            api = re.sub(r"[^a-z0-9_-]+", "-", name.lower()).strip("-_")
            api = api if api[:1].isalpha() else f"mcp-{api}".rstrip("-")
            taken = {n for n, other in names.items() if other != command}
            api = unused(api, taken | {n for n, where in known.items() if where != "stdio"})
            options = ["--api", api, "--policies", str(folder), "--home", str(home.path)]
            prefix, note = [*launcher, "mcp", "run", *options, "--"], "its policy is there already"
            if api not in known and api not in names:
                where = Path(place[1]) if place[0] == "projects" else _project_of(file)
                made, note = _policy(api, entry, command, where, may_start=not dry_run)
                files |= made
            names[api] = command
            edits.append(_wrapping(place, prefix, command[0]))
            report.servers.append(Server(name, "wrapped", api, command[0], prefix, note))
    changed, copy = config.edited(edits), _copy_of(file)
    if edits and not dry_run:
        home.create()
        report.policies = list(map(str, write_new(folder, files)))
        if not (wrapped and copy.exists()):
            _write(copy, config.content, config)
        _write(file, changed.content, config)
    report.copy = str(copy) if copy.exists() else None
    return report


def uninstall(file: Path, *, dry_run: bool) -> Report:
    """Clients write to these files too, so the copy comes back only if nothing else has changed."""
    config, copy = _read(file), _copy_of(file)
    report, wrapped = Report(str(file), []), _wrapped(config)
    for place, (prefix, command) in wrapped.items():
        report.servers.append(Server(place[-1], "unwrapped", _api_in(prefix), command[0], prefix))
    edits = [Edit(place, own[0], len(prefix), []) for place, (prefix, own) in wrapped.items()]
    content = config.edited(edits).content
    if wrapped and (original := _original(config, copy)):
        content, report.restored = original.content, True
        added = _added(config, original)
        report.servers = [s for at, s in zip(wrapped, report.servers, strict=True) if at in added]
    if wrapped and not dry_run:
        _write(file, content, config)
        if report.restored:
            copy.unlink()
    report.copy = str(copy) if copy.exists() else None
    return report


def _added(config: Config, before: Config) -> dict[Place, list[str]]:
    """The wrappers that the copy does not have. Those that it has were written by hand."""
    by_hand = _wrapped(before)
    return {at: prefix for at, (prefix, _) in _wrapped(config).items() if at not in by_hand}


def _original(config: Config, copy: Path) -> Config | None:
    """The copy, if wrapping it gives the file as it is now."""
    try:
        before = Config(config.file, copy.read_bytes())
        programs = {place: own[0] for place, e in before.servers() if (own := _command(e))}
        added = _added(config, before).items()
        again = before.edited([_wrapping(at, prefix, programs[at]) for at, prefix in added])
    except (OSError, KeyError, CheckvalveError):
        return None
    return before if again.content == config.content else None


def _upstreams(folder: Path) -> dict[str, Any]:
    """By API, for the policies that are there."""
    if not any(folder.rglob("*.y*ml")):
        return {}
    found = {}
    for source in read_sources([str(folder)]):
        try:
            policy = yaml.safe_load(source.content)
            found[policy["api"]] = policy["upstream"]
        except (yaml.YAMLError, TypeError, KeyError):
            raise CheckvalveError(f"{source.file} is no policy; see `checkvalve check`") from None
    return found


def _project_of(file: Path) -> Path:
    folder = file.absolute().parent
    return folder.parent if folder.name in (".vscode", ".cursor", ".codex") else folder


def _policy(
    api: str, entry: dict[str, Any], command: list[str], project: Path, *, may_start: bool
) -> tuple[Files, str]:
    """The files of a server's policy, and where that comes from."""
    texts = {name: path.read_text() for name, path in packs().items()}
    served = {n: yaml.safe_load(t)["command"] for n, t in texts.items() if "\ncommand:" in t}
    if pack := api_for(command, served):
        old, new = (f"\napi: {name}\n".encode() for name in (pack, api))
        files = {
            api + n.removeprefix(pack): c.replace(old, new) for n, c in pack_files(pack).items()
        }
        return files, f"its policy is the {pack} pack"
    if not may_start:
        return {}, "its policy would be drafted from its tools"
    try:
        if entry.get("disabled") is True or entry.get("enabled") is False:
            raise CheckvalveError("it is turned off")
        given = entry["env"] if isinstance(entry.get("env"), dict) else {}
        env = {name: _filled(str(value), project) for name, value in given.items()}
        words = words_of([_filled(word, project) for word in command])
        draft = from_command(words, env, project / _filled(str(entry.get("cwd", "")), project))
        note = "its policy is a draft from its tools"
    except CheckvalveError as error:
        draft = Draft(api, ["stdio"], "The server's tools could not be listed.")
        note = f"every call will be held, as no policy could be drafted: {error}"
    draft.api = api
    return draft_files([draft]), note


def _filled(text: str, project: Path) -> str:
    """With the variables that the clients know. One that only the client can ask for stays."""
    values: Mapping[str, str] = {
        **os.environ,
        "workspaceFolder": str(project),
        "userHome": str(Path.home()),
    }
    return re.sub(
        r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}",
        lambda found: values.get(found[1], found[0] if found[2] is None else found[2]),
        text,
    )
