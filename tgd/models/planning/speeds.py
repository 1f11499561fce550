"""Times each device on a stand-in for a model: products with matrices of its format and its usual size."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from tgd.client.cluster import Device
from tgd.client.cluster.measurements import host_key, recall, remember
from tgd.client.jit import jit
from tgd.client.tensor import Tensor
from tgd.models.formats import WEIGHT_FORMATS
from tgd.models.matrices import Matrix, Packed, Rows
from tgd.models.planning.costs import Speed
from tgd.nn.state import repack
from tgd.runtime import dtypes

_BYTES = {"cpu": 128 << 20, "gpu": 1 << 30}  # more than their caches hold
_MOST_PAIRS = 48
# A CPU's kernels push the engine out of its caches, so a message after them takes longer than a link's delay says. A
# profile of a tensor split shows that plainly, but a quick measurement cannot tell it from the noise in the kernels.
_PAUSE = {"cpu": 1e-3, "gpu": 0.0}  # seconds
_WINDOW, _WINDOWS = 0.06, 3  # seconds of steady work, so that a device that others use too gets only its share


class Sample(NamedTuple):
    """A pair of matrices, which lead from the model's width to `inner` features and back."""

    format: str  # one of WEIGHT_FORMATS, or a type of floats
    width: int
    inner: int
    pairs: int  # how many of them are as large as the model

    @property
    def block(self) -> int:
        return WEIGHT_FORMATS[self.format].block if self.format in WEIGHT_FORMATS else 1

    @property
    def bytes(self) -> int:
        size = WEIGHT_FORMATS[self.format].size if self.block > 1 else dtypes.BY_NAME[self.format].itemsize
        return 2 * self.width * self.inner // self.block * size


def measure_speeds(free: Mapping[Device, int], sample: Sample, slots: int, again: bool = False) -> dict[Device, Speed]:
    """Of the devices that have so much memory free. They are kept together, since devices may slow each other."""
    devices = sorted(free, key=_device_key)
    key = repr((tuple(sample), slots, Speed._fields)), *map(_device_key, devices)
    if again or (figures := recall("speeds").get(key)) is None:
        figures = tuple(figure for speed in _measure(devices, free, sample, slots) for figure in speed)
        remember("speeds", key, figures)
    count = len(Speed._fields)
    speeds = {device: Speed(*figures[at * count : (at + 1) * count]) for at, device in enumerate(devices)}
    return {device: speeds[device] for device in free}


def _device_key(device: Device) -> str:
    return repr((host_key(device), device.index, device.name, device.backend, device.info.compute_units))


def _measure(devices: Sequence[Device], free: Mapping[Device, int], sample: Sample, slots: int) -> list[Speed]:
    probes = [_Probe(each, sample, min(_BYTES[each.kind], free[each] // 4), {1, slots}) for each in devices]
    for probe in probes:  # the hosts have been building their kernels side by side
        probe.wait()
    alone = together = [probe.seconds(1) for probe in probes]
    batches = [probe.seconds(slots) for probe in probes] if slots > 1 else alone
    if len(probes) > 1:
        with ThreadPoolExecutor(len(probes)) as threads:
            together = list(threads.map(lambda probe: probe.seconds(1), probes))
    return [
        Speed(probe.bytes / one, max(batch / one, 1), max(crowded / one, 1), _PAUSE[device.kind])
        for device, probe, one, batch, crowded in zip(devices, probes, alone, batches, together)
    ]


class _Probe:
    """Feed-forward layers on one device, in at most so many bytes."""

    def __init__(self, device: Device, sample: Sample, most: int, rows: set[int]) -> None:
        while sample.bytes > most and sample.inner > sample.block:
            sample = sample._replace(inner=max(sample.inner // 2 // sample.block, 1) * sample.block)
        count = max(min(most // sample.bytes, sample.pairs, _MOST_PAIRS), 1)
        shapes = (sample.inner, sample.width), (sample.width, sample.inner)
        pairs = [[_zeros(sample.format, shape, device) for shape in shapes] for _ in range(count)]
        repack(pairs)
        gains = _filled((sample.width,), dtypes.float32, device)

        def layers(x: Tensor) -> Tensor:
            for up, down in pairs:
                x = x + Rows(Rows(x, gains, 1e-5).times(up).silu()).times(down)
            return x

        self.bytes, self._layers = count * sample.bytes, jit(layers)
        self._inputs = {each: Tensor(np.ones((each, 1, sample.width), np.float32), device) for each in rows}
        self._results = [self._layers(x) for x in self._inputs.values() for _ in range(2)]

    def wait(self) -> None:
        while self._results:
            self._results.pop().numpy()

    def seconds(self, rows: int) -> float:
        """For one pass. A window's passes are sent at once, and the way to the host is taken off."""
        x = self._inputs[rows].realize()
        trip = min(self._timed(x, 0) for _ in range(2))
        passes = 1
        while (taken := self._timed(x, passes)) < trip + _WINDOW / 4:
            passes *= 2
        passes = max(round(passes * _WINDOW / (taken - trip)), 1)
        taken = statistics.median(self._timed(x, passes) for _ in range(_WINDOWS))
        return max(taken - trip, taken / 10) / passes

    def _timed(self, x: Tensor, passes: int) -> float:
        start = time.perf_counter()
        for _ in range(passes):
            x = self._layers(x)
        x.numpy()
        return time.perf_counter() - start


def _zeros(format_name: str, shape: tuple[int, int], device: Device) -> Matrix:
    if (format := WEIGHT_FORMATS.get(format_name)) is None:
        return _filled(shape, dtypes.BY_NAME[format_name], device)
    blocks = shape[0], shape[1] // format.block
    scales = _filled((*blocks, len(format.scale_bytes) // format.scale_type.itemsize), format.scale_type, device)
    return Packed(scales, _filled((*blocks, len(format.code_bytes)), format.code_type, device), format_name)


def _filled(shape: tuple[int, ...], dtype: dtypes.DType, device: Device) -> Tensor:
    """Memory that was never written may all be one page, which reads faster than any model."""
    return Tensor.zeros(shape, dtype=dtype, device=device).contiguous().realize().requires_grad_(False)
