"""backup, restore, and store: status, accept. They open the store itself, and need no server."""

import asyncio
import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from checkvalve.cli.options import F, json_option, namespace_option, operator, option
from checkvalve.cli.output import print_json, say
from checkvalve.core.errors import CheckvalveError, StoreError, UsageError
from checkvalve.home import Home

if TYPE_CHECKING:
    from checkvalve.backups.operator import Operator, Reopened
    from checkvalve.store.vault import Vault

_MOST_LISTED = 20
_CANNOT_BE_KNOWN = (
    "Calls that agents first made in that time. A retry of one is sent again, so stop or "
    "reconcile the runs that were under way.",
    "What those calls used of each limit, and how they moved workflows and memory. See "
    "`checkvalve workflows list`.",
    "Freezes, denials and revoked tokens of that time: they are undone. See `checkvalve token "
    "list`. Tokens that were made in it do not work.",
    "The events of that time.",
)

_file_argument = click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
_yes_option = click.option("--yes", is_flag=True, help="Do not ask.")


def _store_options(command: F) -> F:
    redis = option("--redis", metavar="URL", help="The store. Default: the SQLite file.")
    return redis(namespace_option(json_option(command)))


def _vault() -> "Vault":
    from checkvalve.store.vault import Vault

    home = Home()
    if not os.environ.get("CHECKVALVE_SECRET_KEY") and not (home.path / "secret.key").exists():
        raise CheckvalveError(
            "this needs the servers' key; set CHECKVALVE_SECRET_KEY, or put their secret.key "
            f"in {home.path}"
        )
    return Vault(home.secret_key())


@contextlib.contextmanager
def _opened(
    vault: "Vault",
    redis: str | None,
    namespace: str | None,
    *,
    to_write: bool,
    may_be_new: bool = False,
) -> Iterator[tuple["Operator", asyncio.Runner]]:
    from checkvalve.backups.identity import FOR_EVER, Witness
    from checkvalve.backups.operator import Operator
    from checkvalve.store.redis import RedisStore
    from checkvalve.store.sqlite import SqliteStore

    home = Home()
    if namespace and not redis:
        raise UsageError("--namespace needs --redis")
    store = (
        RedisStore(redis, FOR_EVER, namespace) if redis else SqliteStore(home.database, FOR_EVER)
    )
    with contextlib.closing(Witness(home, store)) as witness, asyncio.Runner() as runner:
        # A store that this home folder has known is opened even if it is empty, to say so.
        is_known = witness.read() is not None
        if not (may_be_new or is_known or redis or home.database.exists()):
            raise CheckvalveError(
                f"there is no store in {home.path}; if it is in Redis, give --redis"
            )
        home.create()
        try:
            runner.run(store.open() if to_write or is_known else store.open_to_read())
        except StoreError as error:
            hint = "" if redis else ". If it is damaged, move store.sqlite* aside, and restore"
            raise StoreError(f"{error}{hint}") from None
        try:
            yield Operator(store, vault, witness, operator()), runner
        finally:
            runner.run(store.close())


def _print(result: Any) -> None:
    from checkvalve.core.codec import plain

    print_json(plain(result))


def _confirm(plan: list[str], question: str, yes: bool) -> None:
    if yes:
        return
    for line in plan:
        say(line, err=True)
    with contextlib.suppress(click.Abort):
        if click.confirm(question, err=True):
            return
    raise CheckvalveError("nothing was changed; to go on without the question, add --yes")


@click.command()
@_file_argument
@click.option("--final", is_flag=True, help="First close the store for good, to move it.")
@_store_options
def backup(file: Path, final: bool, as_json: bool, **where: Any) -> None:
    """Write the whole store to an encrypted FILE. Servers may go on serving."""
    with _opened(_vault(), **where, to_write=final) as (store, runner):
        saved = runner.run(store.back_up(file, final=final))
    if as_json:
        _print(saved)
        return
    say(f"Wrote {file} from {saved.store}. Calls: {saved.calls:,}. Events: {saved.events:,}.")
    say("Restoring it needs the servers' secret key, which is not in the file.")
    if final:
        say(f"That store now takes no write. Go on with `checkvalve restore --move {file}`.")


@click.command()
@_file_argument
@click.option("--move", is_flag=True, help="Fill a new store from a --final backup; keeps holds.")
@_yes_option
@_store_options
def restore(file: Path, move: bool, yes: bool, as_json: bool, **where: Any) -> None:
    """Replace the store's contents with a backup. Calls that were open then become unknown."""
    from checkvalve.backups.archive import Archive
    from checkvalve.backups.identity import when

    archive = Archive(file, vault := _vault())
    made = f"the backup of {archive.header.store} from {when(archive.header.began_at)}"
    with _opened(vault, **where, to_write=True, may_be_new=True) as (store, runner):
        plan = [f"This replaces what is in {runner.run(store.status()).store} with {made}."]
        if move:
            runner.run(store.check_move(archive))
            plan.append("Holds stay open, so no other store may have served from this backup.")
        else:
            plan.append("Calls that were open then become unknown. These cannot be known:")
            plan += (f"  - {line}" for line in _CANNOT_BE_KNOWN)
        _confirm(plan, "Restore it?", yes)
        reopened = runner.run(store.restore(archive, move=move))
    _report(f"Restored {made} to {reopened.store}.", reopened, as_json)


@click.group("store")
def store_group() -> None:
    """See whether the store was emptied or replaced, and go on after that."""


@store_group.command()
@_store_options
def status(as_json: bool, **where: Any) -> None:
    """Say whether the store is the one that was in use. Exits 1 if it takes no write."""
    from checkvalve.backups.identity import when

    with _opened(_vault(), **where, to_write=False) as (store, runner):
        found = runner.run(store.status())
    if as_json:
        _print(found)
    else:
        say(
            f"{found.store} "
            + (f"takes no write: {found.advice}." if found.problem else "is fine.")
        )
        if found.changed_at:
            say(f"Its last change was at {when(found.changed_at)}.")
        if found.lost_until:
            say(f"A server remembers a change at {when(found.lost_until)}.")
    sys.exit(1 if found.problem else 0)


@store_group.command()
@_yes_option
@_store_options
def accept(yes: bool, as_json: bool, **where: Any) -> None:
    """Go on with a store that was emptied, replaced or put back. Its open calls become unknown."""
    with _opened(_vault(), **where, to_write=True) as (store, runner):
        found = runner.run(store.status())
        if not found.problem:
            say(f"No loss was noticed in {found.store}; it is taken for an earlier copy.", err=True)
        plan = [f"Open calls in {found.store} become unknown. Of the lost time, nobody knows:"]
        _confirm([*plan, *(f"  - {line}" for line in _CANNOT_BE_KNOWN)], "Go on with it?", yes)
        reopened = runner.run(store.accept())
    _report(f"{reopened.store} takes writes again.", reopened, as_json)


def _report(done: str, reopened: "Reopened", as_json: bool) -> None:
    from checkvalve.backups.identity import when
    from checkvalve.core.codec import plain

    since, doubts = reopened.lost_since, reopened.doubts
    if as_json:
        fields = plain(reopened)
        untold = [] if since is None else _CANNOT_BE_KNOWN
        print_json({**fields.pop("doubts"), **fields, "cannot_be_known": untold})
        return
    say(done)
    if since is None:
        say("Nothing was lost. Start the servers on it.")
        return
    lost = f"What happened after {when(since)}" if since else "All that happened before now"
    until = f" A server last wrote at {when(reopened.lost_until)}." if reopened.lost_until else ""
    say(f"{lost} is lost.{until}")
    if unknown := doubts.unknown:
        say(f"Calls whose outcome is unknown: {len(unknown):,}. Look for each at its upstream, and")
        say("settle it with `checkvalve queue resolve ID --applied` or `--failed`.")
        for call_id in unknown[:_MOST_LISTED]:
            say(f"  {call_id}")
        if unknown[_MOST_LISTED:]:
            say("  `checkvalve queue list` has the rest.")
    if reopened.kept:
        say(f"Later calls that the store still had, and that are kept: {reopened.kept:,}.")
    if doubts.undos:
        say(f"Writes that may have been undone, so that a rollback asks first: {doubts.undos:,}.")
    if doubts.waivers:
        say(f"Waivers that may have been used up, and are revoked: {', '.join(doubts.waivers)}.")
    say("What cannot be known:")
    for line in _CANNOT_BE_KNOWN:
        say(f"  - {line}")


COMMANDS = [backup, restore, store_group]
