"""One row for each write, with its answers to the four questions."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from checkvalve.authoring.audit import advice, waived
from checkvalve.authoring.audit.advice import Lines
from checkvalve.authoring.audit.bounds import Bound, Proof, add_limit, can_fake_failure
from checkvalve.authoring.audit.steps import add_workflow
from checkvalve.authoring.audit.values import AGENT, Values
from checkvalve.engine.admin.views import WaiverView
from checkvalve.policy.limits import number
from checkvalve.policy.loader import load
from checkvalve.policy.model import Action, Api, Policy
from checkvalve.policy.reading.document import Document, PolicyError
from checkvalve.policy.routes import PARAMETER, PROTOCOLS, READ_METHODS, Pattern
from checkvalve.policy.sources import Source

UNBOUNDED = "unbounded"
# A read may well come by one of these. By PUT, PATCH, DELETE and the like it does not.
_MAY_READ = {*READ_METHODS, *PROTOCOLS, "POST", "ANY", "QUERY", "PROPFIND", "REPORT"}
_RPC_NAME = re.compile(r"[\w*]+([.:][\w*]+)+")


@dataclass(frozen=True)
class Row:
    api: str
    action: str | None  # None for the writes that match no action
    file: str
    rollback: str
    why: str
    loop: str
    worst_case: str
    bounded: bool
    bounds: list[Bound]
    notes: list[str]
    irreversible: str | None
    add: Lines

    @property
    def name(self) -> str:
        return f"{self.api}.{self.action}" if self.action else f"{self.api} (unmatched)"


@dataclass(frozen=True)
class Audit:
    policy: str
    rows: list[Row]
    assumes: list[str]

    @property
    def ok(self) -> bool:
        return all(row.bounded for row in self.rows)

    def lines_by_file(self) -> dict[str, list[str]]:
        files: dict[str, Lines] = {}
        for row in self.rows:
            files[row.file] = advice.merged(files.get(row.file, {}), row.add)
        return {file: advice.as_yaml(lines) for file, lines in files.items() if lines}


def audit(sources: Sequence[Source], waivers: Sequence[WaiverView] | None = None) -> Audit:
    """Raises PolicyError."""
    granted = waived.in_force(waivers or ())
    policy, written = _load(sources)
    rows, reads = [], []
    for api in policy.apis.values():
        for action in (*api.actions.values(), api.default_action):
            if _is_write(action):
                rows.append(_row(policy, api, action, written[api.file], granted))
            elif any(pattern.method not in READ_METHODS for pattern in action.patterns):
                reads.append(f"{api.name}.{action.name}")
        reads += [
            f"{api.name}.{resource.name}()"
            for resource in api.resources.values()
            if any(pattern.method not in READ_METHODS for pattern in resource.patterns)
        ]
    assumes = []
    if any(AGENT in bound.per for row in rows for bound in row.bounds):
        assumes.append(
            'A figure "per agent" holds only under `serve --require-auth`. Without it an agent can '
            "take a new name, and a new allowance with it."
        )
    if reads:
        assumes.append(f"These change nothing, as the policy calls them reads: {', '.join(reads)}.")
    actions = ((api, action) for api in policy.apis.values() for action in api.actions.values())
    if tracing := [
        f"{api.name}.{action.name}"
        for api, action in actions
        if any(expression.asks_origins for expression in action.expressions)
    ]:
        assumes.append(
            "`came_from` is no bound, as a value with a source can be used any number of times. It "
            f"guards these only if outsiders cannot fill the sources: {', '.join(tracing)}."
        )
    if policy.tool_apis:
        assumes.append(
            "The agent runs a tool only when a guarded model proposes it, and reports its result "
            "truly. What the tool then does is bounded by `run --confine` alone."
        )
    if waivers is None:
        assumes.append("No waiver is in force. --waivers counts those that are.")
    assumes.append("The server is not in --shadow, and agents cannot reach the APIs around it.")
    return Audit(policy.hash, rows, assumes)


def _loose_reads(api: Api) -> list[str]:
    return [
        f"`{pattern}` is called a read of {resource.name}, but matches writes. Narrow it."
        for resource in api.resources.values()
        for pattern in resource.patterns
        if pattern.method in (*PROTOCOLS, "POST") and _cannot_all_be_reads(pattern)
    ]


def _load(sources: Sequence[Source]) -> tuple[Policy, dict[str, Lines]]:
    """With stand-ins for `${env.…}`: no bound depends on a host or a key, and CI has neither."""
    written, upstreams, environ = {}, {}, dict[str, str]()
    for place, source in enumerate(sources):
        names = re.findall(r"\$\{env\.(\w+)\}", source.content.decode(errors="replace"))
        environ |= dict.fromkeys(names, "unset")
        try:
            data = written[source.file] = Document(source.file, source.content).data
        except PolicyError:
            continue  # `load` reports it, with the mistakes of the other files
        if isinstance(data, dict) and "${env." in str(data.get("upstream")):
            upstreams[str(data.get("api"))] = f"https://api{place}.invalid"
    return load(sources, upstreams, environ), written


def _is_write(action: Action) -> bool:
    if action.effect == "read":
        return any(map(_cannot_all_be_reads, action.patterns))
    methods = {pattern.method for pattern in action.patterns}
    return not action.name or action.effect == "write" or not methods <= READ_METHODS


def _cannot_all_be_reads(pattern: Pattern) -> bool:
    # Of `aws ec2:*`, only the operation counts.
    named = PARAMETER.sub("", "".join(pattern.segments))
    named = named.rpartition(":")[2] if pattern.method == "aws" else named
    is_catch_all = bool(pattern.segments) and not re.search(r"\w", named)
    if pattern.method == "ANY" and not _RPC_NAME.fullmatch("".join(pattern.segments[-1:])):
        return True  # it takes in PUT and DELETE, which only an API of named methods ignores
    return pattern.method not in _MAY_READ or (is_catch_all and pattern.method not in READ_METHODS)


def _prove(policy: Policy, api: Api, action: Action) -> Proof:
    """What holds once shadow mode is off for the action."""
    unmatched = {"hold": "held", "block": "blocked"}.get(api.unmatched["write"])
    always = Values(action).always(action.rules)
    proof = Proof(always if action.name or always == "blocked" else unmatched or always)
    for workflow in action.workflows:
        add_workflow(proof, policy, api, action, workflow)
    for limit in action.limits:
        add_limit(proof, action, limit)
    return proof


def _row(
    policy: Policy, api: Api, action: Action, written: Lines, waivers: list[WaiverView]
) -> Row:
    name, by_policy = f"{api.name}.{action.name}", _prove(policy, api, action)
    enforced = waived.despite(by_policy, name, action, waivers)
    loose = [] if action.name else _loose_reads(api)
    proof = Proof() if action.shadow or loose else enforced
    bounds = [] if proof.always else proof.tightest()
    return Row(
        api=api.name,
        action=action.name or None,
        file=api.file,
        rollback=_rollback(action, proof),
        why="trace+state" if action.state else "trace",
        loop=_loop(action, proof),
        worst_case=_worst_case(action, proof, bounds, any(w.action == name for w in waivers)),
        bounded=proof.is_bounded,
        bounds=bounds,
        notes=[
            *loose,
            *_notes(action, enforced),
            *(waived.in_words(w) for w in waivers if w.action == name),
        ],
        irreversible=action.irreversible,
        add=advice.for_action(action, by_policy, written, is_read=action.effect == "read"),
    )


def _rollback(action: Action, proof: Proof) -> str:
    if proof.always == "blocked":
        return "never sent"
    if action.undo and action.effect != "read":
        when = Values(action).constant(action.undo.when) if action.undo.when else True
        if when is not False:
            return "yes" if when is True and not action.irreversible else "some calls"
    return "irreversible" if action.irreversible else "no undo"


def _loop(action: Action, proof: Proof) -> str:
    if proof.always or any(bound.ends_calls for bound in proof.bounds):
        return "yes"
    return "repeats only" if action.loops and not action.shadow else "no"


def _worst_case(action: Action, proof: Proof, bounds: list[Bound], is_waived: bool) -> str:
    if proof.always:
        return f"0, always {proof.always}"
    per_run = [each for each in proof.per_run if not any(b.is_within(each) for b in bounds)]
    if not bounds and not per_run:
        return UNBOUNDED
    figures = [*(map(str, bounds) if bounds else [UNBOUNDED]), *map(str, per_run)]
    caps = [f"{number(most)} per call ({name})" for name, most in Values(action).caps().items()]
    if proof.waived:  # a cap may be a hold, which these calls pass
        return "; ".join([*figures, *caps]) + f"; and {proof.waived} waived calls"
    return "; ".join([*figures, *(() if is_waived else caps)])


def _notes(action: Action, proof: Proof) -> list[str]:
    notes = []
    if action.shadow:
        notes.append("It is in shadow mode, so every call is sent.")
    if action.effect == "read":
        odd = next(filter(_cannot_all_be_reads, action.patterns))
        notes.append(f"It is called a read, but `{odd}` matches writes.")
    if not proof.is_bounded:
        notes += proof.gaps
        rules = action.every_rule
        notes += [f"The rule at {rule.place} is in shadow mode." for rule in rules if rule.shadow]
        if can_fake_failure(action):
            notes.append(
                "`outcome.failed` ignores the reply, and a failed call counts for nothing."
            )
        if not notes and action.name:
            notes.append("No limit counts it, and no rule holds or blocks every call.")
        elif not action.name:
            notes.append("Writes that match no action are allowed.")
    elif not proof.always:
        if not any(bound.ends_calls for bound in proof.bounds):
            notes.append("The sum is bounded, but not the number of calls that add nothing to it.")
        if amount := advice.unlimited_amount(action, proof):
            notes.append(f"The number of calls is bounded, but not {amount} in each.")
    return notes
