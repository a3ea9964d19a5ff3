"""Compiles limits and workflows, which may name the actions of any file, and ties them to those."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from checkvalve.policy.compiling.compiler import Compiler
from checkvalve.policy.compiling.expressions import DECIDING, each
from checkvalve.policy.limits import Limit
from checkvalve.policy.model import Action, Api
from checkvalve.policy.reading.document import Path
from checkvalve.policy.reading.shape import suggestion
from checkvalve.policy.workflows import Deadline, Transition, Workflow

ActionId = tuple[str, str]

_STEPPING = (*DECIDING, "flow")


class Linker:
    """Joins the policy files: what refers to another API, and limits and workflows."""

    def __init__(self, apis: dict[str, Api]) -> None:
        self._apis = apis
        self._limited: dict[ActionId, list[Limit]] = {}
        self.limits: dict[str, Limit] = {}
        self.workflows: dict[str, Workflow] = {}

    def add(self, file: Compiler) -> None:
        for name, entry in file.data.get("limits", {}).items():
            self._add_limit(file, ("limits", name), entry)
        for name, entry in file.data.get("workflows", {}).items():
            if name in self.workflows:
                hint = "Workflows are shared by all files, so each needs a name of its own."
                file.note(("workflows", name), f"the workflow {name!r} is defined twice", hint)
            self.workflows[name] = self._workflow(file, ("workflows", name), entry)

    def linked(self) -> dict[str, Api]:
        def link(api: str, action: Action) -> Action:
            name = (api, action.name)
            workflows = [
                w
                for w in self.workflows.values()
                if name in {(t.api, t.action) for t in w.transitions}
            ]
            steps = [t for w in workflows for t in w.transitions if (t.api, t.action) == name]
            limits = tuple(self._limited.get(name, ()))
            return replace(
                action, limits=limits, workflows=tuple(workflows), transitions=tuple(steps)
            )

        return {
            name: replace(
                api,
                actions={key: link(name, action) for key, action in api.actions.items()},
                default_action=link(name, api.default_action),
            )
            for name, api in self._apis.items()
        }

    def _action(self, file: Compiler, path: Path, text: str) -> ActionId | None:
        api, _, name = text.rpartition(".")
        api = api or file.name
        if api in self._apis and name in self._apis[api].actions:
            return api, name
        known = [
            action if other.name == file.name else f"{other.name}.{action}"
            for other in self._apis.values()
            for action in other.actions
        ]
        is_unread = api not in self._apis and not file.has_all_peers
        if not is_unread and not file.document.is_mended(("actions",)):
            file.note(path, f"there is no action {text!r}", suggestion(text, known))
        return None

    def _fields(self, actions: Sequence[ActionId]) -> dict[str, set[str]]:
        """The names that at least one of these actions defines."""
        found = [self._apis[api].actions[name] for api, name in actions if name]
        return {
            "state": {name for action in found for name in action.state},
            "vars": {name for action in found for name in action.vars},
            "path": {name for action in found for p in action.patterns for name in p.names},
        }

    def _add_limit(self, file: Compiler, path: Path, entry: dict[str, Any]) -> None:
        if "actions" in entry:
            named = [
                self._action(file, at, t) for at, t in each((*path, "actions"), entry["actions"])
            ]
            actions = list(dict.fromkeys(filter(None, named)))
        else:
            own = self._apis[file.name].actions.values()
            actions = [(file.name, ""), *((file.name, a.name) for a in own if a.effect != "read")]
        fields = self._fields(actions) if actions else {}
        total = None
        if "sum" in entry:
            total = file.expression((*path, "sum"), entry["sum"], (*DECIDING, "response"), fields)
        beside_sum = {
            key: file.expression((*path, key), entry[key], names, fields)
            for key, names in (("once", (*DECIDING, "response")), ("estimate", DECIDING))
            if key in entry
        }
        for key in () if total and "response" in total.reads else beside_sum:
            file.note((*path, key), f"{key} needs a sum that names response", "Remove it.")
        limit = Limit(
            name=f"{file.name}.{path[-1]}",
            max=entry["max"],
            sum=total,
            per=file.expressions((*path, "per"), entry.get("per", []), DECIDING, fields),
            window=file.span((*path, "window"), entry["window"]) if "window" in entry else None,
            then=entry.get("then", "block"),
            writes_only="actions" not in entry,
            **beside_sum,
        )
        self.limits[limit.name] = limit
        for action in actions:
            self._limited.setdefault(action, []).append(limit)

    def _workflow(self, file: Compiler, path: Path, entry: dict[str, Any]) -> Workflow:
        steps = each((*path, "transitions"), entry["transitions"])
        remembered = {name for _, step in steps for name in step.get("remember", ())}
        transitions = [self._transition(file, path, entry, *step, remembered) for step in steps]
        deadlines = {
            state: Deadline(
                file.span((*path, "deadlines", state, "after"), d["after"]), d.get("to")
            )
            for state, d in entry.get("deadlines", {}).items()
        }
        workflow = Workflow(
            str(path[-1]), entry["initial"], tuple(transitions), deadlines, entry.get("max_visits")
        )
        lost = workflow.unreachable()
        reachable = [state for state in workflow.states if state not in lost]
        uses = [
            ((*at, "from"), s)
            for (at, _), t in zip(steps, transitions, strict=True)
            for s in t.sources
        ]
        is_mended = any(at[:2] == path for at in file.document.mended)
        for at, state in uses + [((*path, "deadlines", state), state) for state in deadlines]:
            if state not in reachable and not is_mended:
                cause = f"the state {state!r} cannot be reached from {workflow.initial!r}"
                file.note(at, cause, suggestion(state, reachable))
        return workflow

    def _transition(
        self,
        file: Compiler,
        owner: Path,
        workflow: dict[str, Any],
        path: Path,
        entry: dict[str, Any],
        remembered: set[str],
    ) -> Transition:
        action = self._action(file, (*path, "action"), entry["action"])
        fields = {**(self._fields([action]) if action else {}), "flow": remembered}
        keyed, source = (path, entry) if "key" in entry else (owner, workflow)
        if "key" not in source:
            hint = "Add key to the workflow, such as key: args.ticket."
            file.note(path, "the transition has no key, and nor has its workflow", hint)
        rules = each((*path, "rules"), entry.get("rules", []))
        settling = (*_STEPPING, "response", "after")
        return Transition(
            *(action or ("", "")),
            route=str(self._apis[action[0]].actions[action[1]].patterns[0]) if action else "",
            sources=tuple(state for _, state in each(path, entry["from"])),
            target=entry["to"],
            key=file.expressions((*keyed, "key"), source.get("key", []), DECIDING, fields),
            agents=tuple(agent for _, agent in each(path, entry.get("agents", []))),
            rules=tuple(file.rule(at, rule, fields, _STEPPING) for at, rule in rules),
            remember={
                name: file.expression((*path, "remember", name), text, settling, fields)
                for name, text in entry.get("remember", {}).items()
            },
        )
