"""Reads the pages at the top of the project and under docs/."""

import shlex

from markdown_it import MarkdownIt

from programs import ROOT

PAGES = [
    str(page.relative_to(ROOT))
    for each in ("*.md", "docs/*.md")
    for page in sorted(ROOT.glob(each))
]


def tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def blocks(page, language):
    """Each one starts with blank lines, so that an error names the line of the page."""
    fences = [token for token in tokens(page) if token.type == "fence" and token.info == language]
    return ["\n" * (fence.map[0] + 1) + fence.content for fence in fences]


def commands(page):
    """The words of each command in the page's shell blocks."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]
