"""The back ends: one folder for each driver, behind `interface.py`.

Only engines and the probe load one, so neither a client nor a supervisor needs a driver. To add one, give it
a folder whose `__init__.py` has the names of `interface.Backend`, and a line in `KINDS`.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from tgd.runtime.backends.interface import Backend

# The devices that each back end drives. The best comes first.
KINDS = {"cpu": ("cpu",), "cuda": ("gpu",), "opencl": ("cpu", "gpu")}


def load(name: str) -> Backend:
    return cast("Backend", importlib.import_module(f"{__name__}.{name}"))


def check_name(name: str) -> str:
    if name != "auto" and name not in KINDS:
        raise ValueError(f"this version of tgd has no back end {name!r}: choose from auto, {', '.join(KINDS)}")
    return name
