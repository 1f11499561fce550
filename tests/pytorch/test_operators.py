"""PyTorch's OpInfo samples, against the table in the manual."""

import re
from pathlib import Path

import pytest

TABLE = Path(__file__).parents[2] / "docs" / "pytorch-operators.md"
ROWS = {found[1]: found[0] for found in re.finditer(r"^\| `(\S+)` \|.*", TABLE.read_text(), re.MULTILINE)}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def opinfo():
    """It is slow to import, and changes PyTorch's settings."""
    from support import opinfo

    return opinfo


def test_the_table_is_whole_and_most_entries_pass(opinfo):
    assert ROWS.keys() == opinfo.ENTRIES.keys()
    assert sum("lacks" not in row and "CUDA only" not in row for row in ROWS.values()) >= 550


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("name", ROWS)
def test_an_entry_is_right_or_refused_as_the_table_says(opinfo, name):
    assert opinfo.row(name) == ROWS[name]
