"""The manual's pages, and the examples in them. CONTRIBUTING.md says how an example is marked."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", "CONTRIBUTING.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
DOWNLOADS, NEEDS_HOSTS, NOT_RUN = "downloads", "needs the tutorial's hosts", "not run, because "


class Example(NamedTuple):
    language: str
    code: str
    mark: str
    line: int

    @property
    def file(self):
        """The name under which the reader is to save it, if its first line gives one."""
        return (match := re.match(r"# (\w+\.py)\n", self.code)) and match[1]

    def assert_printed(self, output):
        for promised in re.findall(r"# prints (.*)", self.code):
            assert promised in output.splitlines(), f"the example at line {self.line} printed:\n{output}"


@functools.cache
def tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def examples(page):
    found = []
    for before, token in zip(tokens(page), tokens(page)[1:]):
        if token.type == "fence":
            match = before.type == "html_block" and re.fullmatch(r"<!-- example: (.*) -->\n", before.content)
            mark = match[1] if match else ""
            assert mark in ("", DOWNLOADS, NEEDS_HOSTS) or mark.startswith(NOT_RUN), f"{page} has the mark {mark!r}"
            found.append(Example(token.info, token.content, mark, token.map[0] + 1))
    return found
