"""Gives the bindings the functions of driver.py as C functions. One call runs at a time."""

import ctypes
import functools
import inspect
import os
import threading
import traceback

from cuda.bindings import nvrtc
from support.stand_in import driver, kernels

_lock = threading.RLock()  # a finalizer may call in during a call
kernels.keep_sources(nvrtc)


def address_of(name):
    return ctypes.cast(_callback(name), ctypes.c_void_p).value if hasattr(driver, name) else 0


@functools.cache
def _callback(name):
    """A parameter is 64 bits wide, unless it is annotated with another type."""
    function = getattr(driver, name)
    parameters = inspect.signature(function).parameters.values()
    types = [ctypes.c_ulong if each.annotation is each.empty else each.annotation for each in parameters]

    def call(*args):
        try:
            with _lock:
                driver.count(name)
                driver.require(name == "cuInit" or driver.CARDS, driver.Status.NOT_INITIALIZED)
                function(*args)
            return 0
        except driver.Refusal as refusal:
            return refusal.args[0]
        except BaseException:  # a rule is broken whose breach is undefined, so no status tells of it
            traceback.print_exc()
            os.abort()

    return ctypes.CFUNCTYPE(ctypes.c_int, *types)(call)
