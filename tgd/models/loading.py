"""From a model's name to a model on devices."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence

from tgd.client.cluster import Cluster, Device, default_device
from tgd.client.tensor import Tensor
from tgd.models.decoder import Decoder, Origin
from tgd.models.families import read_family
from tgd.models.finetuning.adapters import StoredAdapter
from tgd.models.finetuning.conversion import convert, float_type
from tgd.models.formats import FORMATS
from tgd.models.generation import cache_capacity
from tgd.models.placement import bytes_by_device, check_fit, pick_front, share_out
from tgd.models.progress import Progress, Report, silent
from tgd.models.sources import ModelName, open_source
from tgd.models.weights import Home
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
    "tensor" split gives each a part of every block. Room is left for generating up to `positions` tokens in all.
    Weights stream from the file, and keep their stored width unless `quantize` is "q8_0" or "q4_0".
    `dtype` converts them to float32, float16 or bfloat16, and unpacks those of a GGUF file.
    `adapter` is a LoRA adapter in PEFT's format, as a folder or a Hugging Face name. It leaves the weights frozen.
    `progress` follows the bytes that are sent, and `report` those that are quantised or checked before that.
    """
    source = open_source(name)
    config = read_family(settings := source.config(), source.name)
    kind = float_type(dtype)
    adapter = adapter if adapter is None or isinstance(adapter, StoredAdapter) else StoredAdapter(adapter)
    group = tuple(devices or Cluster.of(default_device()).devices)
    if split not in ("pipeline", "tensor") or (layers is not None and split != "pipeline"):
        raise ValueError(
            f'the split is "pipeline", which can be given layers, or "tensor"; not {split!r} with {layers}'
        )
    if layers is not None and (len(layers) != len(group) or sum(layers) != config.layers or min(layers) < 0):
        raise ValueError(f"layers {list(layers)} do not share {config.layers} out over {len(group)} devices")
    if quantize is not None and quantize not in FORMATS:
        raise ValueError(f"weights are quantised to {' or '.join(FORMATS)}, not to {quantize!r}")
    tensors = dict(source.tensors(config, group[0], quantize, report))
    capacity = cache_capacity(positions, config.context)
    generation_config = source.generation_config()
    if adapter:
        adapter.replace_weights(tensors, config, group[0])
    if kind:
        convert(tensors, kind, config, unpacks=not quantize)

    def build(front: Home, homes: Sequence[Home]) -> Decoder:
        model = config.build(tensors, front, homes)
        model.origin = Origin(_absolute(source.name), settings)
        if adapter:
            adapter.add_to(model, group[0])
        return model

    if split == "tensor" and len(group) > 1:
        model = build(group, [group] * config.layers)
    else:
        trial = build(group[0], [group[0]] * config.layers)
        front = pick_front(trial, group, capacity)
        counts = layers or share_out(trial, group, front, capacity)
        model = build(front, [device for device, count in zip(group, counts) for _ in range(count)])
    check_fit(source.name, model, capacity)
    _send(get_parameters(model), progress or silent)
    repack(model)
    model.generation_config = generation_config
    return model


def _absolute(name: str) -> str:
    """A path that is still right once the program has changed its working directory. A name on the Hub stays."""
    return os.path.abspath(path) if os.path.exists(path := os.path.expanduser(name)) else name


def _send(weights: list[Tensor], progress: Progress) -> None:
    sizes = [Counter(bytes_by_device(weight)) for weight in weights]
    totals, sent = sum(sizes, Counter[Device]()), Counter[Device]()
    for device, total in totals.items():
        progress(device, 0, total)
    for weight, size in zip(weights, sizes):
        weight.realize()
        sent += size
        for device in size:
            progress(device, sent[device], totals[device])
