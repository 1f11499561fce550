"""Time as a running process sees it. What it spends suspended, or held up, must not count against anyone else."""

import time

_LONGEST_LAP = 0.3


class Stopwatch:
    def __init__(self) -> None:
        self._last = time.monotonic()

    def lap(self) -> float:
        last, self._last = self._last, time.monotonic()
        return min(self._last - last, _LONGEST_LAP)
