"""NVIDIA's GPUs through their own driver: kernels that NVRTC builds, products by cuBLASLt, and replays as graphs.

The rest is imported only on a machine that has a card, since it needs an extra that no other has a use for.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

from tgd.runtime.backends.cuda.extras import ADVICE
from tgd.runtime.backends.interface import Device
from tgd.runtime.backends.offers import Offer

__all__ = ["ADVICE", "discover", "open_devices", "self_test"]

_NO_DEVICE = 100


def discover() -> list[Offer]:
    try:
        if ctypes.CDLL("libcuda.so.1").cuInit(0) == _NO_DEVICE:
            return []
    except OSError:
        return []
    from tgd.runtime.backends.cuda import cards

    return cards.discover()


def self_test(offer: Offer) -> Offer:
    from tgd.runtime.backends.cuda import checks

    checks.try_card(offer)
    return offer


def open_devices(offers: Sequence[Offer]) -> Sequence[Device]:
    from tgd.runtime.backends.cuda import cards

    return cards.open_devices(offers)
