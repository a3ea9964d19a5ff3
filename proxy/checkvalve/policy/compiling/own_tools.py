"""What differs under `upstream: model`, where Checkvalve sends nothing and only lets a call go."""

from dataclasses import replace

from checkvalve.core import tools
from checkvalve.policy.compiling.expressions import each
from checkvalve.policy.compiling.requests import RequestCompiler
from checkvalve.policy.model import Action, Api

_NOT_SENT = "The agent runs these tools, and Checkvalve cannot call them."
_NOT_WITHHELD = "The agent has a tool's result before Checkvalve does, so it cannot be withheld."
_OF_THE_API = dict.fromkeys(("resources", "credentials", "identity", "breaker"), _NOT_SENT) | {
    "tools": "It is for MCP servers. Block a tool with a rule.",
    **dict.fromkeys(("transcript", "approved_models"), "It belongs in the model's own policy."),
}
_OF_AN_ACTION = {
    **dict.fromkeys(("idempotent", "upstream_key", "reconcile", "undo"), _NOT_SENT),
    **dict.fromkeys(("response_schema", "verify", "summary"), _NOT_WITHHELD),
    "model": "It belongs in the model's own policy.",
}


def fitted(file: RequestCompiler, api: Api) -> Api:
    """Notes what does not go with this kind of upstream, and gives a model's its defaults."""
    _check_matches(file, api)
    if not api.is_model:
        return api
    data = file.data
    actions = [
        (("actions", n), entry, _OF_AN_ACTION) for n, entry in data.get("actions", {}).items()
    ]
    for path, entry, hints in (((), data, _OF_THE_API), *actions):
        for key in (key for key in entry if key in hints):
            file.note((*path, key), f"{key} does not go with `upstream: model`", hints[key])
    if data.get("holds", {}).get("release") == "send":
        file.note(("holds", "release"), "a held tool cannot be sent on approval", _NOT_SENT)
    return replace(
        api,
        unmatched={"read": "allow", "write": "allow", **data.get("unmatched", {})},
        hold_release="retry",
        breaker=None,
        actions={name: _action(action) for name, action in api.actions.items()},
        default_action=_action(api.default_action),
    )


def _action(action: Action) -> Action:
    """A model's second call is no retry of its first, and there is no reply to give it again."""
    if action.name and not action.irreversible:
        action = replace(action, irreversible="The agent ran this tool itself.")
    if not (rule := action.dedupe) or not rule.window:
        return replace(action, repeatable=True)
    then = "block" if rule.then == "replay" else rule.then
    return replace(action, dedupe=replace(rule, then=then, retry=0.0))


def _check_matches(file: RequestCompiler, api: Api) -> None:
    for name, action in api.actions.items():
        written = each(("actions", name, "match"), file.data["actions"][name]["match"])
        for (path, text), pattern in zip(written, action.patterns, strict=True):
            if (pattern.method == tools.PROTOCOL) == api.is_model or file.is_faulty(path):
                continue
            if api.is_model:
                hint = "Write tool NAME, with the name that the model knows."
                file.note(path, f"{text!r} is no tool, and the upstream is a model", hint)
            else:
                hint = "Put it in a file with `upstream: model`. An MCP server's tool is mcp NAME."
                file.note(path, f"{text!r} is for a tool that the agent runs itself", hint)
