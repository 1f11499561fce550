"""What the manual points to is there: files, links, commands and public names."""

import re
import shlex
from pathlib import Path

import pytest
import typer
from support.manual import PAGES, ROOT, examples, tokens

from tgd.cli import app
from tools import api_reference

SOURCE_PATH = re.compile(
    r"(?<![\w/.$-])(?:benchmarks|client|compiler|daemon|deploy|docs|examples|runtime|tests|tgd|tools)/[\w./-]*"
)


def inline(page):
    return [child for token in tokens(page) for child in token.children or ()]


def anchors(page):
    """As GitHub makes them from the headings."""
    titles = [title.content for mark, title in zip(tokens(page), tokens(page)[1:]) if mark.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = (ROOT / page).parent / path if path else ROOT / page
    return target.exists() and (not anchor or anchor in anchors(str(target.resolve().relative_to(ROOT.resolve()))))


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    links = [link for token in inline(page) if (link := token.attrGet("href") or token.attrGet("src"))]
    assert [link for link in links if "://" not in link and not leads_somewhere(page, link)] == []


@pytest.mark.parametrize("page", PAGES)
def test_source_paths_exist(page):
    """A path with NAME in it is one that the reader is to create."""
    code = [token.content for token in [*inline(page), *tokens(page)] if token.type in ("code_inline", "fence")]
    paths = {path.rstrip(".") for text in code for path in SOURCE_PATH.findall(text) if "NAME" not in path}
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_links_to_every_page():
    linked = {(token.attrGet("href") or "").partition("#")[0] for token in inline("README.md")}
    assert set(PAGES) - linked == {"README.md"}


def test_commands_take_the_options_that_the_examples_give_them():
    commands = typer.main.get_command(app).commands
    scripts = [example.code for page in PAGES for example in examples(page) if example.language == "sh"]
    lines = [line for script in scripts for line in re.findall(r"\btgd ([a-z][^&)\n]*)", re.sub("#.*", "", script))]
    assert lines
    for name, *words in map(shlex.split, lines):
        options = {
            option for parameter in commands[name].params for option in parameter.opts + parameter.secondary_opts
        }
        assert {word for word in words if re.fullmatch(r"--[\w-]+", word)} <= options, f"tgd {name} {words}"


def test_every_public_name_has_a_docstring():
    assert [entry.name for entry in api_reference.entries() if not entry.text] == []


def test_the_api_reference_is_up_to_date():
    is_current = api_reference.PAGE.read_text(encoding="utf-8") == api_reference.render(list(api_reference.entries()))
    assert is_current, f"run `python {Path(api_reference.__file__).relative_to(ROOT)}`"
