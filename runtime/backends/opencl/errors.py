"""The driver's errors, as tgd's."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyopencl as cl

from tgd.runtime.errors import DeviceError, Error, OutOfMemory


@contextmanager
def driver_errors(operation: str) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise translate(error, operation) from None


def translate(error: Exception, operation: str) -> Error:
    if isinstance(error, cl.MemoryError):
        return OutOfMemory(f"ran out of memory for {operation}: {error}")
    return DeviceError(f"failed at {operation}: {error}")
