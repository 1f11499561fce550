"""A model's tensors by name: finding them, and loading them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any, Self

from tgd.client.cluster import Cluster, Device
from tgd.client.cluster.connections.signals import uninterrupted
from tgd.client.files import load as safe_load
from tgd.client.files import save as safe_save
from tgd.client.lazy.values import devices_of
from tgd.client.tensor import Tensor

__all__ = ["get_parameters", "get_state_dict", "load_state_dict", "safe_load", "safe_save"]

_OPAQUE = (Tensor, type, ModuleType, FunctionType, MethodType, Cluster, Device)


class Repacked(ABC):
    """A part of a model that computes from its tensors in another layout, which is no part of its state."""

    @abstractmethod
    def state(self) -> dict[str, Tensor]:
        """Its tensors, by the names of its constructor's arguments."""

    @abstractmethod
    def repack(self) -> None:
        """Makes that layout, unless it is there for the state as it is now."""

    def __reduce__(self) -> tuple[Any, ...]:
        return self._of_state, (self.state(),)

    @classmethod
    def _of_state(cls, state: dict[str, Tensor]) -> Self:
        (part := cls(**state)).repack()
        return part


class Extras(dict[str, Tensor]):
    """Tensors that a state dict may have more or fewer of. Loading adds the former, and sets the latter to zero."""


def get_state_dict(obj: object, prefix: str = "") -> dict[str, Tensor]:
    """The tensors in an object's attributes, lists and dicts, at any depth, under names such as `layers.0.weight`."""
    return {name: part for name, part in _named(obj, prefix, ()) if isinstance(part, Tensor)}


def repack(model: object) -> None:
    for part in {id(part): part for _, part in _named(model, "", ()) if isinstance(part, Repacked)}.values():
        part.repack()


def _named(obj: Any, prefix: str, path: tuple[int, ...]) -> Iterator[tuple[str, Tensor | Repacked | Extras]]:
    if isinstance(obj, Tensor | Repacked | Extras):
        yield prefix.removesuffix("."), obj
    if id(obj) not in path and not isinstance(obj, _OPAQUE):
        for name, part in _parts(obj).items():
            yield from _named(part, f"{prefix}{name}.", (*path, id(obj)))


def _parts(obj: Any) -> Mapping[Any, object]:
    obj = obj.state() if isinstance(obj, Repacked) else obj._asdict() if hasattr(obj, "_asdict") else obj
    if isinstance(obj, Mapping):
        return obj
    return dict(enumerate(obj)) if isinstance(obj, list | tuple) else _attributes(obj)


def _attributes(obj: object) -> dict[str, object]:
    slots = (name for kind in type(obj).__mro__ for name in getattr(kind, "__slots__", ()) if not name.startswith("__"))
    is_ours = type(obj).__module__.startswith(("tgd.client", "tgd.compiler", "tgd.runtime"))
    return {} if is_ours else {name: getattr(obj, name, None) for name in slots} | getattr(obj, "__dict__", {})


def get_parameters(obj: object) -> list[Tensor]:
    """The tensors that `get_state_dict` finds, as a list for an optimizer. One with several names is in it once."""
    return list({id(tensor): tensor for tensor in get_state_dict(obj).values()}.values())


def load_state_dict(
    model: object, state_dict: Mapping[str, Any], strict: bool = True, verbose: bool = False
) -> list[Tensor]:
    """Gives the model's tensors these values, laid out over devices as they are now, and returns those that it set.

    A value keeps its own type. With `strict`, each tensor needs one under some name of its. Nothing is changed
    unless all of it fits.
    """
    targets = get_state_dict(model)
    found = {id(target): name for name, target in targets.items() if name in state_dict}
    extras = {f"{name}.": part for name, part in _named(model, "", ()) if isinstance(part, Extras)}
    unset = {id(tensor): tensor for part in extras.values() for tensor in part.values() if id(tensor) not in found}
    missing = [name for name, target in targets.items() if id(target) not in found and id(target) not in unset]
    if strict and missing:
        raise KeyError(f"the state dict lacks {', '.join(missing)}")
    values = {}
    for name in found.values():
        target, value = targets[name], state_dict[name]
        value = value.detach() if isinstance(value, Tensor) else Tensor(value, devices_of(target._node)[0])
        if value.shape != target.shape and not value.numel() == target.numel() == 1:
            raise ValueError(f"{name} has the shape {value.shape} in the state dict, and {target.shape} in the model")
        if target.requires_grad and not value.dtype.is_float:
            raise TypeError(f"{name} is {value.dtype} in the state dict, and the model wants its gradient")
        values[name] = value.reshape(target.shape).shard_like(target)
    added = {
        (prefix, name): Tensor(value, devices_of(next(iter(targets.values()))._node)[0], requires_grad=False)
        for prefix in extras
        for name, value in state_dict.items()
        if name.startswith(prefix) and name not in targets
    }
    # A partial load leaves all that it does not name.
    zeros = [(tensor, tensor.zeros_like().shard_like(tensor)) for tensor in unset.values() if not missing]
    if values:
        Tensor.realize(*values.values(), *added.values())
    if verbose:
        print(f"loaded {len(values)} of {len(targets)} tensors")
    with uninterrupted:
        loaded = [targets[name].replace(value) for name, value in values.items()]
        for tensor, zero in zeros:
            tensor.replace(zero)
        for (prefix, name), tensor in added.items():
            extras[prefix][name.removeprefix(prefix)] = tensor
    values.clear()  # so that they can be repacked in place
    repack(model)
    return loaded
