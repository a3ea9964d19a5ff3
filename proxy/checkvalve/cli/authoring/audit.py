"""audit."""

import dataclasses
import sys
from typing import TYPE_CHECKING

import click

from checkvalve.cli.options import json_option
from checkvalve.cli.output import print_json, say, show_table
from checkvalve.core.errors import UsageError

if TYPE_CHECKING:
    from checkvalve.authoring.audit.report import Audit

_HEADINGS = ("WRITE", "ROLL BACK", "SEE WHY", "STOP LOOP", "WORST CASE UNATTENDED")


@click.command()
@click.argument("paths", nargs=-1, type=click.Path())
@click.option(
    "--pack", "packs", multiple=True, metavar="NAME", help="A shipped policy. Repeatable."
)
@click.option(
    "--waivers", is_flag=True, help="Also count the waivers that the server has in force."
)
@json_option
def audit(paths: tuple[str, ...], packs: tuple[str, ...], waivers: bool, as_json: bool) -> None:
    """Show the worst that each write can do unattended. Exits 1 if any is unbounded."""
    import msgspec

    from checkvalve.admin_client import AdminClient
    from checkvalve.authoring.audit import report
    from checkvalve.engine.admin.views import WaiverView
    from checkvalve.policy.reading.document import PolicyError
    from checkvalve.policy.sources import read_sources

    if not paths and not packs:
        raise UsageError("give a policy file or folder, or --pack NAME")
    granted = (
        msgspec.convert(AdminClient.find().get("waivers"), list[WaiverView]) if waivers else None
    )
    try:
        found = report.audit(read_sources(paths, packs), granted)
    except PolicyError as error:
        if not as_json:
            raise
        print_json({"ok": False, "mistakes": list(map(dataclasses.asdict, error.mistakes))})
        sys.exit(1)
    if as_json:
        print_json({"ok": found.ok, **dataclasses.asdict(found)})
    else:
        _show(found)
    sys.exit(0 if found.ok else 1)


def _show(found: "Audit") -> None:
    show_table(_HEADINGS, [(r.name, r.rollback, r.why, r.loop, r.worst_case) for r in found.rows])
    writes_by_note: dict[str, list[str]] = {}
    for row in found.rows:
        for note in row.notes:
            writes_by_note.setdefault(note, []).append(row.name)
    if writes_by_note:
        say("")
    for note, names in writes_by_note.items():
        say(f"{', '.join(names)}: {note}")
    for file, lines in found.lines_by_file().items():
        say("")
        say(f"Merge into {file}, with figures of your own:")
        for line in lines:
            say(f"  {line}")
    say("")
    say("This assumes:")
    for assumption in found.assumes:
        say(f"- {assumption}")
    unbounded = sum(not row.bounded for row in found.rows)
    say("")
    if unbounded:
        say(f"Failed: {unbounded} of {len(found.rows)} unbounded.")
    else:
        say("Passed: every write has a bound.")


COMMANDS = [audit]
