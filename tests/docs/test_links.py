"""Every relative link in the manual leads somewhere, and every module that it names exists."""

import re
from urllib.parse import unquote, urlsplit

import pytest

from docs.pages import FENCED, PAGES
from support import CHECKOUT


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def links(page):
    """Each as the file that it leads to, and the anchor in it."""
    for target in re.findall(r"\]\(([^)\s]+)", re.sub(r"`[^`\n]*`", "", prose(page))):
        if not (url := urlsplit(target)).scheme:
            yield (page.parent / unquote(url.path)).resolve() if url.path else page, url.fragment


def anchors(page):
    """As GitHub makes them from the headings."""
    found = set()
    for heading in re.findall(r"^#+ (.*)", prose(page), re.M):
        anchor = stem = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        repeats = 0
        while anchor in found:
            anchor = f"{stem}-{(repeats := repeats + 1)}"
        found.add(anchor)
    return found


def broken(page):
    return [
        f"{target.name}#{anchor}".rstrip("#")
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(CHECKOUT)))
def test_links_and_anchors_exist(page):
    assert broken(page) == []


def test_named_modules_exist():
    tops = [CHECKOUT / top for top in (".", "cowfs", "cli/cowfs_cli", "store/cowfs_store", "tests")]
    named = {name for page in PAGES for name in re.findall(r"`(\w+/[\w/]+\.py)`", prose(page))}
    assert named and [name for name in named if not any((t / name).exists() for t in tops)] == []


def test_a_missing_file_or_heading_is_noticed(tmp_path):
    (page := tmp_path / "a.md").write_text(
        "# A `b`, c\n[1](#a-b-c) [`2`](b.md) [3](a.md#d) `[4](c.md)`\n```sh\n# d\n```\n"
    )
    assert broken(page) == ["b.md", "a.md#d"]


def test_the_index_lists_every_page():
    index = CHECKOUT / "docs/README.md"
    listed = {index, *(target for target, _ in links(index))}
    assert [
        page for page in PAGES if page.is_relative_to(index.parent) and page not in listed
    ] == []
