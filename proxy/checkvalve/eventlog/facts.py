"""What an event says of a decision: enough to explain it, and to make it again.

It is masked, and long values are clipped. `history.recorded` reads it back.
"""

import re
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from checkvalve.core.call import Call
from checkvalve.core.errors import Unreadable
from checkvalve.core.ids import digest
from checkvalve.core.masking import MASK
from checkvalve.core.values import Repeated
from checkvalve.core.verdicts import Decision, Ref
from checkvalve.eventlog.events import resource_label
from checkvalve.policy.limits import Limit
from checkvalve.policy.model import Action
from checkvalve.policy.secret_copies import secret_copies, without
from checkvalve.policy.workflows import Workflow, last_move
from checkvalve.wire.payload import header_map

if TYPE_CHECKING:
    from checkvalve.engine.turn import Turn

Data = dict[str, Any]

_MOST_SCHEMAS = 10_000
_schema_names: dict[int, tuple[Any, str]] = {}  # by id, which holds while the object is kept


def schema_name(action: Action | None) -> str:
    if action is None or (validator := action.validator) is None:
        return ""
    if id(validator) not in _schema_names:
        if len(_schema_names) > _MOST_SCHEMAS:
            _schema_names.clear()
        _schema_names[id(validator)] = validator, digest(validator.schema)[:12]
    return _schema_names[id(validator)][1]


def measure(limit: Limit) -> list[Any]:
    """A recorded total stands only for a limit that measures the same."""
    return [limit.sum and limit.sum.source, limit.window]


def remembers(workflow: Workflow) -> list[str]:
    return sorted({name for step in workflow.transitions for name in step.remember})


def masked_url(turn: "Turn") -> str:
    url, call, masker = turn.record.url, turn.call, turn.api.masker
    paths = [call.inputs.get("path", {}), *(sighting.path for sighting in turn.sightings)]
    secrets = [value for path in paths for name, value in path.items() if masker.hides(name)]
    if not secrets:
        return url
    parts = [part for secret in secrets for part in secret.split("/") if part]
    origin, target = url[: len(call.request.origin)], url[len(call.request.origin) :]
    return origin + re.sub(
        r"(?<=/)[^/?]+", lambda s: MASK if any(p in unquote(s[0]) for p in parts) else s[0], target
    )


def _secret_params(turn: "Turn") -> set[str]:
    """Those that are secrets only in a URL, such as `key`."""
    names, masker = turn.call.inputs.get("query") or (), turn.api.masker
    return {name for name in names if name.isalpha() and masker.target(f"?{name}=").endswith(MASK)}


def masked_args(turn: "Turn", *, clip: bool = True) -> Any:
    return without(turn.api.masker.mask(turn.call.args, clip=clip), _secret_params(turn))


def evidence(turn: "Turn") -> Data:
    masker, decision = turn.api.masker, turn.decision
    raw = _given(turn)
    facts = masker.mask(raw)
    if "headers" in turn.call.inputs:
        raw["headers"] = header_map(turn.call.request.headers)
        facts["headers"] = dict(masker.headers(raw["headers"].items()))
    _mask_copies(turn, facts, raw)
    _add_derived(turn, facts, raw)
    seen: Data = {"policy": turn.policy_hash, "facts": facts}
    if decision and decision.fired:
        seen["fired"] = _fired(turn, decision)
    if decision and _is_first(turn, decision):
        seen["decided"], facts["request"] = decision.verdict, _request(turn)
    return seen


def _is_first(turn: "Turn", decision: Decision) -> bool:
    """A whole decision, on the facts that are here, and not one after an approval or a send."""
    if decision.needs_more or decision.overruled or turn.record.approved or turn.record.attempts:
        return False
    return bool(decision.scopes) and decision.scopes[0]["state"] is turn.facts.state


def _given(turn: "Turn") -> Data:
    call, facts = turn.call, turn.facts
    raw = {n: v for n, v in call.inputs.items() if n != "headers" and (v or n == "body")}
    if call.run_facts:
        raw["run"] = call.run_facts
    if facts.state:
        raw["state"] = facts.state
    if call.other_readings:
        states = facts.other_states or [{}] * len(call.other_readings)
        raw["others"] = [
            {
                "operation": str(r.operation or r.method),
                "action": r.action,
                "args": r.args,
                "state": s,
            }
            for r, s in zip(call.other_readings, states, strict=True)
        ]
    if turn.api.reground:
        raw["blind_writes"] = facts.blind_writes
    if facts.unapproved_model:
        raw["unapproved_model"] = facts.unapproved_model
    return raw


def _mask_copies(turn: "Turn", facts: Data, raw: Data) -> None:
    """Secrets that their names do not give away. `raw` gets them under a name that does."""
    policy, names = turn.run.policy, _secret_params(turn)
    copies = [raw["query"][name] for name in names]
    for holder in (facts, *facts.get("others", ())) if names else ():
        holder |= {n: without(holder[n], names) for n in ("query", "args") if n in holder}
    if policy and (memory := raw.get("run", {}).get("memory")):
        names = secret_copies(policy).memory
        copies += [memory[name] for name in names & memory.keys()]
        facts["run"]["memory"] = without(facts["run"]["memory"], names)
    if copies:
        raw["secret"] = copies


def _add_derived(turn: "Turn", facts: Data, raw: Data) -> None:
    """Values and names that were computed, and so may hold a secret under any name."""
    known, decision, policy = turn.facts, turn.decision, turn.run.policy
    shares = decision.shares if decision else []
    values = decision.vars if decision else {}
    if not (known.fetched or known.machines or shares or values):
        return
    derived: Data = {
        "vars": values and [values],
        "params": [list(ref.params) for ref in known.fetched],
        "believed": [belief.watched for belief in known.beliefs.values()],
        "when_held": known.when_held and [known.when_held.get(ref) for ref in known.fetched],
        "machines": [[machine.key, machine.flow] for machine in known.machines.values()],
        "per": [share.per for share in shares],
    }
    foreign = {ref.api for ref in known.fetched} - {turn.api.name}
    for masker in (turn.api.masker, *(policy.apis[name].masker for name in foreign if policy)):
        is_own = masker is turn.api.masker
        # Item by item, as these lists must stay whole.
        derived = {k: [masker.mask(i, clip=is_own) for i in v] for k, v in derived.items() if v}
        derived = masker.scrub(derived, [raw, values])
        if not is_own:  # another API's resource has that API's `redact`
            for name in facts.keys() & {"state", "others"}:
                facts[name] = masker.mask(facts[name], clip=False)

    if values:
        facts["vars"] = derived["vars"][0]
    if known.fetched:
        _add_resources(turn, facts, derived)
    if known.machines:
        facts["machines"] = [
            {
                "workflow": m.workflow,
                "key": key,
                "state": m.state,
                "flow": without(flow, secret_copies(policy).flows[m.workflow]) if policy else {},
                "visits": m.visits,
                "remembers": policy and remembers(policy.workflows[m.workflow]),
                "call": last_move(m).get("call"),
            }
            for m, (key, flow) in zip(known.machines.values(), derived["machines"], strict=True)
        ]
    if shares:
        facts["limits"] = [
            {
                "limit": share.limit,
                "counter": share.counter,
                "per": per,
                "adds": share.amount,
                "used": known.used.get(share.counter),
                "measure": policy and measure(policy.limits[share.limit]),
            }
            for share, per in zip(shares, derived["per"], strict=True)
        ]


def _add_resources(turn: "Turn", facts: Data, derived: Data) -> None:
    known, policy = turn.facts, turn.run.policy
    places = {}
    for number, state in enumerate([known.state, *known.other_states]):
        for name, value in state.items():
            places[id(value)] = [number, name]
            if isinstance(value, list):
                places |= {id(item): [number, name, at] for at, item in enumerate(value)}
    resources: dict[Ref, Data] = {}
    for at, (ref, value) in enumerate(known.fetched.items()):
        entry: Data = {
            "ref": [ref.api, ref.resource, derived["params"][at]],
            "in": None if value is None else places.get(id(value), []),  # where in `state`
        }
        if policy:
            resource = policy.resource(ref)
            entry |= {"read": str(resource.read.pattern), "watch": resource.watch}
        if ref in known.when_held:
            entry["when_held"] = derived["when_held"][at]
        resources[ref] = entry
    facts["resources"] = list(resources.values())
    if known.beliefs:
        believed = zip(known.beliefs.items(), derived["believed"], strict=True)
        facts["beliefs"] = [
            {
                "resource": resource_label(resources[ref]),
                "api": ref.api,
                "watched": watched,
                "read_at": belief.read_at,
                "call": belief.call,
            }
            for (ref, belief), watched in believed
            if ref in resources
        ]


def _fired(turn: "Turn", decision: Decision) -> list[Data]:
    actions = [turn.api.actions[call.action] for call in turn.calls if call.action]
    rules = [rule for action in actions for rule in action.rules]
    rules += [rule for action in actions for step in action.transitions for rule in step.rules]
    places = {rule.name: rule.place for rule in rules}
    return [{**asdict(fired), "place": places.get(fired.name)} for fired in decision.fired]


def _request(turn: "Turn") -> Data:
    """What it takes, beside the URL and the facts, to match the call again."""
    call, payload, policy = turn.call, turn.payload, turn.run.policy
    request = {
        "began": turn.facts.now,
        "time": int(call.time),
        "is_write": call.effect == "write",
        "base": turn.base.path,
        "overrides": turn.api.masker.mask(payload.method_overrides()),
        "protocols": sorted(turn.api.protocols),
        "guess": turn.message.is_guess,
        "form": bool(payload.form),
        "schema": schema_name(turn.api.actions.get(call.action or "")),
        "remembered": call.run_facts and policy and policy.remembered,
        "unread": not isinstance(call.request.body, bytes),  # it streams past, or is too large
    }
    if call.operation or call.other_readings:
        request["readings"] = turn.api.masker.mask([_reading(turn, r) for r in turn.calls])
    if payload.form or payload.query:
        request["repeated"] = turn.api.masker.mask(list(_repeated(call.inputs, [], turn)))
    if not call.args and call.request.body:
        try:
            payload.inputs({"args"})
        except Unreadable:
            request["unread"] = True
    return {name: value for name, value in request.items() if value}


def _reading(turn: "Turn", call: Call) -> Data:
    op = call.operation
    return {
        "operation": op and [op.protocol, op.name, op.effect, op.label, op.plumbing],
        "own_args": bool(op and op.args is not None),
        "schema": schema_name(turn.api.actions.get(call.action or "")),
    }


def _repeated(value: Any, path: list[Any], turn: "Turn") -> Iterator[list[Any]]:
    """Where a field was given twice, which JSON would show as an ordinary list."""
    if isinstance(value, Repeated):
        yield path
    elif isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            if not isinstance(item, str) and not turn.api.masker.hides(str(name)):
                yield from _repeated(item, [*path, name], turn)
