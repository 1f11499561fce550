"""`torch.tgd`: what `torch.cuda` is to a GPU. PyTorch itself calls much of it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from tgd.client.cluster.connecting import default_cluster
from tgd.torch.lazy.seeds import get_rng_state, initial_seed, manual_seed, set_rng_state
from tgd.torch.lazy.tape import Tape
from tgd.torch.lazy.types import NAME, tgd_device

__all__ = ["get_rng_state", "initial_seed", "manual_seed", "set_rng_state"]

manual_seed_all = manual_seed
_initialized = True  # so that a checkpoint restores the random state


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    """Of the default cluster, which this opens if need be."""
    return len(default_cluster().devices)


def current_device() -> int:
    return 0


def set_device(device: Any) -> None:
    if index := _as_device(device).index:
        raise NotImplementedError(f'"tgd" always means tgd:0, so name the device where it is used: "tgd:{index}"')


@contextlib.contextmanager
def device(device: Any) -> Iterator[None]:
    """PyTorch enters this around work whose tensors name their devices."""
    yield


def get_device_name(device: Any = None) -> str:
    return tgd_device(_as_device(device), default_cluster()).name


def mem_get_info(device: Any = None) -> tuple[int, int]:
    """The bytes that are free, and those that this client may use in all."""
    found = tgd_device(_as_device(device), default_cluster())
    Tape.of(found).flush()
    return found.memory_free, found.memory_total


def synchronize(device: Any = None) -> None:
    """Runs the pending work of all devices, waits for it, and raises its first error."""
    cluster = default_cluster()
    tape = Tape.of(cluster.devices[0])
    tape.flush()
    cluster.synchronize()
    tape.raise_failures()


def empty_cache() -> None:
    """A daemon gives up its spare memory by itself when it needs room."""


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]


def _as_device(device: Any) -> torch.device:
    return torch.device(NAME, device or 0) if device is None or isinstance(device, int) else torch.device(device)
