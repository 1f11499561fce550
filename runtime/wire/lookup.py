"""Looks host names up in the background.

A name server can take many seconds. ZeroMQ would ask it in the one thread that serves all sockets of the process, so
it is only ever given numbers.
"""

from __future__ import annotations

import threading

from tgd.runtime.address import Address

_AT_ONCE = 0.005  # seconds, within which a name that this machine knows is as good as a number


class Lookup:
    """A look-up, which starts at once. `found` has the latest answer, and `error` the reason if there was none."""

    def __init__(self, address: Address) -> None:
        self.found = [] if address.is_name else [address]
        self.error: OSError | None = None
        self._address = address
        self._thread: threading.Thread | None = None
        self.repeat()

    @property
    def is_pending(self) -> bool:
        """Whether the first answer has yet to come."""
        return not (self.found or self.error)

    def repeat(self) -> None:
        """Asks again, unless a look-up is under way."""
        if self._address.is_name and not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._ask, name="tgd look-up", daemon=True)
            self._thread.start()
            if self.is_pending:
                self._thread.join(_AT_ONCE)

    def _ask(self) -> None:
        try:
            self.found = self._address.resolve()
        except OSError as error:
            self.error = error
