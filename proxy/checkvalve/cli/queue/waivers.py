"""waiver: create, approve, list, revoke."""

import time
from typing import Any

import click

from checkvalve.admin_client import AdminClient
from checkvalve.cli.options import json_option, operator
from checkvalve.cli.output import print_json, say, show_table
from checkvalve.cli.queue.items import Item, completer, whole_id
from checkvalve.core.errors import UsageError

Waiver = dict[str, Any]


@click.group()
def waiver() -> None:
    """Approve holds in advance, for a while.

    A waiver never lifts a block, a stale belief, a freeze, a duplicate or an unknown outcome.
    """


@waiver.command()
@click.option("--action", metavar="API.ACTION", help="Whose holds it approves.")
@click.option(
    "--from",
    "item_id",
    metavar="ID",
    shell_complete=completer("held"),
    help="Take the action and the agent from this item.",
)
@click.option("--agent", metavar="NAME", help="Only this agent's.")
@click.option("--run", metavar="RUN", help="Only this run's, and its children's.")
@click.option("--when", metavar="CEL", help="Only if this holds, such as 'args.amount < 500'.")
@click.option("--for", "lasts", metavar="DURATION", help="When it expires, such as 2h. Required.")
@click.option("--uses", type=int, metavar="N", help="At most N calls. Default: any number.")
@click.option("--note", metavar="TEXT", help="Why; kept on record. Required.")
@json_option
def create(item_id: str | None, lasts: str | None, as_json: bool, **given: Any) -> None:
    """Let the calls in a scope pass that would be held. Those that are held already stay."""
    if lasts is None:
        raise UsageError("a waiver needs an expiry; give one such as --for 2h")
    if item_id is None and given["action"] is None:
        raise UsageError("give --action API.ACTION, or --from ID")
    client, scope = AdminClient.find(), {}
    if item_id is not None:
        scope = scope_of(client.get("queue", "history", whole_id(client, item_id, least=4)))
    order = scope | {name: value for name, value in given.items() if value is not None}
    _report(make(client, order | {"for": lasts}), as_json)


def scope_of(item: Item) -> dict[str, Any]:
    if not item["action"]:
        raise UsageError(f"{item['id']} matches no action, and a waiver is for one; add the action")
    return {"action": f"{item['api']}.{item['action']}", "agent": item["agent"]}


def make(client: AdminClient, order: dict[str, Any]) -> Waiver:
    made: Waiver = client.post("waivers", body={**order, "reviewer": operator()})
    return made


@waiver.command()
@click.argument("waiver_id", metavar="ID")
@json_option
def approve(waiver_id: str, as_json: bool) -> None:
    """Add your approval to a waiver, for a rule that needs several people or named ones."""
    _change(waiver_id, "approve", as_json)


@waiver.command()
@click.argument("waiver_id", metavar="ID")
@json_option
def revoke(waiver_id: str, as_json: bool) -> None:
    """End a waiver now, on every replica."""
    _change(waiver_id, "revoke", as_json)


def _change(waiver_id: str, verb: str, as_json: bool) -> None:
    if not waiver_id:
        raise UsageError("give a waiver's id; `checkvalve waiver list` shows them")
    body = {"reviewer": operator()}
    _report(AdminClient.find().post("waivers", waiver_id, verb, body=body), as_json)


@waiver.command("list")
@click.option("--all", "ended_too", is_flag=True, help="Also those that have ended.")
@json_option
def list_waivers(ended_too: bool, as_json: bool) -> None:
    """The waivers that are in force, or that wait for an approval."""
    found = AdminClient.find().get("waivers", query="?all=1" if ended_too else "")
    if as_json:
        print_json(found)
    elif found:
        show_table(("ID", "STATE", "SCOPE", "USED", "UNTIL (UTC)", "BY", "WHY"), map(_row, found))
    else:
        say("There is no waiver." if ended_too else "No waiver is in force.")


def _scope(w: Waiver) -> str:
    parts = [
        f"{word} {w[name]}"
        for word, name in (("by", "agent"), ("in", "run"), ("when", "when"))
        if w[name]
    ]
    return " ".join([w["action"], *parts])


def _until(w: Waiver) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.gmtime(w["expires_at"]))


def _row(w: Waiver) -> list[str]:
    used = f"{w['used']} of {w['uses']}" if w["uses"] else str(w["used"])
    by = ", ".join(dict.fromkeys([w["author"], *w["approvers"]]))
    return [w["id"], w["state"], _scope(w), used, _until(w), by, w["note"]]


def in_words(w: Waiver) -> list[str]:
    if w["state"] == "revoked":
        return [f"{w['id']} is revoked. Calls that it let through: {w['used']}."]
    calls = f"at most {w['uses']}" if w["uses"] else "any number"
    lines = [f"{w['id']} is {w['state']}: {_scope(w)}, until {_until(w)} UTC. Calls: {calls}."]
    lines += [
        f"For some holds it still needs the approval of {need}: checkvalve waiver approve {w['id']}"
        for need in w["needs"]
    ]
    return [*lines, "Calls that are held already stay in the queue."]


def _report(w: Waiver, as_json: bool) -> None:
    if as_json:
        print_json(w)
    else:
        for line in in_words(w):
            say(line)


COMMANDS = [waiver]
