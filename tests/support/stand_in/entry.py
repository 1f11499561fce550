"""Gives the bindings the functions of driver.py, graphs.py and cublas.py as C functions. One call runs at a time."""

import ctypes
import functools
import inspect
import os
import threading
import traceback

from cuda.bindings import nvrtc
from support.stand_in import cublas, driver, graphs, kernels

_lock = threading.RLock()  # a finalizer may call in during a call
kernels.keep_sources(nvrtc)
ctypes.CDLL("libcublasLt.so.13")  # one that is loaded is preferred to the wheel's


def address_of(name):
    if name in cublas.FORWARDED:
        return ctypes.cast(getattr(cublas.real_library(), name), ctypes.c_void_p).value
    module = next((module for module in (cublas, graphs) if hasattr(module, name)), driver)
    return ctypes.cast(_callback(module, name), ctypes.c_void_p).value if hasattr(module, name) else 0


@functools.cache
def _callback(module, name):
    """A parameter is 64 bits wide, unless it is annotated with another type."""
    function = getattr(module, name)
    parameters = inspect.signature(function).parameters.values()
    types = [ctypes.c_ulong if each.annotation is each.empty else each.annotation for each in parameters]

    def call(*args):
        try:
            with _lock:
                driver.count(name)
                driver.require(name == "cuInit" or driver.CARDS, driver.Status.NOT_INITIALIZED)
                driver.require(name != os.environ.get("STAND_IN_REFUSES"))
                function(*args)
            return 0
        except driver.Refusal as refusal:
            return refusal.args[0]
        except BaseException:  # a rule is broken whose breach is undefined, so no status tells of it
            traceback.print_exc()
            os.abort()

    return ctypes.CFUNCTYPE(ctypes.c_int, *types)(call)
