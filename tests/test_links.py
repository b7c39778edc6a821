"""The manual's links lead somewhere, and its commands install from the clone."""

import re

import pytest

from tests.processes import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@each_page
def test_local_links(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert not [link for link in links if not leads_somewhere(page, link)]


@each_page
def test_no_command_needs_numbamm_to_be_on_an_index(page):
    assert not re.findall(r"pip install \W?numbamm.*", page.read_text("utf-8"))
