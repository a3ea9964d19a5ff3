"""What is no mistake in a policy, and yet is seldom what its author wants."""

from checkvalve.policy.model import Api


def warnings_for(api: Api) -> list[str]:
    tools = [
        action.name
        for action in api.actions.values()
        if action.effect != "read"
        and any(pattern.method == "mcp" for pattern in action.patterns)
        and not any(action.patterns == (r.read.pattern,) for r in api.resources.values())
        and not (action.outcome.expressions or action.idempotent)
        and not (action.reconcile and action.reconcile.settle is not None)
    ]
    if not tools:
        return []
    return [
        f"every tool error of {', '.join(tools)} will be an unknown outcome, and its retry will "
        "wait for a person. Where an error leaves no effect, add "
        "`outcome: {failed: response.error}` to the action, or to the API."
    ]
