"""The reads that AWS's REST services take as a POST, where only the path tells them from writes.

`python -m tests.sweeps.botocore_models` writes the list from botocore's models.
"""

import re
from functools import cache
from importlib import resources

from checkvalve.core.http import Request

# One segment, and none that a server would resolve to another path.
_LABEL = r"(?!(?:\.|%2[eE]){1,2}(?:/|\?|$))[^/?;\\]+"
_PAGING = r"(?:&(?:max-results|next-token|MaxResults|NextToken)=[^&]*)*"


@cache
def _templates() -> dict[str, list[str]]:
    lines = resources.files(__package__).joinpath("aws_reads.txt").read_text().splitlines()
    return {service: paths for service, *paths in map(str.split, lines)}


def _regex(template: str) -> str:
    path, _, query = template.partition("?")
    fixed = _LABEL.join(map(re.escape, path.rstrip("/").split("{}"))) + "/?"
    return fixed + (rf"\?{re.escape(query)}=?{_PAGING}" if query else r"(?:\?.*)?")


@cache
def _reads_of(service: str) -> re.Pattern[str]:
    return re.compile("|".join(map(_regex, _templates()[service])))


def is_read(service: str, request: Request) -> bool:
    is_listed = request.method == "POST" and service in _templates()
    return is_listed and bool(_reads_of(service).fullmatch(request.target))
