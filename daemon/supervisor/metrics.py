"""A daemon's status as Prometheus metrics, over HTTP."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tgd.runtime.address import Address, unquoted
from tgd.runtime.wire.admission import HostStatus

_COUNTERS = {
    "sessions_started": "Clients that were given an engine",
    "refusals": "Connections with an unknown key, and clients past the cap",
    "crashes": "Engines that died",
    "expiries": "Sessions whose lease ran out",
    "kernels": "Kernel launches",
    "peer_bytes": "Bytes sent to other hosts",
    "peer_messages": "Messages with data sent to other hosts",
}


class _Collector(Collector):
    def __init__(self, status: Callable[[], HostStatus]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        yield GaugeMetricFamily("tgd_sessions", "Clients that hold an engine", len(status.clients))
        yield GaugeMetricFamily("tgd_uptime_seconds", "Time since the daemon started", status.seconds)
        yield GaugeMetricFamily("tgd_cache_bytes", "Size of the weight cache", status.cache_used)
        used = GaugeMetricFamily("tgd_memory_used_bytes", "Live buffers", labels=["device", "name"])
        limit = GaugeMetricFamily("tgd_memory_limit_bytes", "Memory for all clients", labels=["device", "name"])
        for number, device in enumerate(status.devices):
            used.add_metric([str(number), device.name], device.memory_used)
            limit.add_metric([str(number), device.name], device.memory_total)
        held: Counter[str] = Counter()
        for client in status.clients:
            held[client.name] += client.memory_used
        by_client = GaugeMetricFamily("tgd_client_memory_bytes", "Live buffers, by invitation", labels=["client"])
        for name, size in held.items():
            by_client.add_metric([name], size)
        yield from (used, limit, by_client)
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"tgd_{name}", meaning, status.totals[name])


def publish(where: str, status: Callable[[], HostStatus]) -> str:
    """Serves on HOST:PORT, or on a PORT of the loopback, from a thread. Returns the URL."""
    where = unquoted(where)
    address = Address.parse(f"127.0.0.1:{where}" if where.isdecimal() else where, 9470)
    if address.port is None:
        raise ValueError("--metrics takes PORT or HOST:PORT")
    registry = CollectorRegistry()
    registry.register(_Collector(status))
    try:
        server, _ = start_http_server(address.port, address.location, registry)
    except OSError as error:
        raise OSError(f"cannot serve metrics on {where}: {error.strerror}") from None
    return Address(address.location, server.server_port).endpoint.replace("tcp", "http", 1) + "/metrics"
