"""Keeps a model loaded, with its cache and its graphs, on whichever of its hosts are alive."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tgd.client.cluster import Cluster, Device
from tgd.models.cache_size import CacheSize, cache_capacity, fit_cache, free_bytes
from tgd.models.decoder import Decoder
from tgd.models.loading import Loader, Room
from tgd.models.placement import check_fit, held_by
from tgd.models.planning.planner import layout_of
from tgd.models.progress import Progress, Report, silent
from tgd.models.serving.graphs import Graphs

MAX_SLOTS = 64
_SHARES = {"cpu": 0.5, "gpu": 0.8}  # of the free memory, for the cache. A CPU's is the whole machine's too


class Limits(NamedTuple):
    slots: int = 8  # requests that run at a time
    context: int | None = None  # tokens of one request, with its answer. By default it follows the free memory
    cache_tokens: int | None = None  # of all requests together. So does this
    queue: int = 256  # requests that wait for a slot

    def check(self, context: int) -> None:
        """For a model with this context."""
        if not 1 <= self.slots <= MAX_SLOTS:
            raise ValueError(f"the slots have to be from 1 to {MAX_SLOTS}, not {self.slots}")
        if self.queue < 0:
            raise ValueError(f"the queue cannot hold {self.queue} requests")
        if self.context is not None and not 2 <= self.context <= context:
            raise ValueError(f"the context has to be from 2 to the model's {context} tokens, not {self.context}")
        if self.cache_tokens is not None and self.cache_tokens < (self.context or 2):
            raise ValueError(f"a cache of {self.cache_tokens} tokens cannot hold a context of {self.context or 2}")

    def least_room(self, context: int) -> Room:
        """The smallest cache that keeps to them, for a model with this context."""
        tokens = self.cache_tokens or 0
        return Room(self.context or min(context, tokens) or cache_capacity(0, context), tokens, self.slots)


class Deployment:
    def __init__(self, loader: Loader, limits: Limits) -> None:
        limits.check(loader.config.context)
        self.loader, self.limits = loader, limits
        self.cluster: Cluster | None = None
        self.graphs: Graphs | None = None
        self._model: Decoder | None = None
        self._layers = loader.layers

    @property
    def has_lost_a_host(self) -> bool:
        return self.cluster is not None and any(device._is_lost for device in self.cluster.devices)

    def open(self, connect: Callable[[], Cluster], progress: Progress = silent, report: Report = silent) -> None:
        """Loads all of the model on a new cluster."""
        is_first = self.cluster is None
        self.close()
        self.cluster = cluster = connect()
        for connection in cluster._pool.connections:  # the others can take over, so a dead daemon is not waited for
            connection.lease.supervisor.gives_up_if_refused = True
        fits = is_first or len(self._layers or ()) == len(cluster.devices)
        self.loader.layers = self._layers if fits else None
        self._load(cluster.devices, progress, report)

    def mend(self) -> None:
        """Loads what lost hosts had on the others, and makes a new cache. It raises if they cannot hold the model."""
        assert self.cluster
        living = [device for device in self.cluster.devices if not device._is_lost]
        if not living:
            self.cluster.synchronize()  # which says why
        self.graphs = self.loader.layers = None
        if self._model and layout_of(self._model).kind in ("tensor", "mix"):  # its layers' parts will be other ones
            self._model = None
        gc.collect()
        self._load(living, silent, silent)

    def close(self) -> None:
        self.graphs = self._model = None
        if self.cluster:
            self.cluster.close()

    def _load(self, devices: Sequence[Device], progress: Progress, report: Report) -> None:
        room = self.limits.least_room(self.loader.config.context)
        self._model = model = self.loader.load(devices, room, remains=self._model, progress=progress, report=report)
        self.graphs = Graphs(model, self._cache_size(model, room))

    def _cache_size(self, model: Decoder, least: Room) -> CacheSize:
        free = free_bytes(model)
        if self.limits.cache_tokens:
            size = CacheSize.of(model, *least)
        else:
            rooms = {device: _SHARES.get(device.kind, 0.5) * room for device, room in free.items()}
            size = fit_cache(model, least.context, self.limits.context or model.context, least.slots, rooms)
        held = held_by(model)
        check_fit(self.loader.source.name, model, size, {device: room + held[device] for device, room in free.items()})
        return size
