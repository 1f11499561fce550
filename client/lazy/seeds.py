"""The random state: a seed, and a count of the draws made from it. It lives on the client, and costs no kernel."""

from __future__ import annotations

import hashlib
import secrets
import threading
from weakref import WeakKeyDictionary

from tgd.client.cluster.registry import registry


class RandomState:
    def __init__(self, seed: int, draws: int) -> None:
        self._lock = threading.RLock()  # a signal handler may draw too
        self.seed, self.draws = seed, draws

    def next_key(self) -> int:
        """64 bits for one draw. Each element's bits depend on this key and its own position alone."""
        with self._lock:
            self.draws += 1
            return int.from_bytes(hashlib.blake2b(f"{self.seed} {self.draws}".encode(), digest_size=8).digest())


_unseeded = RandomState(secrets.randbits(64), 0)
_seeded: WeakKeyDictionary[threading.Thread, RandomState] = WeakKeyDictionary()


def random_state() -> RandomState:
    """The calling thread's, or else that of the thread whose cluster it uses, or else the main thread's."""
    for thread in (threading.current_thread(), registry.owner(), threading.main_thread()):
        if state := _seeded.get(thread):
            return state
    return _unseeded


def set_seed(seed: int, draws: int = 0) -> None:
    """Starts a sequence for the calling thread, and for the one whose cluster it uses: a worker may load a checkpoint.

    A seed in the main thread also replaces those that its workers have set.
    """
    thread, state = threading.current_thread(), RandomState(seed, draws)
    if thread is threading.main_thread():
        for reference in _seeded.keyrefs():
            if (worker := reference()) and worker is not thread and worker not in registry.owners():
                _seeded.pop(worker, None)
    _seeded[thread] = _seeded[registry.owner()] = state
