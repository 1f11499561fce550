"""Large schedules on disk, such as a model's. They are pickled, with each device as its number among the graph's."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from typing import Any

from blake3 import blake3

from tgd.client.cluster import Device
from tgd.client.kernels import compile_cache, tuning_cache
from tgd.compiler.ir.ops import INDEX, VOID
from tgd.compiler.ir.uop import UOp
from tgd.compiler.schedule.compile import Schedule
from tgd.compiler.schedule.memory import Placeholder
from tgd.compiler.schedule.structure import Structure
from tgd.compiler.tracking import is_recording
from tgd.runtime.buffer import Buffer

_LARGE = 1000  # entries. A smaller graph is compiled about as soon as it is found


def schedule_cached(structure: Structure, compile: Callable[[], Schedule]) -> Schedule:
    """While rewrites are being recorded, they are really made."""
    if len(structure.entries) < _LARGE or is_recording():
        return compile()
    outside: list[Any] = [INDEX, VOID]
    if (pickled := _pickled((structure.entries, structure.roots, structure.held, structure.origins), outside)) is None:
        return compile()
    hosts = [device.host for device in outside[2:]]
    devices = [(hosts.index(device.host), device.info, tuning_cache.known(device.info)) for device in outside[2:]]
    key = repr(("schedule", blake3(pickled).hexdigest(), devices))
    if data := compile_cache.load(key):
        schedule: Schedule = _Unpickler(data, outside).load()
    elif data := _pickled(schedule := compile(), outside):
        compile_cache.save(key, data)
    return schedule


def _pickled(value: object, outside: list[Any]) -> bytes | None:
    try:
        _Pickler(file := io.BytesIO(), outside).dump(value)
    except RecursionError:  # a kernel is very deep
        return None
    return file.getvalue()


class _Pickler(pickle.Pickler):
    """It names what is in `outside` by its position, and adds the devices that it meets."""

    def __init__(self, file: io.BytesIO, outside: list[Any]) -> None:
        super().__init__(file)
        self._outside = outside

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Device) or value is INDEX or value is VOID:
            if not any(value is known for known in self._outside):
                self._outside.append(value)
            return _outsider, (list(map(id, self._outside)).index(id(value)),)
        if isinstance(value, UOp):
            return UOp, (value.op, value.dtype, value.src, value.arg)
        if isinstance(value, Placeholder):
            return Placeholder, (value.device, value.size, value.origin)
        return (Buffer.view, (value.base, value.offset, value.size)) if isinstance(value, Buffer) else NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, outside: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._outside = outside

    def find_class(self, module: str, name: str) -> Any:
        return self._outside.__getitem__ if name == _outsider.__name__ else super().find_class(module, name)


def _outsider(position: int) -> object:
    raise pickle.UnpicklingError("a schedule can only be read along with its devices")
