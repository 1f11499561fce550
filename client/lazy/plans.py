"""Compiled schedules, captured on a cluster and cached by structure. Eager work and jit both run as their replays."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

from tgd.client.cluster import Cluster, Device, Graph
from tgd.client.cluster.connections.locks import Lock
from tgd.client.cluster.connections.signals import uninterrupted
from tgd.client.cluster.events.spans import spanned
from tgd.client.cluster.host_graph import UnchangingBindings
from tgd.client.kernels.choices import FEATURES, WATCHERS, Features, compile_as_chosen
from tgd.client.lazy.schedule_cache import schedule_cached
from tgd.client.lazy.values import cluster_lock, devices_of
from tgd.client.recording import RECORDING
from tgd.compiler.ir.arguments import Split
from tgd.compiler.ir.ops import Op
from tgd.compiler.ir.uop import UOp
from tgd.compiler.kernel_cache import KernelCache
from tgd.compiler.schedule.compile import Schedule, compile_schedule
from tgd.compiler.schedule.memory import origin_of
from tgd.compiler.schedule.structure import Structure
from tgd.compiler.tracking import recording_into
from tgd.runtime.buffer import Buffer
from tgd.runtime.dtypes import Number

_MAX_ENTRIES = 200_000  # over all cached structures; each plan counts for a few more than it has
_PLAN_COST = 200


class Result(NamedTuple):
    """Where a plan leaves the value of a node."""

    buffers: tuple[Buffer, ...]
    split: Split | None
    keeps_past: bool
    versions: list[int]  # of the buffers, before they are written


class Plan:
    def __init__(self, planner: Planner, schedule: Schedule, guarded: frozenset[Buffer] = frozenset()) -> None:
        self.planner = planner
        self._guarded = guarded
        self._schedule = schedule
        self._version = planner.version()
        self._graph: Graph | None = None
        owners = {buffer: at for at, slot in schedule.inputs.items() for buffer in slot.buffers}
        # The positions of each input whose buffer a result takes, and of that result.
        self.in_place = {
            (owners[buffer], at) for at, slot in schedule.results.items() for buffer in slot.buffers if buffer in owners
        }

    @property
    def schedule(self) -> Schedule:
        """With its kernels as they are compiled now: a search may have found faster ones."""
        if self._version != (version := self.planner.version()):
            self._schedule, self._graph, self._version = self.planner.refreshed(self._schedule), None, version
        return self._schedule

    def replay(
        self,
        bindings: Mapping[Buffer, Buffer],
        values: Mapping[str, Number],
        prefetch: Iterable[Buffer],
        unchanging: UnchangingBindings | None = None,
    ) -> None:
        schedule = self.schedule
        for watch in WATCHERS.get():
            watch(schedule, values)
        graph = self._graph = self._graph or Graph(self.planner.cluster._pool, schedule.items, self._guarded)
        graph._replay(bindings, {name: values[name] for name in graph.variables}, prefetch, unchanging)


class Planner:
    """One for each cluster."""

    def __init__(self, cluster: Cluster) -> None:
        self.lock = cluster_lock(cluster)
        self.cluster = cluster
        # Results of `Tensor.schedule`, whose items the caller may run, or may not.
        self.scheduled: WeakKeyDictionary[UOp, Result] = WeakKeyDictionary()
        self.precomputed: WeakValueDictionary[object, Any] = WeakValueDictionary()  # shared by jitted functions
        self._kernel_cache = KernelCache(compile_as_chosen)
        self._version = self.version()
        self._plans: OrderedDict[Structure, Plan] = OrderedDict()
        self._entries = 0

    @staticmethod
    def of(device: Device) -> Planner:
        cluster = Cluster.of(device)
        planner: Planner = cluster._caches.get(Planner) or cluster._caches.setdefault(Planner, Planner(cluster))
        return planner

    def version(self) -> tuple[Features, int]:
        """Kernels that were compiled under another version may compile otherwise under this one."""
        return FEATURES.get(), self.cluster._kernel_version

    @spanned("compile")
    def compile(self, structure: Structure) -> Schedule:
        make = partial(compile_schedule, structure, self._kernel_cache)
        is_as_at_start = self.version() == (Features(), 0)
        return self._compiled(partial(schedule_cached, structure, make) if is_as_at_start else make)

    @spanned("compile")
    def refreshed(self, schedule: Schedule) -> Schedule:
        items, kernels = schedule.items, schedule.kernels
        return self._compiled(lambda: replace(schedule, items=self._kernel_cache.refreshed(items, kernels)))

    def _compiled(self, make: Callable[[], Schedule]) -> Schedule:
        with self.lock, recording_into(RECORDING.get()):
            if self._version != (version := self.version()):
                self._version = version
                self._kernel_cache.clear()
            schedule = uninterrupted.abortable(make)
            self.cluster._compiles = self._kernel_cache.rendered
            return schedule

    def plan(self, structure: Structure) -> Plan:
        if plan := self._plans.get(structure):
            self._plans.move_to_end(structure)
            return plan
        plan = self._plans[structure] = Plan(self, self.compile(structure))
        self._entries += len(structure.entries) + _PLAN_COST
        while self._entries > _MAX_ENTRIES and len(self._plans) > 1:
            self._entries -= len(self._plans.popitem(last=False)[0].entries) + _PLAN_COST
        return plan


def lock_of(node: UOp) -> Lock:
    """While it is held, no other thread and no signal handler computes or saves a value of this node's cluster."""
    return Planner.of(devices_of(node)[0]).lock


def bound_to(placeholders: Sequence[Buffer], bindings: dict[Buffer, Buffer], origin: str = "") -> tuple[Buffer, ...]:
    """The buffers that stand for these. Any that has none yet is given a new one."""
    for placeholder in placeholders:
        if placeholder not in bindings:
            assert isinstance(placeholder.device, Device)
            bindings[placeholder] = placeholder.device.alloc(placeholder.size, origin or origin_of(placeholder))
    return tuple([bindings[placeholder] for placeholder in placeholders])


def to_read(buffers: tuple[Buffer, ...], split: Split | None) -> tuple[Buffer, ...]:
    """Those of a tensor's buffers that a read of it needs."""
    return buffers if split else buffers[:1]


def value_of(argument: UOp) -> Number:
    """The number that a SCALAR or a VARIABLE of a graph holds."""
    value: Number | None = argument.arg if argument.op is Op.SCALAR else argument.arg.value
    if value is None:
        raise ValueError(f"variable {argument.arg.name!r} has no value: give it one with .bind(n)")
    return value
