"""From a model's name to a model on devices."""

from __future__ import annotations

import copy
import os
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tgd.client.cluster import Cluster, Device, default_device
from tgd.client.lazy.values import is_unsent, send_unsent
from tgd.client.tensor import Tensor
from tgd.compiler.schedule.structure import storage_of
from tgd.models.cache_size import CacheSize, cache_capacity
from tgd.models.decoder import Decoder, Origin
from tgd.models.families import read_family
from tgd.models.finetuning.adapters import StoredAdapter
from tgd.models.finetuning.conversion import convert, float_type
from tgd.models.formats import FORMATS
from tgd.models.placement import check_fit, fill_gaps, head_in_blocks, held_by, pick_front, share_out
from tgd.models.planning.planner import Build, Plan, Planner
from tgd.models.progress import Progress, Report, silent
from tgd.models.sources import ModelName, open_source
from tgd.models.weights import Home, bytes_by_device
from tgd.nn.state import get_parameters, repack
from tgd.runtime.dtypes import DTypeLike


def load(
    name: ModelName,
    devices: Sequence[Device] | None = None,
    dtype: DTypeLike | None = None,
    adapter: str | os.PathLike[str] | StoredAdapter | None = None,
    *,
    split: str = "pipeline",
    layers: Sequence[int] | None = None,
    quantize: str | None = None,
    positions: int = 0,
    progress: Progress | None = None,
    report: Report = silent,
) -> Decoder:
    """A model over these devices, or all of the default cluster's.

    The `name` is a Hugging Face name, a folder, a GGUF file or the first of its shards, or "owner/repo:Q4_K_M".
    A "pipeline" split gives each device some of the blocks: so many `layers`, or a share by its free memory. A
    "tensor" split gives each a part of every block. "auto" measures the devices and their links, and takes the
    fastest layout that fits, which may leave devices out. Room is left for generating up to `positions` tokens in all.
    Weights stream from the file, and keep their stored width unless `quantize` is "q8_0" or "q4_0".
    `dtype` converts them to float32, float16 or bfloat16, and unpacks those of a GGUF file.
    `adapter` is a LoRA adapter in PEFT's format, as a folder or a Hugging Face name. It leaves the weights frozen.
    `progress` follows the bytes that are sent, and `report` what is quantised, checked or measured before that.
    """
    loader = Loader(name, dtype, adapter, split, layers, quantize)
    room = Room(cache_capacity(positions, loader.config.context))
    return loader.load(devices, room, progress=progress or silent, report=report)


class Room(NamedTuple):
    """What a model is loaded for."""

    context: int  # the most positions of one sequence
    positions: int = 0  # of all sequences together, if that is more
    slots: int = 1  # sequences at a time. With several, all stages work at once, so the work is shared out evenly

    def size_for(self, model: Decoder) -> CacheSize:
        return CacheSize.of(model, *self)


class Loader:
    """The arguments of `load`, checked as far as they can be with no devices. It can load the model again and again."""

    def __init__(
        self,
        name: ModelName,
        dtype: DTypeLike | None = None,
        adapter: str | os.PathLike[str] | StoredAdapter | None = None,
        split: str = "pipeline",
        layers: Sequence[int] | None = None,
        quantize: str | None = None,
    ) -> None:
        self.source = open_source(name)
        self._settings = self.source.config()
        self.config = read_family(self._settings, self.source.name)
        self._kind = float_type(dtype)
        self._adapter = adapter if adapter is None or isinstance(adapter, StoredAdapter) else StoredAdapter(adapter)
        if split not in ("pipeline", "tensor", "auto"):
            raise ValueError(f'the split is "pipeline", "tensor" or "auto", not {split!r}')
        if layers is not None and split != "pipeline":
            raise ValueError(f'layers can be given only with the "pipeline" split, not with {split!r}')
        if quantize is not None and quantize not in FORMATS:
            raise ValueError(f"weights are quantised to {' or '.join(FORMATS)}, not to {quantize!r}")
        self._split, self.layers, self._quantize = split, layers, quantize
        self._planner = Planner()

    def load(
        self,
        devices: Sequence[Device] | None,
        room: Room,
        *,
        remains: Decoder | None = None,
        progress: Progress = silent,
        report: Report = silent,
    ) -> Decoder:
        """`remains` is a pipeline that this loader has made before. Its parts on these devices stay as they are."""
        source, config, layers = self.source, self.config, self.layers
        group = tuple(devices or Cluster.of(default_device()).devices)
        if layers is not None and (len(layers) != len(group) or sum(layers) != config.layers or min(layers) < 0):
            raise ValueError(f"layers {list(layers)} do not share {config.layers} out over {len(group)} devices")
        build, generation_config = self._builder(group[0], report), source.generation_config()
        kept = held_by(remains) if remains else Counter[Device]()
        free = {device: device.memory_free + kept[device] for device in group}
        if self._split == "tensor" and len(group) > 1:
            model = build(group, [group] * config.layers)
        elif self._split == "auto" and len(group) > 1:
            model = self._planned(build, room, free, remains, report)
        else:
            model = _pipeline(build, build(group[0], [group[0]] * config.layers), room, free, layers, remains)
        check_fit(source.name, model, room.size_for(model), free)
        _send(get_parameters(model), progress)
        repack(model)
        model.generation_config = generation_config
        return model

    def plan(self, devices: Sequence[Device], room: Room, report: Report = silent, again: bool = False) -> Plan:
        """What the "auto" split would do. It sends no weights. With `again`, no earlier measurement is used."""
        build, free = self._builder(devices[0], report), {device: device.memory_free for device in devices}
        trial = build(devices[0], [devices[0]] * self.config.layers)
        return self._planner.plan(self.source.name, build, trial, room.size_for, free, report, again)

    def _builder(self, device: Device, report: Report) -> Build:
        source, config, adapter = self.source, self.config, self._adapter
        tensors = dict(source.tensors(config, device, self._quantize, report))
        if adapter:
            adapter.replace_weights(tensors, config, device)
        if self._kind:
            convert(tensors, self._kind, config, unpacks=not self._quantize)

        def build(front: Home, homes: Sequence[Home]) -> Decoder:
            model = config.build(tensors, front, homes)
            model.origin = Origin(_absolute(source.name), self._settings)
            if adapter:
                adapter.add_to(model, device)
            return model

        return build

    def _planned(
        self, build: Build, room: Room, free: dict[Device, int], remains: Decoder | None, report: Report
    ) -> Decoder:
        """What remains of a model stays in place, and its gaps go to the devices that a new plan would use."""
        first = next(iter(free))
        trial = build(first, [first] * self.config.layers)
        plan = self._planner.plan(self.source.name, build, trial, room.size_for, free, report)
        if not remains or not (holders := held_by(remains).keys() & free.keys()):
            return plan.model
        wanted = {device: free[device] for device in free if device in holders or device in plan.chosen.layout.devices}
        return _pipeline(build, trial, room, wanted, None, remains)


def _pipeline(
    build: Build,
    trial: Decoder,
    room: Room,
    free: dict[Device, int],
    layers: Sequence[int] | None,
    remains: Decoder | None,
) -> Decoder:
    size = room.size_for(trial)
    if remains is None:
        front = pick_front(trial, size, free)
        counts = layers or share_out(trial, size, free, front, head_in_blocks(trial) if size.slots > 1 else 0)
        return build(front, [device for device, count in zip(free, counts) for _ in range(count)])
    homes = [home if isinstance(home := block.device, Device) and home in free else None for block in remains.blocks]
    held = held_by(remains)
    front = remains.first_device if remains.device in free else max(free, key=lambda each: free[each] - held[each])
    new = build(front, fill_gaps(trial, size, free, front, homes))
    model = copy.copy(remains) if remains.device in free else new
    model.blocks = [old if home else fresh for home, old, fresh in zip(homes, remains.blocks, new.blocks)]
    return model


def _absolute(name: str) -> str:
    """A path that is still right once the program has changed its working directory. A name on the Hub stays."""
    return os.path.abspath(path) if os.path.exists(path := os.path.expanduser(name)) else name


def _send(weights: list[Tensor], progress: Progress) -> None:
    """What is still in its file goes to all hosts at once. The rest is computed one by one, to bound its memory."""
    sizes = {storage_of(weight._node): Counter(bytes_by_device(weight)) for weight in weights}
    totals, sent = sum(sizes.values(), Counter[Device]()), Counter[Device]()
    rest = [node for node in sizes if not is_unsent(node)]

    def count(device: Device, size: int) -> None:
        sent[device] += size
        progress(device, sent[device], totals[device])

    for device in totals:
        count(device, 0)
    send_unsent(sizes, count)
    for weight in weights:
        weight.realize()
    for node in rest:
        for device, size in sizes[node].items():
            count(device, size)
