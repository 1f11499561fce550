"""The tasks that work on this host's devices. A failure spoils what it would have written, and nothing else."""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from typing import Any

from tgd.daemon.tasks.actions import (
    Compile,
    Drain,
    EnqueueBatch,
    EnqueueStep,
    Fetch,
    Keep,
    Load,
    Move,
    SetArguments,
    Store,
)
from tgd.daemon.tasks.graphs import KernelBatch, Run, reads, writes
from tgd.daemon.tasks.ledger import Ledger
from tgd.daemon.tasks.memory import Code, Region
from tgd.daemon.tasks.scheduler import Work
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


def set_arguments(ledger: Ledger, batch: KernelBatch, run: Run) -> Work:
    if batch.prepared and _is_sound(ledger, batch, run):
        with contextlib.suppress(Error):  # the batch will meet it again
            yield SetArguments(batch, run)


def run_batch(ledger: Ledger, batch: KernelBatch, run: Run) -> Work:
    if run.guarded and ledger.has_failed and _meets_loss(batch, run):
        for slot in set(batch.writes) - run.guarded:
            run.covered(slot).overwrite(run.loss)
    elif batch.is_proven and _is_sound(ledger, batch, run):
        try:
            yield EnqueueBatch(batch, run)
            ledger.kernels += batch.launches
        except Error as error:
            failure = ledger.fail(error, batch.device)
            for slot in batch.writes:
                run.covered(slot).overwrite(failure)
    else:
        is_clean = True
        for position in range(len(batch.steps)):
            is_clean &= yield from _run_step(ledger, batch, run, position)
        batch.is_proven |= is_clean
    # An error here leaves the device in an unknown state, so it is left to end the session.
    yield Drain(batch.device)


def _meets_loss(batch: KernelBatch, run: Run) -> bool:
    for slot in batch.slots:
        run.note(run.allocations[slot].failure)
    return run.loss is not None


def _is_sound(ledger: Ledger, batch: KernelBatch, run: Run) -> bool:
    return not (ledger.has_failed and any(run.allocations[slot].failure for slot in batch.slots))


def _run_step(ledger: Ledger, batch: KernelBatch, run: Run, position: int) -> Generator[Any, Any, bool]:
    step = batch.steps[position]
    outputs = [run.allocations[slot] for slot in writes(step)]
    causes = [run.allocations[slot].failure for slot in reads(step)]
    causes += [output.failure for output in outputs if output.block.memory is None]
    if isinstance(step, Launch):
        causes.append(batch.programs[step.program].failure)
    failure = next(filter(None, causes), None)
    if not failure:
        try:
            yield EnqueueStep(batch, run, position)
            ledger.kernels += isinstance(step, Launch)
        except Error as error:
            failure = ledger.fail(error, batch.device)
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
