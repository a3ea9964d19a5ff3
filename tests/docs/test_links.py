"""Every link between the pages leads somewhere, and the index lists every page."""

import re

import pytest

from tests.docs.pages import BLOCK, PAGES, ROOT, name

EXAMPLES = sorted((ROOT / "policies").rglob("*.md"))


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    plain = (re.sub(r"\]\(.*?\)", "", heading).lower() for heading in headings)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in plain}


def links(page):
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield link, (page.parent / path).resolve() if path else page, anchor


def leads_somewhere(target, anchor):
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES + EXAMPLES, ids=name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    assert [link for link, *place in links(page) if not leads_somewhere(*place)] == []


def test_the_pages_that_the_source_and_the_packs_name_exist():
    files = [*(ROOT / "proxy").rglob("*.py"), *(ROOT / "policies").rglob("*.yaml")]
    text = "\n".join(file.read_text() for file in files)
    named = set(re.findall(r"\b(docs/[\w/-]+\.md)(?:#([\w-]+))?", text))
    assert named
    assert [(path, at) for path, at in named if not leads_somewhere(ROOT / path, at)] == []


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {target for _, target, _ in links(index)}
    assert [name(page) for page in PAGES if page not in {index, *listed}] == []
