"""What can be known of an action's expressions without a call."""

import re
from collections.abc import Sequence
from typing import Any

from checkvalve.core.values import ABSENT
from checkvalve.policy import cel_text
from checkvalve.policy.cel_text import Chain, chains
from checkvalve.policy.expressions import EvaluationError, Expression
from checkvalve.policy.model import Action
from checkvalve.policy.rules import Rule

AGENT = "agent"
_ORIGINS = ("the conversation",)
_AMOUNT = re.compile(r"amount|total|price|cents|quantity", re.IGNORECASE)


class Values:
    def __init__(self, action: Action) -> None:
        self._action = action
        schema = action.validator.schema if action.validator else None
        self._schema = _plain(schema)

    def _closure(self, expression: Expression) -> list[Expression]:
        return expression.with_vars(self._action.vars)

    def inputs(self, expression: Expression) -> set[Chain]:
        read = (chain for part in self._closure(expression) for chain in chains(part.reads))
        asks = any(part.asks_origins for part in self._closure(expression))
        return {chain for chain in read if chain[0] != "vars"} | ({_ORIGINS} if asks else set())

    def constant(self, expression: Expression) -> Any:
        """Its value if that is the same for every call, or else ABSENT."""
        if self.inputs(expression):
            return ABSENT
        needed, known = self._closure(expression), dict[str, Any]()
        try:
            for name, value in self._action.vars.items():
                if value in needed:
                    known[name] = value.value({"vars": known})
            return expression.value({"vars": known})
        except EvaluationError:
            return ABSENT

    def always(self, rules: Sequence[Rule]) -> str | None:
        """`blocked` or `held`, if these rules say so of every call."""
        kinds = {
            rule.kind
            for rule in rules
            if not rule.shadow and self.constant(rule.condition) is (rule.kind != "require")
        }
        return "blocked" if kinds - {"hold"} else "held" if kinds else None

    def field(self, name: str) -> dict[str, Any]:
        return _plain(self._schema.get("properties", {}).get(name))

    def _is_required(self, name: str) -> bool:
        required = self._schema.get("required")
        return isinstance(required, list) and name in required

    def per(self, keys: Sequence[Expression]) -> list[str] | None:
        """What there is one counter for; None if an agent can make up ever new ones."""
        names = []
        for chain in sorted({chain for key in keys for chain in self.inputs(key)}):
            if chain == ("call", "agent"):
                names.append(AGENT)
            elif chain[:2] == ("run", "labels"):  # only an operator sets these
                names.append(" ".join(["label", *chain[2:3]]))
            elif (
                chain[0] == "args" and chain[1:] and self.field(chain[1]).keys() & {"enum", "const"}
            ):
                names.append(".".join(chain))
            elif chain != ("call", "action"):
                return None
        return names

    def _required_argument(self, expression: Expression) -> str | None:
        """The argument that an expression merely passes on, if every call must give it."""
        source = str(expression)
        if source.startswith("vars.") and (value := self._action.vars.get(source[5:])):
            return self._required_argument(value)
        name = cel_text.passed_argument(source)
        return name if name and self._is_required(name) else None

    def least(self, expression: Expression) -> float:
        """The least that a sum adds, as far as the schema shows."""
        name = self._required_argument(expression)
        field = self.field(name) if name else {}
        above: Any = field.get("exclusiveMinimum")
        if type(above) not in (int, float):  # older drafts have a flag here
            above = 0
        elif field.get("type") == "integer":
            above = above // 1 + 1
        return float(max(0, field.get("minimum", 0), above))

    def has_free_branch(self, expression: Expression) -> bool:
        """The policy itself counts some calls as 0, such as those that leave the amount out."""
        if self._required_argument(expression):
            return False
        return any(cel_text.may_give_zero(part.source) for part in self._closure(expression))

    def measures(self, expression: Expression) -> bool:
        """The action is known to take each argument that the expression itself names."""
        if expression.reads.keys() & {"query", "body", "headers"}:
            return False
        named = expression.reads.get("args", {})
        taken = {name for value in self._own() for name in value.reads.get("args") or ()}
        return named is not None and all(self.field(name) or name in taken for name in named)

    def _own(self) -> list[Expression]:
        rules = (rule for rule in self._action.rules if not rule.is_top_level)
        return [*self._action.vars.values(), *(rule.condition for rule in rules)]

    def caps(self) -> dict[str, float]:
        """The most that a value can be in one call that no person sees."""
        found = [
            (f"args.{name}", self.field(name)["maximum"])
            for name in self._schema.get("properties", {})
            if self._is_required(name)
            and self.field(name).get("type") in ("integer", "number")
            and "maximum" in self.field(name)
        ]
        for rule in self._action.rules:
            test = cel_text.threshold(str(rule.condition))
            if test and not rule.shadow and test[1] == ("<" if rule.kind == "require" else ">"):
                found.append((test[0], test[2]))
        return {name: min(most for other, most in found if other == name) for name, _ in found}

    def amount(self) -> str | None:
        """A guess by name, for advice only: the value that says how large a call is."""
        numbers = [
            f"args.{name}"
            for name in self._schema.get("properties", {})
            if self._is_required(name) and self.field(name).get("type") in ("integer", "number")
        ]
        named = [*self.caps(), *numbers]
        return next((name for name in named if _AMOUNT.search(name)), None)


def _plain(schema: Any) -> dict[str, Any]:
    """Older drafts ignore whatever stands beside a $ref."""
    return schema if isinstance(schema, dict) and "$ref" not in schema else {}
