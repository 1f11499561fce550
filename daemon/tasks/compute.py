"""The tasks that work on this host's devices. A failure invalidates only the buffers that it would write."""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from typing import Any

from tgd.daemon.tasks.actions import (
    CacheRead,
    CacheWrite,
    Compile,
    EnqueueBatch,
    EnqueueStep,
    FileRead,
    Load,
    Move,
    SetArguments,
    Store,
    Synchronize,
)
from tgd.daemon.tasks.graphs import BoundReplay, KernelBatch, reads, writes
from tgd.daemon.tasks.ledger import Ledger
from tgd.daemon.tasks.memory import Allocation, LoadedProgram, Region
from tgd.daemon.tasks.scheduler import Work
from tgd.runtime.errors import CompileError, Error
from tgd.runtime.wire.base import CHUNK, Failure
from tgd.runtime.wire.commands import Copy, Launch

_MAX_LOG = 16 << 10


def build(ledger: Ledger, program: LoadedProgram, source: str, format: str, origin: str) -> Work:
    try:
        program.module = yield Compile(program.device, source, format)
    except Error as error:
        subject = f"the program for {origin}" if origin else "a program"
        program.failure = ledger.fail(CompileError(f"cannot build {subject}:\n{str(error)[:_MAX_LOG]}"), program.device)


def set_arguments(ledger: Ledger, batch: KernelBatch, replay: BoundReplay) -> Work:
    if batch.prepared and _is_valid(ledger, batch, replay):
        with contextlib.suppress(Error):  # the launch will raise it again
            yield SetArguments(batch, replay)


def run_batch(ledger: Ledger, batch: KernelBatch, replay: BoundReplay) -> Work:
    if replay.guarded and ledger.has_failed and _depends_on_loss(batch, replay):
        for slot in set(batch.writes) - replay.guarded:
            replay.covered(slot).overwrite(replay.loss)
    elif batch.is_checked and _is_valid(ledger, batch, replay):
        try:
            yield EnqueueBatch(batch, replay)
            ledger.kernels += batch.launches
        except Error as error:
            failure = ledger.fail(error, batch.device)
            for slot in batch.writes:
                replay.covered(slot).overwrite(failure)
    else:
        is_clean = True
        for position in range(len(batch.steps)):
            is_clean &= yield from _run_step(ledger, batch, replay, position)
        batch.is_checked |= is_clean
    # An error here leaves the device in an unknown state, so it is left to end the session.
    yield Synchronize(batch.device)


def _depends_on_loss(batch: KernelBatch, replay: BoundReplay) -> bool:
    for slot in batch.slots:
        replay.note_loss(replay.allocations[slot].failure)
    return replay.loss is not None


def _is_valid(ledger: Ledger, batch: KernelBatch, replay: BoundReplay) -> bool:
    return not (ledger.has_failed and any(replay.allocations[slot].failure for slot in batch.slots))


def _run_step(ledger: Ledger, batch: KernelBatch, replay: BoundReplay, position: int) -> Generator[Any, Any, bool]:
    step = batch.steps[position]
    outputs = [replay.allocations[slot] for slot in writes(step)]
    causes = [replay.allocations[slot].failure for slot in reads(step)]
    causes += [output.failure for output in outputs if output.block.memory is None]
    if isinstance(step, Launch):
        causes.append(batch.programs[step.program].failure)
    failure = next(filter(None, causes), None)
    if not failure:
        try:
            yield EnqueueStep(batch, replay, position)
            ledger.kernels += isinstance(step, Launch)
        except Error as error:
            failure = ledger.fail(error, batch.device)
    for slot in writes(step):
        replay.covered(slot, step.size if isinstance(step, Copy) else None).overwrite(failure)
    return failure is None


def store(ledger: Ledger, target: Region, data: memoryview) -> Generator[Any, Any, Failure | None]:
    if target.allocation.block.memory is None:
        return target.allocation.failure
    try:
        yield Store(target, data)
    except Error as error:
        return ledger.fail(error, target.allocation.device)
    return None


def write(ledger: Ledger, target: Region, data: memoryview) -> Work:
    target.overwrite((yield from store(ledger, target, data)))


def cache(data: memoryview) -> Work:
    yield CacheWrite(data)


def recall(ledger: Ledger, target: Region, digest: bytes) -> Generator[Any, Any, bool]:
    data = yield CacheRead(digest, target.size)
    if data is None and (location := target.allocation.location):
        data = yield FileRead(location, target.offset, target.size, digest)
    if data is not None:
        yield from write(ledger, target, memoryview(data))
    return data is not None


def keep(ledger: Ledger, buffer: Allocation) -> Work:
    for offset in range(0, buffer.size, CHUNK):
        data = yield from load(ledger, Region(buffer, 0, buffer.size).part(offset, CHUNK))
        if isinstance(data, Failure):
            return
        yield CacheWrite(data)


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
