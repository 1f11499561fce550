"""Beam search over a kernel's options. Whoever calls it does the timing."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from tgd.compiler.ir.ops import AxisType, Opt, OptOps
from tgd.compiler.ir.uop import UOp
from tgd.compiler.kernel.analysis import KernelAnalysis, extent
from tgd.compiler.kernel.options import APPLIES_TO, apply_opt
from tgd.compiler.kernel.pipeline import Compiled, compile_kernel
from tgd.compiler.kernel.ranges import tidy_ranges
from tgd.runtime.devices import DeviceInfo
from tgd.runtime.errors import KernelOptError

Opts: TypeAlias = tuple[Opt, ...]

_WIDTH = 3
_BATCH = 6  # candidates that are built as one program
_MAX_SOURCE = 40_000  # characters. A driver takes seconds over more
_AMOUNTS = {
    OptOps.UPCAST: (2, 3, 4, 8, 16),
    OptOps.UNROLL: (2, 3, 4, 8, 16),
    OptOps.LOOP: (4, 32, 256),
    OptOps.STAGE: (16, 0),  # 0 stands for all of the axis
    OptOps.PREFETCH: (1, 16),
    OptOps.LOCAL: (2, 4, 8, 16, 32),
    OptOps.GROUP: (8, 32, 128),
    OptOps.GROUPTOP: (16, 256),
    OptOps.PADTO: (4, 32),
    OptOps.TC: (0,),
}
_POINTLESS = {"cpu": (OptOps.LOCAL, OptOps.GROUP, OptOps.GROUPTOP, OptOps.PADTO), "gpu": (OptOps.PREFETCH,)}


class Timed(NamedTuple):
    seconds: float
    kernel: Compiled


def beam_search(
    ast: UOp,
    info: DeviceInfo,
    start: Timed,
    measure: Callable[[Sequence[Compiled]], Sequence[float]],
    has_time: Callable[[], bool],
) -> list[Timed]:
    """The fastest few, the fastest first. It ends when time is up, or no list one edit from these is left to try."""
    loops, beam, seen = tidy_ranges(ast), [start], {_identity(start.kernel)}
    untried: dict[Opts, Iterator[Compiled]] = {}

    def compiled(lists: Iterator[Opts]) -> Iterator[Compiled]:
        for opts in itertools.takewhile(lambda _: has_time(), lists):
            try:
                kernel = compile_kernel(ast, info, opts)
            except KernelOptError:
                continue
            if _identity(kernel) not in seen and len(kernel.function.source) <= _MAX_SOURCE:
                seen.add(_identity(kernel))
                yield kernel

    while True:
        batch: list[Compiled] = []
        for rank, (_, kernel) in enumerate([*beam, *beam]):
            if kernel.opts not in untried:
                untried[kernel.opts] = compiled(neighbours(loops, info, kernel.opts))
            # The better a member of the beam, the greater its share. A second round takes up what was left.
            share = _BATCH // (rank + 2) if rank < len(beam) else _BATCH
            batch += itertools.islice(untried[kernel.opts], min(share, _BATCH - len(batch)))
        if not batch:
            return beam
        beam = sorted([*beam, *map(Timed, measure(batch), batch)], key=lambda timed: timed.seconds)[:_WIDTH]


def _identity(kernel: Compiled) -> object:
    return kernel.function.name, kernel.local_size


def neighbours(loops: UOp, info: DeviceInfo, opts: Opts) -> Iterator[Opts]:
    """The lists that are one edit away, changes and additions by turns. Many of them will be refused."""
    changes = [(*opts[:at], *new, *opts[at + 1 :]) for at, opt in enumerate(opts) for new in _variants(opt)]
    additions, ast = [], loops
    for at in range(len(opts) + 1):
        # Work is split among work-items last, so a tile can only grow from before that.
        if at == len(opts) or opts[at].op in (OptOps.LOOP, OptOps.LOCAL, OptOps.GROUP):
            additions += [(*opts[:at], opt, *opts[at:]) for opt in possible_opts(KernelAnalysis(ast), info)]
        ast = apply_opt(ast, opts[at], info) if at < len(opts) else ast
    for edits in (changes, additions):
        random.Random(len(opts)).shuffle(edits)
    pairs = itertools.zip_longest(changes[::2], changes[1::2], additions)
    return (edit for edit in itertools.chain.from_iterable(pairs) if edit is not None)


def _variants(opt: Opt) -> list[Opts]:
    amounts = () if opt.op in (OptOps.SWAP, OptOps.TC) else (opt.amount * 2, opt.amount // 2, opt.amount * 3 // 2)
    return [(), *((opt._replace(amount=amount),) for amount in amounts)]


def possible_opts(analysis: KernelAnalysis, info: DeviceInfo) -> Iterator[Opt]:
    for axis in analysis.axes:
        for op, amounts in _AMOUNTS.items():
            if axis.arg.type in APPLIES_TO[op] and op not in _POINTLESS[info.kind]:
                yield from (Opt(op, axis.arg.number, n or extent(axis).hi * (op is OptOps.STAGE)) for n in amounts)
    for first, second in itertools.combinations(analysis.of_type(AxisType.GLOBAL), 2):
        yield Opt(OptOps.SWAP, first.arg.number, second.arg.number)
