"""The random state: a seed, and a count of the draws made from it. It lives on the client, and costs no kernel."""

from __future__ import annotations

import hashlib
import secrets
import threading
from contextvars import ContextVar


class RandomState:
    def __init__(self) -> None:
        self._lock = threading.RLock()  # a signal handler may draw too
        self.seed = secrets.randbits(64)
        self.draws = 0

    def reset(self, seed: int, draws: int) -> None:
        with self._lock:
            self.seed, self.draws = seed, draws

    def next_key(self) -> int:
        """64 bits for one draw. Each element's bits depend on this key and its own position alone."""
        with self._lock:
            self.draws += 1
            return int.from_bytes(hashlib.blake2b(f"{self.seed} {self.draws}".encode(), digest_size=8).digest())


# The default is the main thread's, so that one seed at the top of a program covers its worker threads.
_STATE = ContextVar("random_state", default=RandomState())  # noqa: B039
random_state = _STATE.get


def set_seed(seed: int, draws: int = 0) -> None:
    """Any thread but the main one has a state of its own from then on."""
    if threading.current_thread() is not threading.main_thread():
        _STATE.set(RandomState())
    random_state().reset(seed, draws)
