"""Which kept values are made from a secret, and so are masked under any name.

The call that gave the secret is gone by the time that another is judged on the copy, so this goes
by what the policy's expressions read.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from checkvalve.masking.masker import Masker
from checkvalve.policy.cel_text import chains
from checkvalve.policy.expressions import Expression
from checkvalve.policy.model import Action, Policy


@dataclass(frozen=True)
class SecretCopies:
    fields: set[tuple[str, str]] = field(default_factory=set)  # `memory` or `flow`, and a name
    keys: set[str] = field(default_factory=set)  # the workflows whose key is made from a secret


def secret_copies(policy: Policy) -> SecretCopies:
    if SecretCopies not in policy.derived:
        policy.derived[SecretCopies] = _find(policy)
    found: SecretCopies = policy.derived[SecretCopies]
    return found


def _find(policy: Policy) -> SecretCopies:
    found = SecretCopies()
    for api in policy.apis.values():
        for action in api.actions.values():
            kept = [
                ("memory", action.remember),
                *(("flow", t.remember) for t in action.transitions),
            ]
            found.fields.update(
                (where, name)
                for where, values in kept
                for name, value in values.items()
                if api.masker.hides(name) or _reads_secret([value], action, api.masker)
            )
            for workflow in action.workflows:
                own = (step for step in workflow.transitions if step in action.transitions)
                if _reads_secret((part for step in own for part in step.key), action, api.masker):
                    found.keys.add(workflow.name)
    return found


def _reads_secret(expressions: Iterable[Expression], action: Action, masker: Masker) -> bool:
    return any(
        any(map(masker.hides_below, chain, chain[1:])) or chain[:2] == ("query", "key")
        for expression in expressions
        for reader in expression.with_vars(action.vars)
        for chain in chains(reader.reads)
    )
