"""Progress bars on a terminal: what a command waits for, how far that is, and how long it has taken."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from rich.progress import TaskID


class Bars:
    """They are shown from the first report, and are gone when the block ends."""

    def __init__(self) -> None:
        from rich import progress as rich
        from rich.console import Console

        console = Console(stderr=True)
        what, amount = (rich.TextColumn(f"{{task.{part}}}", markup=False) for part in ("description", "fields[amount]"))
        columns = what, rich.BarColumn(20), amount, rich.TimeElapsedColumn()
        self._display = rich.Progress(*columns, console=console, transient=True, redirect_stdout=False)
        self._rows: dict[Hashable, tuple[str, TaskID]] = {}

    def report(self, what: str, done: int = 0, total: int = 0) -> None:
        """Without a total, the bar only shows that time passes."""
        self._show(None, what, done, total, f"{done}/{total}" if total else "")

    def report_bytes(self, what: str, done: int, total: int, row: Hashable = None) -> None:
        """Each `row` is a bar of its own, for work that goes on side by side."""
        self._show(row, what, done, total, f"{done / 1e6:.1f}/{total / 1e6:.1f} MB" if total else "")

    def _show(self, row: Hashable, what: str, done: int, total: int, amount: str) -> None:
        if not self._display.console.is_terminal:
            return
        self._display.start()
        if row in self._rows and self._rows[row][0] == what:
            self._display.update(self._rows[row][1], completed=done, amount=amount)
            return
        for over in self._rows.keys() & {row, None}:
            self._display.remove_task(self._rows.pop(over)[1])
        self._rows[row] = what, self._display.add_task(what, completed=done, total=total or None, amount=amount)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._rows:
            self._display.stop()
