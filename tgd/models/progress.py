"""How long work tells of its progress."""

from collections.abc import Callable
from typing import TypeAlias

from tgd.client.cluster import Device

Progress: TypeAlias = Callable[[Device, int, int], None]  # a device, the bytes sent to it so far, and its total
Report: TypeAlias = Callable[[str, int, int], None]  # what goes on, how much of it is done, and of how much


def silent(what: object, done: int, total: int) -> None:
    pass
