"""Loads policies without their secrets."""

import re
from collections.abc import Iterator, Mapping, Sequence

from checkvalve.policy.loader import load
from checkvalve.policy.model import Policy
from checkvalve.policy.reading.document import Document, PolicyError
from checkvalve.policy.reading.shape import suggestion
from checkvalve.policy.sources import Source

_VARIABLE = re.compile(r"\$\{\s*env\.(\w+)\s*\}")


def load_offline(
    sources: Sequence[Source], env: Mapping[str, str], upstreams: Mapping[str, str] | None = None
) -> Policy:
    """A variable that `env` lacks gets a stand-in that fits its place."""
    stand_ins = dict(pair for source in sources for pair in _stand_ins(source))
    return load(sources, upstreams, stand_ins | {name: v for name, v in env.items() if v})


def check_state(policy: Policy, workflow: str, state: str) -> None:
    """Raises ValueError with the cause and a hint."""
    if workflow not in policy.workflows:
        raise ValueError(
            f"there is no workflow {workflow!r}", suggestion(workflow, policy.workflows)
        )
    if state not in (states := policy.workflows[workflow].states):
        raise ValueError(f"{workflow} has no state {state!r}", suggestion(state, states))


def limit_named(policy: Policy, name: str) -> str:
    """The API may be left out. Raises ValueError with the cause and a hint."""
    found = [full for full in policy.limits if name in (full, full.partition(".")[2])]
    if len(found) != 1:
        cause = f"several APIs have a limit {name!r}" if found else f"there is no limit {name!r}"
        raise ValueError(cause, suggestion(name, found or policy.limits))
    return found[0]


def _stand_ins(source: Source) -> Iterator[tuple[str, str]]:
    text = source.content.replace(b"\0", b"").decode(errors="replace")  # it may be UTF-16
    if not (names := _VARIABLE.findall(text)):
        return
    yield from ((name, _word(name)) for name in names)
    try:
        data = Document(source.file, source.content).data
    except PolicyError:
        return  # `load` reports it, with the other files' mistakes
    written = data.get("upstream") if isinstance(data, dict) else None
    for url in map(str, written if isinstance(written, list) else [written]):
        for found in _VARIABLE.finditer(url):
            if found.start() == 0:
                yield found[1], f"https://{_word(found[1])}.invalid"
            elif url[: found.start()].endswith(":"):
                yield found[1], "8443"


def _word(name: str) -> str:
    return name.lower().replace("_", "-")
