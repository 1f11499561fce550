"""Timing work on a cluster, and checking its results."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from tgd.client.cluster import Cluster
from tgd.runtime.errors import DeviceError

_ENOUGH_SECONDS, _FEWEST, _MOST = 0.25, 3, 200


def seconds(work: Callable[[], object], cluster: Cluster | None = None) -> float:
    """The median time of a call, up to the end of all that it started on `cluster`."""
    times: list[float] = []
    # The first call compiles, and the second has the daemons prepare their replays.
    while len(times) < 2 + _FEWEST or (sum(times[2:]) < _ENOUGH_SECONDS and len(times) < _MOST):
        start = time.perf_counter()
        work()
        if cluster:
            cluster.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def check(what: str, got: Any, expected: Any, tolerance: float = 0.0) -> None:
    if np.shape(got) != np.shape(expected) or not np.allclose(got, expected, tolerance, tolerance):
        raise DeviceError(f"{what} gave a wrong result")
