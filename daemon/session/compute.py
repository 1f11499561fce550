"""The tasks that work on this host's devices. A failure spoils what it would have written, and nothing else."""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from typing import Any

from tgd.daemon.session.actions import (
    Compile,
    Drain,
    EnqueueBurst,
    EnqueueStep,
    Fetch,
    Keep,
    Load,
    Move,
    SetArguments,
    Store,
)
from tgd.daemon.session.graphs import Burst, Run, reads, writes
from tgd.daemon.session.ledger import Ledger
from tgd.daemon.session.memory import Code, Region
from tgd.daemon.session.ordering import Work
from tgd.runtime.errors import CompileError, Error
from tgd.runtime.wire.base import Failure
from tgd.runtime.wire.commands import Copy, Launch

_MAX_LOG = 16 << 10


def build(ledger: Ledger, code: Code, source: str, format: str, origin: str) -> Work:
    try:
        code.module = yield Compile(code.device, source, format)
    except Error as error:
        subject = f"the program for {origin}" if origin else "a program"
        code.failure = ledger.fail(CompileError(f"cannot build {subject}:\n{str(error)[:_MAX_LOG]}"), code.device)


def set_arguments(ledger: Ledger, burst: Burst, run: Run) -> Work:
    if burst.prepared and _is_sound(ledger, burst, run):
        with contextlib.suppress(Error):  # the burst will meet it again
            yield SetArguments(burst, run)


def run_burst(ledger: Ledger, burst: Burst, run: Run) -> Work:
    if run.guarded and ledger.has_failed and _meets_loss(burst, run):
        for slot in set(burst.writes) - run.guarded:
            run.covered(slot).overwrite(run.loss)
    elif burst.is_proven and _is_sound(ledger, burst, run):
        try:
            yield EnqueueBurst(burst, run)
            ledger.kernels += burst.launches
        except Error as error:
            failure = ledger.fail(error, burst.device)
            for slot in burst.writes:
                run.covered(slot).overwrite(failure)
    else:
        is_clean = True
        for position in range(len(burst.steps)):
            is_clean &= yield from _run_step(ledger, burst, run, position)
        burst.is_proven |= is_clean
    # An error here leaves the device in an unknown state, so it is left to end the session.
    yield Drain(burst.device)


def _meets_loss(burst: Burst, run: Run) -> bool:
    for slot in burst.slots:
        run.note(run.allocations[slot].failure)
    return run.loss is not None


def _is_sound(ledger: Ledger, burst: Burst, run: Run) -> bool:
    return not (ledger.has_failed and any(run.allocations[slot].failure for slot in burst.slots))


def _run_step(ledger: Ledger, burst: Burst, run: Run, position: int) -> Generator[Any, Any, bool]:
    step = burst.steps[position]
    outputs = [run.allocations[slot] for slot in writes(step)]
    causes = [run.allocations[slot].failure for slot in reads(step)]
    causes += [output.failure for output in outputs if output.block.memory is None]
    if isinstance(step, Launch):
        causes.append(burst.programs[step.program].failure)
    failure = next(filter(None, causes), None)
    if not failure:
        try:
            yield EnqueueStep(burst, run, position)
            ledger.kernels += isinstance(step, Launch)
        except Error as error:
            failure = ledger.fail(error, burst.device)
    for slot in writes(step):
        run.covered(slot, step.size if isinstance(step, Copy) else None).overwrite(failure)
    return failure is None


def store(ledger: Ledger, target: Region, data: memoryview) -> Generator[Any, Any, Failure | None]:
    if target.allocation.block.memory is None:
        return target.allocation.failure
    try:
        yield Store(target, data)
    except Error as error:
        return ledger.fail(error, target.allocation.device)
    return None


def write(ledger: Ledger, target: Region, data: memoryview, is_kept: bool) -> Work:
    if is_kept:
        yield Keep(data)
    target.overwrite((yield from store(ledger, target, data)))


def recall(ledger: Ledger, target: Region, digest: bytes) -> Generator[Any, Any, bool]:
    data = yield Fetch(digest, target.size)
    if data is not None:
        yield from write(ledger, target, memoryview(data), is_kept=False)
    return data is not None


def load(ledger: Ledger, source: Region) -> Generator[Any, Any, memoryview | Failure]:
    if source.allocation.failure:
        return source.allocation.failure
    try:
        data: memoryview = yield Load(source)
    except Error as error:
        return ledger.fail(error, source.allocation.device)
    return data


def move(ledger: Ledger, target: Region, source: Region, covered: Region) -> Work:
    failure = source.allocation.failure
    if not failure and target.allocation.block.memory is not None:
        try:
            yield Move(target, source)
        except Error as error:
            failure = ledger.fail(error, target.allocation.device)
    covered.overwrite(failure)
