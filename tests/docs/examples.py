"""The commands and the Python examples that the README and the docs show."""

import re
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
_COMMAND = re.compile(r"(?:^sentinel|-m sentinel_cli|--entrypoint sentinel \S+) (.*)")


@dataclass(frozen=True)
class Example:
    """`form` is "python", "command" for a line of its own, or "mention" for one in a sentence."""

    page: str
    heading: str
    line: int
    form: str
    text: str

    @property
    def arguments(self):
        return _COMMAND.search(self.text)[1]

    def __str__(self):
        return f"{self.page}:{self.line}"


def examples():
    return [each for path in PAGES for each in _of(path)]


def _of(path):
    heading, tokens = "", MarkdownIt().parse(path.read_text("utf-8"))
    page = path.relative_to(ROOT).as_posix().removeprefix("docs/").removesuffix(".md")
    for before, token in zip([None, *tokens], tokens, strict=False):
        if before and before.type == "heading_open":
            heading = token.content
        if token.info == "python":
            found = [("python", token.content)]
        elif token.type in ("code_block", "fence"):
            lines = token.content.replace("\\\n", " ").splitlines()
            found = [("command", line.strip()) for line in lines]
        else:
            spans = [each for each in token.children or () if each.type == "code_inline"]
            found = [("mention", each.content) for each in spans]
        for offset, (form, text) in enumerate(found, start=1):
            if form == "python" or _COMMAND.search(text):
                yield Example(page, heading, token.map[0] + offset, form, text)
