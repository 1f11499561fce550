"""A session's running totals, and the failures that its client has yet to ask about."""

import secrets
from dataclasses import dataclass, field
from typing import Any

from tgd.runtime.errors import Error
from tgd.runtime.wire.base import Failure

_MAX_FAILURES = 64


@dataclass
class Ledger:
    host: str  # as the client calls it
    kernels: int = 0
    peer_bytes: int = 0
    peer_messages: int = 0  # with data
    failures: list[Failure] = field(default_factory=list)
    has_failed: bool = False  # ever. Until then no buffer can be invalid

    def fail(self, error: Error, device: int | None = None) -> Failure:
        """Records an error whose text goes on from the name of the device, or of the host."""
        where = self.host if device is None else f"{self.host}#{device}"
        kind: Any = type(error).__name__
        return self.record(Failure(kind, f"{where} {error}", secrets.token_hex(8)))

    def record(self, failure: Failure) -> Failure:
        self.has_failed = True
        if len(self.failures) < _MAX_FAILURES and failure not in self.failures:
            self.failures.append(failure)
        return failure
