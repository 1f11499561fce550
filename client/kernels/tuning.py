"""`tgd.tune`: watches which kernels a program runs, and then searches for faster options on their own devices."""

from __future__ import annotations

import contextlib
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tgd.client.cluster import Cluster, Device
from tgd.client.cluster.connecting import check_seconds
from tgd.client.cluster.registry import registry
from tgd.client.kernels import tuning_cache
from tgd.client.kernels.choices import WATCHERS, allowed, compile_as_chosen
from tgd.client.kernels.trial import Trial, agree
from tgd.compiler.ir.ops import Opt
from tgd.compiler.ir.uop import UOp
from tgd.compiler.kernel.pipeline import Compiled, compile_kernel
from tgd.compiler.kernel_cache import device_of
from tgd.compiler.schedule.compile import Schedule
from tgd.compiler.search import Timed, beam_search
from tgd.runtime.devices import MATMULS, DeviceInfo
from tgd.runtime.dtypes import Number
from tgd.runtime.errors import OutOfMemory
from tgd.runtime.items import ExecItem

_LEAST_SHARE = 3.0  # seconds. A shorter search gets no further than building its first candidates
_LEAST_GAIN = 1.03


class Tuned(NamedTuple):
    """What the search made of one kernel. The times are seconds for a launch."""

    name: str
    launches: int
    before: float
    after: float
    opts: tuple[Opt, ...]
    tried: int


@dataclass
class _Seen:
    ast: UOp
    info: DeviceInfo
    device: Device
    item: ExecItem  # its last launch, with numbers for its variables
    launches: int = 0
    arguments: defaultdict[int, set[int]] = field(default_factory=lambda: defaultdict(set))  # the ids of each's
    seconds: float = 0.0

    def trial(self, kernel: Compiled) -> Trial:
        return Trial(self.device, self.item, kernel, [len(self.arguments[at]) for at in range(len(self.item.args))])


@contextlib.contextmanager
def tune(seconds: float = 60, *, again: bool = False, progress: bool = True) -> Iterator[list[Tuned]]:
    """Searches, when the block ends, for faster versions of the kernels that ran in it, for about so many seconds.

    The costliest kernels go first, and get the most time. The results are used from then on, by jitted functions
    too, and by later runs on the same model of device and driver. A kernel that has been searched is left alone,
    unless `again`. The list is filled with what was found. `progress` shows a bar, if standard error is a terminal.
    """
    check_seconds(seconds=seconds)
    runs: dict[int, tuple[Schedule, Mapping[str, Number], int]] = {}

    def watch(schedule: Schedule, values: Mapping[str, Number]) -> None:
        runs[id(schedule)] = schedule, values, runs[id(schedule)][2] + 1 if id(schedule) in runs else 1

    report: list[Tuned] = []
    with WATCHERS.set_to((*WATCHERS.get(), watch)):
        yield report
    kernels = [seen for seen in _kernels_of(list(runs.values())) if again or not tuning_cache.find(seen.ast, seen.info)]
    clusters = {Cluster.of(seen.device) for seen in kernels}
    for cluster in clusters:
        cluster.synchronize()
    deadline = time.monotonic() + seconds
    try:
        with _progress_bar(seconds, progress) as show:
            report += _search_all(kernels, deadline, show)
    finally:
        for cluster in clusters.union(registry.visible()):
            cluster._kernel_version += bool(kernels)


def _kernels_of(runs: list[tuple[Schedule, Mapping[str, Number], int]]) -> list[_Seen]:
    found: dict[tuple[UOp, str, str], _Seen] = {}
    for schedule, values, count in runs:
        for at, ast in schedule.kernels.items():
            item, device = schedule.items[at], device_of(schedule.items[at])
            is_ours = ast.arg.opts is None and item.program and item.program.format != MATMULS
            if is_ours and isinstance(device, Device) and device._cluster in registry:
                new = _Seen(ast, allowed(ast, device.info), device, item)
                seen = found.setdefault((ast, device.info.name, device.info.driver), new)
                seen.device, seen.item = device, item.bind({}, values)
                seen.launches += count
                for position, arg in enumerate(item.args):
                    seen.arguments[position].add(id(arg))
    return list(found.values())


def _search_all(kernels: list[_Seen], deadline: float, show: Callable[[str], None]) -> Iterator[Tuned]:
    # If there is no time to measure them all, the estimates decide which are left out.
    kernels.sort(key=lambda seen: seen.launches * _work(seen.item), reverse=True)
    halfway = (time.monotonic() + deadline) / 2
    for seen in kernels:
        if time.monotonic() < halfway or seen is kernels[0]:
            show("timing")
            with contextlib.suppress(OutOfMemory):
                kernel = compile_kernel(seen.ast, seen.info)
                seen.seconds = seen.trial(kernel).time(kernel) * seen.launches
    kernels = sorted((seen for seen in kernels if seen.seconds), key=lambda seen: seen.seconds, reverse=True)
    for at, seen in enumerate(kernels):
        if (left := deadline - time.monotonic()) < _LEAST_SHARE and at:
            return
        share = left * seen.seconds / sum(other.seconds for other in kernels[at:])
        with contextlib.suppress(OutOfMemory):
            yield _search(seen, time.monotonic() + min(max(share, _LEAST_SHARE), left), show)


def _work(item: ExecItem) -> int:
    return sum(count for count in (item.estimates.operations, item.estimates.bytes) if isinstance(count, int))


def _search(seen: _Seen, deadline: float, show: Callable[[str], None]) -> Tuned:
    usual = start = compile_kernel(seen.ast, seen.info)
    name = usual.function.name.rpartition("_")[0]
    trial, tried = seen.trial(usual), []
    if tuning_cache.find(seen.ast, seen.info):
        start = compile_as_chosen(seen.ast, seen.device.info)

    def measure(kernels: Sequence[Compiled]) -> list[float]:
        show(name)
        tried.extend(times := trial.measure(kernels, deadline))
        return times

    beam = beam_search(
        seen.ast, seen.info, Timed(trial.time(start), start), measure, lambda: time.monotonic() < deadline
    )
    before, expected = trial.time(usual), None
    best = Timed(before, usual)
    for seconds, kernel in beam:
        if kernel is usual or seconds * _LEAST_GAIN > before:
            break
        # The best of many timings is partly luck, so it has to win again, by turns.
        before, seconds = map(statistics.median, zip(*((trial.time(usual), trial.time(kernel)) for _ in range(3))))
        best = Timed(before, usual)
        if seconds * _LEAST_GAIN <= before:
            expected = expected or trial.results(compile_kernel(seen.ast, seen.info, ()))
            if agree(kernel, trial.results(kernel), expected):
                best = Timed(seconds, kernel)
                break
    opts = None if best.kernel is usual else [(op.name, axis, amount) for op, axis, amount in best.kernel.opts]
    tuning_cache.save(seen.ast, seen.info, tuning_cache.TuningResult(name, opts, round(before / best.seconds, 3)))
    return Tuned(name, seen.launches, before, best.seconds, best.kernel.opts, sum(map(math.isfinite, tried)))


@contextlib.contextmanager
def _progress_bar(seconds: float, is_wanted: bool) -> Iterator[Callable[[str], None]]:
    from rich import progress as rich  # which takes as long to import as the rest of the client
    from rich.console import Console

    console, start = Console(stderr=True), time.monotonic()
    columns = (rich.TextColumn("tuning"), rich.BarColumn(), rich.TextColumn("{task.description}", markup=False))
    with rich.Progress(
        *columns, console=console, transient=True, disable=not (is_wanted and console.is_terminal)
    ) as bar:
        task = bar.add_task("", total=seconds)

        def show(name: str) -> None:
            spent = time.monotonic() - start
            bar.update(task, completed=spent, description=f"{spent:.0f} of {seconds:g} s  {name}")

        yield show
