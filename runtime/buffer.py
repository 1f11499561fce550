"""Buffers and programs: a client's names for memory and code that live in an engine."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

import numpy as np

from tgd.runtime.devices import OPENCL_C, DeviceInfo
from tgd.runtime.wire.base import MAX_SOURCE, WINDOW

if TYPE_CHECKING:
    from typing_extensions import Buffer as BytesLike


class Owner(Protocol):
    """The device of a buffer or a program, as far as they and the compiler need to know it."""

    @property
    def info(self) -> DeviceInfo: ...
    @property
    def host(self) -> str: ...
    def _write(self, buffer: Buffer, data: memoryview, cache: bool) -> None: ...
    def _read(self, buffer: Buffer, into: memoryview) -> None: ...
    def _release(self, handle: int) -> None: ...


class Buffer:
    """Raw memory on a device, from `device.alloc`. It is freed by `free()`, or with the last reference.

    `device` is where it lies, and `size` its length in bytes. A view has the buffer that owns its memory as `base`,
    and starts at `offset` there.

    A buffer without a handle is a placeholder: it holds no memory, and each replay binds another in its place.
    """

    __slots__ = ("__weakref__", "_handle", "_prefetched", "_version", "base", "device", "offset", "size")

    def __init__(self, device: Owner, size: int, handle: int | None = None) -> None:
        self.device = device
        self.size = size
        self.base: Buffer | None = None  # of a view: the buffer that owns the memory
        self.offset = 0
        self._handle = handle
        self._version = 0  # how many writes of it have been sent
        self._prefetched: tuple[int, Any] | None = None  # a version, and the request for its contents

    @property
    def handle(self) -> int:
        """The engine's name for the memory."""
        handle = (self.base or self)._handle
        if handle is None:
            raise ValueError(f"{self} has no memory: it was freed, or is a placeholder that nothing is bound to")
        return handle

    def view(self, offset: int, size: int) -> Buffer:
        """A buffer for `size` bytes of the same memory, from `offset` on. Nothing is copied."""
        offset, size = operator.index(offset), operator.index(size)
        if offset < 0 or size < 0 or offset + size > self.size:
            raise ValueError(f"a view of {size} bytes at offset {offset} does not fit in {self}")
        view = Buffer(self.device, size)
        view.base, view.offset = self.base or self, self.offset + offset
        return view

    def write(self, data: BytesLike | np.ndarray[Any, Any], *, cache: bool = False) -> None:
        """Copies bytes or an array to the start of the buffer. `data` may be changed once this returns.

        With `cache`, the host keeps the data in its weight cache, and what it has there already is not sent.
        """
        self.check_fits()
        raw = _as_bytes(data)
        if len(raw) > self.size:
            raise ValueError(f"cannot write {len(raw)} bytes to {self}")
        (self.base or self)._version += 1
        self.device._write(self, raw, cache)

    def check_fits(self) -> None:
        """Raises OutOfMemory if a large buffer that was never written has got no memory. It asks the host."""
        whole = self.base or self
        if not whole._version and whole.size > min(WINDOW, self.device.info.max_allocation):
            self.view(0, 0).read()

    def read(self) -> bytearray:
        """The contents, once all work that writes them is done."""
        data = bytearray(self.size)
        self.read_into(data)
        return data

    def read_into(self, out: BytesLike | np.ndarray[Any, Any]) -> None:
        """Fills a contiguous array, or other writable memory, from the start of the buffer."""
        if isinstance(out, np.ndarray) and not out.flags.c_contiguous:
            raise ValueError("can only read into a C-contiguous array")
        raw = _as_bytes(out)
        if raw.readonly or len(raw) > self.size:
            raise ValueError(f"can only read {self} into writable memory that is no larger")
        self.device._read(self, raw)

    def free(self) -> None:
        """Gives the memory back, after the work already sent. Does nothing to a view, or a second time."""
        handle, self._handle = self._handle, None
        if handle is not None:
            self.device._release(handle)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Buffer cannot be copied or pickled: use its read(), or a Tensor")

    def __del__(self) -> None:
        self.free()

    def __repr__(self) -> str:
        return f"<Buffer of {self.size} bytes on {self.device}>"


class Program:
    """The source of one or more kernels, from `device.compile`. The device builds it once, before its first launch."""

    __slots__ = ("__weakref__", "device", "format", "handle", "source")

    def __init__(self, device: Owner, source: str, format: str = OPENCL_C) -> None:
        self.handle: int | None = None  # set when the source is sent
        if not isinstance(source, str):
            raise TypeError(f"a program's source is a str, not {type(source).__name__}")
        if len(source.encode()) > MAX_SOURCE:  # which raises ValueError for what is not text
            raise ValueError(f"a program's source is limited to {MAX_SOURCE} bytes")
        if format not in device.info.formats:
            raise ValueError(f"{device} takes programs in {', '.join(device.info.formats)}, not {format}")
        self.device = device
        self.source = source
        self.format = format

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is built anew, since each releases its own handle."""
        return Program, (self.device, self.source, self.format)

    def __del__(self) -> None:
        if self.handle is not None:
            self.device._release(self.handle)

    def __repr__(self) -> str:
        return f"<Program of {len(self.source)} characters on {self.device}>"


def _as_bytes(data: BytesLike | np.ndarray[Any, Any]) -> memoryview:
    if isinstance(data, np.ndarray | np.generic):
        return np.ascontiguousarray(data).reshape(-1).view(np.uint8).data
    view = memoryview(data)
    if not view.nbytes:
        return memoryview(bytearray())  # which `cast` can refuse
    return view.cast("B") if view.c_contiguous else memoryview(view.tobytes())
