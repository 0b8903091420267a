"""What the pages point at exists: files, headings, source files and the Python interface."""

import inspect
import re
from functools import cache
from operator import attrgetter
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

import auditor_client
import provider_client
from tests.docs.examples import PAGES, ROOT

_SOURCE_FILE = re.compile(r"([\w.]+)/[\w./-]+\.(?:py|proto|toml|service|cfg|template)")
_CALL = re.compile(r"([\w.]+)\((.*)\)")


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def spans(page):
    return [span for token in tokens(page) for span in token.children or ()]


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = [
        "".join(span.content for span in token.children)
        for before, token in zip(tokens(page), tokens(page)[1:], strict=False)
        if before.type == "heading_open"
    ]
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def broken_links(page):
    broken = []
    for link in filter(None, (s.attrs.get("href") or s.attrs.get("src") for s in spans(page))):
        url = urlsplit(link)
        target = page.parent / unquote(url.path) if url.path else page
        has_heading = url.fragment and target.suffix == ".md"
        if not url.scheme and (
            not target.exists() or (has_heading and url.fragment not in anchors(target))
        ):
            broken.append(link)
    return broken


def test_a_missing_file_heading_or_picture_is_a_broken_link(tmp_path):
    (page := tmp_path / "a.md").write_text(
        "# The `tnc` rule: 1\n\n| x |\n|---|\n| [a](a.md#the-tnc-rule-1) [b](b.md) |\n\n"
        "[c](#gone) ![d](d.png) [e](https://example.org/e.md)"
    )
    assert broken_links(page) == ["b.md", "#gone", "d.png"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_and_every_named_source_file_exists(page):
    named = [_SOURCE_FILE.fullmatch(s.content) for s in spans(page) if s.type == "code_inline"]
    ours = [each[0] for each in named if each and (ROOT / each[1]).is_dir()]
    assert broken_links(page) + [each for each in ours if not (ROOT / each).exists()] == []


@pytest.mark.parametrize("package", [auditor_client, provider_client])
def test_the_api_reference_has_every_public_name_and_only_real_arguments(package):
    sections = (ROOT / "docs/reference/api.md").read_text("utf-8").split("\n## ")
    (section,) = (each for each in sections if each.startswith(f"`{package.__name__}`"))
    shown = re.findall("`(.+?)`", section)
    assert set(package.__all__) - {each.partition("(")[0] for each in shown} == set()
    for call in filter(None, map(_CALL.fullmatch, shown)):
        parameters = inspect.signature(attrgetter(call[1])(package)).parameters
        assert set(re.findall(r"\w+", call[2])) <= parameters.keys(), call[0]
