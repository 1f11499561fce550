"""From a model's name to a model on devices."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

from tgd.client import files
from tgd.client.cluster import Cluster, Device, default_device
from tgd.models import gpt2, llama
from tgd.models.decoder import Decoder
from tgd.models.hub import ModelFiles
from tgd.models.weights import Weights, read_config
from tgd.runtime.errors import FormatError

Progress = Callable[[Device, int, int], None]  # a device, the bytes sent to it so far, and its total

_LLAMA_FAMILY = ("llama", "mistral", "qwen2", "qwen3")


def read_model_config(model: ModelFiles) -> llama.Config | gpt2.Config:
    settings = model.settings("config.json", is_required=True)
    kind = settings.get("model_type")
    if kind != "gpt2" and kind not in _LLAMA_FAMILY:
        raise FormatError(f"{model.name} is a model of type {kind!r}; tgd runs gpt2, {', '.join(_LLAMA_FAMILY)}")
    if settings.get("quantization_config"):
        raise FormatError(f"{model.name} is quantised, and tgd reads weights in float32, float16 or bfloat16")
    return read_config(settings, gpt2.Config) if kind == "gpt2" else read_config(settings, llama.Config)


def load(
    name: str | os.PathLike[str] | ModelFiles, devices: Sequence[Device] | None = None, progress: Progress | None = None
) -> Decoder:
    """A model by its Hugging Face name or its folder, with its blocks shared out over the devices.

    Those are all of the default cluster's unless given. Weights keep their stored width, and stream from the file.
    """
    source = name if isinstance(name, ModelFiles) else ModelFiles(name)
    config, path = read_model_config(source), source.weights()
    devices = devices or Cluster.of(default_device()).devices
    tensors = files.load(path, devices[0])
    if isinstance(config, gpt2.Config):
        model: Decoder = gpt2.GPT2(config, weights := Weights(tensors, "transformer."), devices)
    else:
        model = llama.Llama(config, weights := Weights(tensors, "model."), devices)
    totals = {device: sum(int(t.nbytes()) for t in weights.taken if t.device is device) for device in devices}
    sent = dict.fromkeys(devices, 0)
    for tensor in weights.taken:
        sent[tensor.device] += int(tensor.realize().nbytes())
        if progress:
            progress(tensor.device, sent[tensor.device], totals[tensor.device])
    return model
