"""A training run in one safetensors file. Tensors are stored whole, so it resumes on any number of devices."""

from __future__ import annotations

import os

from tgd.client import files
from tgd.client.lazy.seeds import random_state, set_seed
from tgd.client.lazy.values import devices_of
from tgd.nn.optim import Optimizer
from tgd.nn.state import get_parameters, get_state_dict, load_state_dict
from tgd.runtime.errors import FormatError

_VERSION = "1"


def save_checkpoint(
    path: str | os.PathLike[str], model: object, optimizer: Optimizer | None = None, step: int = 0
) -> None:
    """Saves the model's tensors, the optimizer's state, the random state and the number `step` in one file."""
    names = {id(tensor): (name, tensor) for name, tensor in get_state_dict(_everything(model, optimizer)).items()}
    metadata = {
        "tgd_checkpoint": _VERSION,
        "seed": random_state().seed,
        "draws": random_state().draws,
        "step": int(step),
    }
    files.save(dict(names.values()), path, {key: str(value) for key, value in metadata.items()})


def load_checkpoint(path: str | os.PathLike[str], model: object, optimizer: Optimizer | None = None) -> int:
    """Restores what `save_checkpoint` wrote, and returns its `step`. Each tensor stays on the devices that it is on."""
    target = _everything(model, optimizer)
    device = next((devices_of(tensor._node)[0] for tensor in get_parameters(target)), None)
    tensors, metadata = files.load(path, device), files.read_metadata(path)
    if (version := metadata.get("tgd_checkpoint")) != _VERSION:
        reason = "not a checkpoint: open it with tgd.load" if version is None else f"of version {version}: upgrade tgd"
        raise FormatError(f"{path} is {reason}")
    try:
        seed, draws, step = (int(metadata[key]) for key in ("seed", "draws", "step"))
    except (KeyError, ValueError) as error:
        raise FormatError(f"{path} is damaged: {error!r}") from None
    load_state_dict(target, tensors)
    set_seed(seed, draws)
    return step


def _everything(model: object, optimizer: Optimizer | None) -> dict[str, object]:
    return {"model": model, "optimizer": optimizer._state() if optimizer else {}}
