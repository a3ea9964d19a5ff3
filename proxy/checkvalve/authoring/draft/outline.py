"""What a schema says of a value's fields, worked out only as far as it is asked."""

from functools import cached_property
from typing import Any

from checkvalve.authoring.draft.openapi_schemas import References, is_true, mapping, sequence

_MOST_PARTS = 100


class Outline:
    """All branches of allOf, anyOf and oneOf count together."""

    def __init__(
        self,
        schema: Any = None,
        references: References | None = None,
        known: dict[str, "Outline"] | None = None,
    ) -> None:
        self._schema, self._references = schema, references or References(schema)
        self._known = {} if known is None else known

    def of(self, schema: Any) -> "Outline":
        """Of another schema in the same document. Equal references share one outline."""
        outline = Outline(schema, self._references, self._known)
        if mapping(schema).keys() == {"$ref"}:
            return self._known.setdefault(str(schema["$ref"]), outline)
        return outline

    @cached_property
    def _parts(self) -> list[dict[str, Any]]:
        parts: list[dict[str, Any]] = []
        pending = [self._schema]
        while pending and len(parts) < _MOST_PARTS:
            parts.append(part := self._references.follow(pending.pop(0)))
            pending += [s for key in ("allOf", "anyOf", "oneOf") for s in sequence(part.get(key))]
        return parts

    def _said(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self._parts if keyword in part]

    def _one_of(self, schemas: list[Any]) -> "Outline":
        return self.of(schemas[0] if len(schemas) == 1 else {"anyOf": schemas})

    @cached_property
    def fields(self) -> dict[str, "Outline"]:
        found: dict[str, list[Any]] = {}
        for properties in self._said("properties"):
            for name, schema in mapping(properties).items():
                found.setdefault(name, []).append(schema)
        return {name: self._one_of(schemas) for name, schemas in found.items()}

    @cached_property
    def items(self) -> "Outline":
        return self._one_of(self._said("items"))

    @cached_property
    def _types(self) -> set[str]:
        return {str(kind) for said in self._said("type") for kind in sequence(said) or [said]}

    @property
    def kinds(self) -> set[str]:
        """Its types, but for null."""
        return (self._types - {"null"}) | ({"object"} if self.fields else set())

    @property
    def is_plain(self) -> bool:
        return bool(self.kinds) and not self.kinds & {"object", "array"}

    @property
    def is_nullable(self) -> bool:
        said = self._said("nullable") + self._said("x-nullable")
        return "null" in self._types or any(map(is_true, said))

    @property
    def is_read_only(self) -> bool:
        return any(map(is_true, self._said("readOnly")))

    @property
    def choices(self) -> list[Any]:
        return [*self._said("const"), *(c for said in self._said("enum") for c in sequence(said))]

    @property
    def format(self) -> str:
        return str(next(iter(self._said("format")), ""))

    @property
    def required(self) -> set[str]:
        """In any of its branches."""
        return {str(name) for said in self._said("required") for name in sequence(said)}
