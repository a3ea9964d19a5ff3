"""Reading the manual's pages."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```", re.S | re.M)


def name(page):
    return str(page.relative_to(ROOT))


def blocks(text):
    found = BLOCK.findall(text)
    return [(kind, textwrap.dedent(body) if indent else body) for indent, kind, body in found]
