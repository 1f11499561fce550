"""Runs the Python examples of each page in order, as a reader would paste them into one session."""

import re
import signal

import pytest
from support.manual import DOWNLOADS, PAGES, examples

import tgd


def runnable(page, marks):
    return [each for each in examples(page) if each.language == "python" and not each.file and each.mark in marks]


def cases():
    for page in PAGES:
        if found := runnable(page, [""]):
            # Starting daemons takes seconds, so these pages are left to `make test-docs`.
            starts_daemons = any(re.search(r"^[^#\n]*local[(=]", example.code, re.MULTILINE) for example in found)
            yield pytest.param(page, [""], id=page, marks=[pytest.mark.slow] * starts_daemons)
        if runnable(page, [DOWNLOADS]):
            yield pytest.param(page, ["", DOWNLOADS], id=f"{page} with downloads", marks=pytest.mark.slow)


@pytest.fixture
def names(cluster, tmp_path, monkeypatch):
    """The globals of a reader's session. What an example leaves open or installed ends with it."""
    monkeypatch.chdir(tmp_path)
    handler = signal.getsignal(signal.SIGTERM)
    yield (names := {"__name__": "example"})
    signal.signal(signal.SIGTERM, handler)
    for value in names.values():
        if isinstance(value, tgd.Cluster) and value is not cluster:
            value.close()


@pytest.mark.parametrize(("page", "marks"), list(cases()))
def test_the_examples_print_what_they_promise(page, marks, names, capsys):
    for example in runnable(page, marks):
        exec(compile("\n" * example.line + example.code, page, "exec"), names)
        example.assert_printed(capsys.readouterr().out)
