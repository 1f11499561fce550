"""What was measured of a cluster's hosts, kept on disk for a day so that later programs need not measure again."""

from __future__ import annotations

import shutil
import time
import warnings
from typing import TYPE_CHECKING

import msgspec

from tgd.runtime import settings
from tgd.runtime.errors import CacheError
from tgd.runtime.files.disk_cache import DiskCache

if TYPE_CHECKING:
    from tgd.client.cluster.device import Device

_LIFETIME = 24 * 3600.0  # seconds
_CACHE_BYTES = 16 << 20

Key = tuple[str, ...]
Figures = tuple[float, ...]
_Entries = dict[Key, tuple[float, Figures]]  # each with the time at which it was measured


def host_key(device: Device) -> str:
    """What its host is called from one program to the next. A private daemon has a new socket each time."""
    connection = device._connection
    address = connection.lease.supervisor.host.address
    is_private = address.port is None and device._cluster._on_close is not None
    return f"private {connection.number}" if is_private else str(address)


def recall(kind: str) -> dict[Key, Figures]:
    """Those of this kind that have not expired, the oldest first."""
    return {key: figures for key, (_, figures) in _read(kind).items()}


def remember(kind: str, key: Key, figures: Figures) -> None:
    """Two programs that do this at once may lose a measurement, which is then only taken again."""
    entries = _read(kind)
    entries.pop(key, None)
    entries[key] = time.time(), figures
    try:
        _cache().put(kind, msgspec.msgpack.encode(entries))
    except CacheError as error:
        warnings.warn(f"{error}. The hosts will be measured again in each run", stacklevel=1)


def forget_all() -> None:
    """So that no later program plans by them, whatever its model, its slots and the order of its hosts."""
    shutil.rmtree(_cache().folder, ignore_errors=True)


def _read(kind: str) -> _Entries:
    data, now = _cache().get(kind), time.time()
    entries = msgspec.msgpack.decode(data, type=_Entries) if data else {}
    return {key: entry for key, entry in entries.items() if 0 <= now - entry[0] < _LIFETIME}


def _cache() -> DiskCache:
    return DiskCache(settings.cache() / "measured-1", _CACHE_BYTES)
