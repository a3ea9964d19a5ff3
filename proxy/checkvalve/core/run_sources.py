"""How a server divides a caller's run: `--run-from`, `--conversations` and `--brief`."""

import re
from dataclasses import dataclass

REQUEST_HEADER = "Checkvalve-Request"  # the shims send these two
REQUEST_META = "checkvalve/request"

_NAMED = re.compile(r"(header|baggage):\s*([\w!#$%&'*+.^`|~-]+)", re.ASCII | re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Dividing:
    sources: tuple[str, ...] = ()
    conversations: bool = False
    brief: bool = False

    @property
    def divides(self) -> bool:
        return self.conversations or bool(self.sources)

    @property
    def needs_stamps(self) -> bool:
        """Whether the shims are to name the request that the agent's server is working on."""
        return self.conversations or "request" in self.sources


def run_source(text: str) -> str:
    """One value of `--run-from`, in its plain spelling. Raises ValueError."""
    if (word := text.strip().lower()) in ("trace", "request"):
        return word
    if not (found := _NAMED.fullmatch(text.strip())):
        raise ValueError(f"{text!r} is no source; write header:NAME, baggage:KEY, trace or request")
    if word.startswith("header:") and found[2].lower().startswith("checkvalve-"):
        raise ValueError(
            "Checkvalve-Run needs no option, and Checkvalve's other headers name no run"
        )
    kind = found[1].lower()
    return f"{kind}:{found[2].lower() if kind == 'header' else found[2]}"
