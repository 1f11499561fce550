"""Making, copying, saving and loading whole storages, which `copy.deepcopy`, `pickle` and `torch.save` do.

PyTorch's own ways need an allocator or the data's address, and a device in Python has neither. It also refuses a
subclass of its storage. So these methods are wrapped, and go through a tensor if the storage is the device's.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from tgd.torch.lazy.memory import on_storage
from tgd.torch.lazy.types import NAME

_BEFORE_PYTORCHS_OWN = 19  # a priority


def _as_tensor(storage: torch.UntypedStorage) -> torch.Tensor:
    if storage.device.type == NAME:
        return on_storage(storage, (storage.nbytes(),), (1,), torch.uint8)
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _moved(storage: torch.UntypedStorage, *, device: Any, non_blocking: bool = False) -> Any:
    return _as_tensor(storage).to(device).untyped_storage()


def _read_from(storage: torch.UntypedStorage, *file: Any) -> Any:
    return storage.copy_(torch.UntypedStorage(storage.nbytes())._set_from_file(*file))


def _refuse_resizing(storage: torch.UntypedStorage, size: int) -> None:
    raise NotImplementedError("a storage on the tgd device cannot be resized: resize its tensor")


_METHODS: dict[str, Callable[..., Any]] = {
    "clone": lambda storage: _as_tensor(storage).clone().untyped_storage(),
    "new": lambda storage: _as_tensor(storage).new_empty(0).untyped_storage(),
    "to": _moved,
    "resize_": _refuse_resizing,
    "_write_file": lambda storage, *file: storage.cpu()._write_file(*file),
    "_set_from_file": _read_from,
}


def _wrapped(theirs: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(theirs)
    def method(storage: torch.UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        return (ours if hasattr(storage, "memory") else theirs)(storage, *args, **kwargs)

    return method


def _new(cls: type, *contents: Any, **options: Any) -> Any:
    device = options.get("device")
    if not isinstance(device, str | torch.device) or torch.device(device).type != NAME:
        return torch._C.StorageBase.__new__(cls, *contents, **options)
    if contents and not isinstance(contents[0], int):
        return _moved(torch.UntypedStorage(*contents), device=device)
    return torch.empty(contents or 0, dtype=torch.uint8, device=device).untyped_storage()


def _tag(storage: torch.UntypedStorage) -> str | None:
    return str(storage.device) if storage.device.type == NAME else None


def _restore(storage: torch.UntypedStorage, location: str) -> Any:
    return _moved(storage, device=location) if location.partition(":")[0] == NAME else None


def register() -> None:
    for name, method in _METHODS.items():
        setattr(torch.UntypedStorage, name, _wrapped(getattr(torch.UntypedStorage, name), method))
    torch.UntypedStorage.__new__ = staticmethod(_new)
    torch.serialization.register_package(_BEFORE_PYTORCHS_OWN, _tag, _restore)
