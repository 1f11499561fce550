"""How a daemon is to run: the flags of `tgd serve`."""

from dataclasses import dataclass

# Where engines listen, above the daemon's port. Other daemons of this host may want the very next ones.
ENGINE_OFFSETS = range(100, 356)


@dataclass(frozen=True, kw_only=True)
class Options:
    version: str  # tgd's
    listen: str | None
    advertise: str | None
    insecure: bool
    backend: str
    devices: tuple[str, ...]
    cpu_devices: int
    memory_limit: int | None
    client_memory: int | None
    max_clients: int
    lease: float
    drain: float
    cache_size: int
    folders: tuple[str, ...]  # from which engines may read weights
    allows_hub: bool
    metrics: str | None
    owner: int | None  # of a private daemon: the parent process, which it must not outlive
