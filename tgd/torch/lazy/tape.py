"""Records a cluster's calls, and decides when to run them.

All that is pending runs as one graph when a value is read. A loop that reads nothing is cut into graphs at the same
place in each turn, so that it settles into replays.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Sequence
from typing import Any

import torch

from tgd.client.cluster import Cluster, Device
from tgd.client.cluster.connecting import default_cluster
from tgd.client.cluster.events.spans import spanned
from tgd.client.cluster.registry import registry
from tgd.client.lazy.plans import Planner
from tgd.runtime.buffer import Buffer
from tgd.runtime.dtypes import Number
from tgd.torch.lazy.memory import Call, Memory, Value, new_tensor, size_of, work_for
from tgd.torch.lazy.programs import Outcome, Program
from tgd.torch.lazy.recipes import Recipe

COMPILED = "torch.compile"  # the name of a recipe that is a whole graph
_LAYERS = frozenset({"aten.addmm", "aten.convolution", "aten.mm", COMPILED})
_MAX_CALLS = 1024  # in one graph
_MAX_CALLS_OF_A_STEP = 50_000  # in one that is differentiated
_LEAST_TURN = 32  # calls
_MAX_STEPS_KEPT = 200_000  # over all programs, each of which counts for a few more than it has
_PROGRAM_COST = 100
_MAX_UNCHECKED = 64  # replays


class _Thread(threading.local):
    tracing_on: Cluster | None = None  # calls are then not for running, but for making a template of


THREAD = _Thread()


def current_cluster() -> Cluster:
    return THREAD.tracing_on or default_cluster()


class Tape:
    def __init__(self, planner: Planner) -> None:
        self.recipes: dict[object, Any] = {}  # by the kind of call
        self._planner = planner
        self._changed: deque[weakref.ref[Memory]] = deque()
        self._programs: OrderedDict[tuple[Any, ...], Program] = OrderedDict()
        self._steps_kept = 0
        self._unchecked: deque[Outcome] = deque()
        self._start_over()

    @staticmethod
    def of(device: Device) -> Tape:
        caches = device._cluster._caches
        tape: Tape = caches.get(Tape) or caches.setdefault(Tape, Tape(Planner.of(device)))
        return tape

    def record(
        self, recipe: Recipe, memories: Sequence[Memory], numbers: Sequence[Number], needs_gradient: bool = False
    ) -> list[torch.Tensor]:
        """Gives the new tensors, and their new values to the memories that are written."""
        if is_real := THREAD.tracing_on is None:
            self._cut_if_due(recipe, memories, needs_gradient)
        call = Call(recipe, [memory.value for memory in memories], numbers)
        changed = [Memory(Value(made.device, size_of(made), call, at)) for at, made in enumerate(recipe.made)]
        tensors = list(map(new_tensor, recipe.made, changed))
        for position, at in enumerate(recipe.written, len(changed)):
            old = memories[at].value
            if type(old.source) is Buffer:
                memories[at].replaced = old
            memories[at].value = Value(old.device, old.size, call, position)
            changed.append(memories[at])
        if is_real:
            self._changed.extend(map(weakref.ref, changed))
        return tensors

    def _start_over(self) -> None:
        self._count = 0
        self._first_uses: dict[Recipe, int] = {}
        self._has_forward = self._has_backward = False

    def _cut_if_due(self, recipe: Recipe, memories: Sequence[Memory], needs_gradient: bool) -> None:
        is_backward = torch._C._current_graph_task_id() >= 0
        if is_backward or needs_gradient:
            # A training step ends where the next one's forward pass begins.
            is_due = self._has_backward and not is_backward
        else:
            is_due = recipe.name in _LAYERS and self._is_next_turn(recipe, memories)
        is_step = self._has_forward or self._has_backward
        if is_due or self._count >= (_MAX_CALLS_OF_A_STEP if is_step else _MAX_CALLS):
            self.flush()
            if recipe.name in _LAYERS:
                self._first_uses[recipe] = 0
        self._count += 1
        self._has_forward |= needs_gradient
        self._has_backward |= is_backward

    def _is_next_turn(self, recipe: Recipe, memories: Sequence[Memory]) -> bool:
        """Whether a call on stored weights comes round again, as it does in the next layer or for the next batch."""
        if not any(type(memory.value.source) is Buffer for memory in memories):
            return False
        since = self._count - self._first_uses.setdefault(recipe, self._count)
        return since >= (1 if recipe.name == COMPILED else _LEAST_TURN)

    def flush(self, wanted: Value | None = None) -> None:
        """Starts all pending work, and does not wait for it. `wanted` is about to be read."""
        if self._changed or (wanted and type(wanted.source) is Call):
            self._planner.lock.run(functools.partial(self._run, wanted))
        self._start_over()
        self.raise_failures(leaving=_MAX_UNCHECKED)

    @spanned("schedule")
    def _run(self, wanted: Value | None) -> None:
        references = list(self._changed)
        memories = [memory for reference in references if (memory := reference())]
        pending = {m.value: m.replaced for m in memories if type(m.value.source) is Call}
        if wanted and type(wanted.source) is Call:
            pending.setdefault(wanted)
        try:
            if pending:
                self._compute(pending, wanted)
        except Exception as error:
            for value in pending:
                value.source = error
            raise
        finally:
            # After Ctrl-C, the work is still to be done.
            if not any(type(value.source) is Call for value in pending):
                for _ in references:
                    self._changed.popleft()
                for memory in memories:
                    memory.replaced = None

    def _compute(self, pending: dict[Value, Value | None], wanted: Value | None) -> None:
        work = work_for(pending)
        leaves = list(map(buffer_of, work.leaves))
        key = work.steps, work.roots, tuple([old and work.leaves.get(old) for old in pending.values()])
        position = list(pending).index(wanted) if wanted in pending else None
        buffers, outcomes = self._program(key).run(leaves, work.calls, position)
        for value, buffer in zip(pending, buffers):
            value.source = buffer
        self._unchecked += outcomes

    def _program(self, key: tuple[Any, ...]) -> Program:
        if program := self._programs.get(key):
            self._programs.move_to_end(key)
            return program
        program = self._programs[key] = Program(self._planner, *key)
        self._steps_kept += len(key[0]) + _PROGRAM_COST
        while self._steps_kept > _MAX_STEPS_KEPT and len(self._programs) > 1:
            self._steps_kept -= len(self._programs.popitem(last=False)[0][0]) + _PROGRAM_COST
        return program

    def raise_failures(self, leaving: int = 0) -> None:
        """Raises the error of a check that has failed. It waits for all but the latest `leaving` replays."""
        while True:
            try:
                if len(self._unchecked) <= leaving and not self._unchecked[0].has_arrived:
                    return
                outcome = self._unchecked.popleft()
            except IndexError:
                return
            if number := int.from_bytes(outcome.buffer.read(), "little"):
                error, message = outcome.failures[number - 1]
                raise error(f"{message}. The operation ran before this line, as work on the tgd device is lazy")


def buffer_of(value: Value) -> Buffer:
    if isinstance(value.source, Exception):
        raise RuntimeError(f"a tensor has no value, since computing it failed: {value.source}") from value.source
    assert isinstance(value.source, Buffer)
    return value.source


def open_tapes() -> list[Tape]:
    return [tape for cluster in registry.visible() if (tape := cluster._caches.get(Tape))]
