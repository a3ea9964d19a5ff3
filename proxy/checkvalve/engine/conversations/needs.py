"""Keeps a server from taking a policy whose rules it would never have the facts for."""

from checkvalve.core.errors import UsageError
from checkvalve.core.run_sources import Dividing
from checkvalve.engine.conversations import origins
from checkvalve.policy.model import Api, Policy


def _need(api: Api) -> str:
    if api.is_model:
        return "judges the tool calls in a model's replies"
    is_asked = origins.are_asked_of(api)
    return "asks where in a conversation a value came from" if is_asked else ""


def check(policy: Policy, dividing: Dividing) -> None:
    """Raises UsageError."""
    if not (api := next(filter(_need, policy.apis.values()), None)):
        return
    missing = [] if dividing.conversations else ["--conversations"]
    if not any(each.transcript for each in policy.apis.values()):
        missing.append("a policy with a `transcript` for the model's API, such as --pack openai")
    if missing:
        raise UsageError(f"{api.file} {_need(api)}, and so needs {', and '.join(missing)}")
