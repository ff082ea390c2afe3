"""The manual's links lead somewhere, and its generated parts are current."""

import itertools
import re
import runpy

import pytest

import manual
from programs import ROOT


def links(page):
    inline = (child for token in manual.tokens(page) for child in token.children or ())
    return [link for child in inline if (link := child.attrGet("href") or child.attrGet("src"))]


def anchors(page):
    """As GitHub makes them."""
    pairs = itertools.pairwise(manual.tokens(page))
    titles = (title.content for token, title in pairs if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", manual.PAGES)
def test_links(page):
    for link in links(page):
        if not link.startswith("https://"):
            path, _, anchor = link.partition("#")
            target = (ROOT / page).parent / path if path else ROOT / page
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert set(manual.PAGES) - set(links("README.md")) == {"README.md"}


def test_the_api_reference_is_current():
    expected = runpy.run_path(str(ROOT / "docs/tools/api.py"))["page"]()
    assert (ROOT / "docs/api.md").read_text(encoding="utf-8") == expected, "run `make docs`"
