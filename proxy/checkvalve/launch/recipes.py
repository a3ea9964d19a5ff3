"""The frameworks that keep a tool's error, and so a refusal, from the model."""

from collections.abc import Mapping
from typing import NamedTuple

from checkvalve.launch.clients import Runtime
from checkvalve.launch.runtimes import find_packages


class _Framework(NamedTuple):
    name: str  # its heading in the manual
    package: str
    default: str
    fix: str


_ENDS_THE_TURN = "A tool's exception ends the turn."
_FRAMEWORKS: dict[Runtime, list[_Framework]] = {
    "python": [
        _Framework(
            "openai-agents",
            "openai-agents",
            "The model reads only that an error occurred.",
            "Use --brief, or set failure_error_function.",
        ),
        _Framework("LangGraph", "langgraph", _ENDS_THE_TURN, "Add ToolErrorMiddleware."),
        _Framework("pydantic-ai", "pydantic-ai-slim", _ENDS_THE_TURN, "Raise ToolFailed."),
    ],
    "node": [
        _Framework(
            "AI SDK",
            "ai",
            "The model reads only the message that the tool throws.",
            "Use --brief, or throw the reply's body.",
        )
    ],
}


def find_recipes(programs: Mapping[Runtime, str]) -> list[dict[str, str]]:
    """For the frameworks that the agent's Python and Node have."""
    found: list[_Framework] = []
    for runtime, known in _FRAMEWORKS.items():
        if runtime in programs:
            packages = find_packages(runtime, programs[runtime], [it.package for it in known])
            found += [it for it in known if it.package in packages]
    return [
        {
            "framework": it.name,
            "default": it.default,
            "fix": it.fix,
            "recipe": f"docs/frameworks.md#{it.name.lower().replace(' ', '-')}",
        }
        for it in found
    ]
