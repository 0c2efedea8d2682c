"""The docs lead only to pages, headings and source files that exist."""

import re
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
PAGES = [REPOSITORY / "README.md", REPOSITORY / "CHANGELOG.md", *sorted(REPOSITORY.glob("docs/*.md"))]


def without_code_blocks(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", without_code_blocks(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_broken(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return not target.exists() or bool(anchor and anchor not in anchors(target))


@pytest.mark.parametrize("link", ["no-such-page.md", "README.md#no-such-heading", "#no-such-heading"])
def test_a_broken_link_is_recognised(link):
    assert is_broken(link, REPOSITORY / "README.md")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", without_code_blocks(page))
    assert [link for link in links if is_broken(link, page)] == []


@pytest.mark.parametrize("name", ["architecture.md", "backends.md", "contributing.md"])
def test_the_contributors_pages_name_only_files_that_exist(name):
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", without_code_blocks(REPOSITORY / "docs" / name))
    assert paths
    roots = (REPOSITORY, REPOSITORY / "boxd", REPOSITORY / "boxd/console/page")
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []
