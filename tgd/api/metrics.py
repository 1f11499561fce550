"""The service's state and the server's own counts, for Prometheus."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tgd.models.serving.service import Service

_GAUGES = {
    "running": ("requests_running", "Requests that have a slot."),
    "waiting": ("requests_waiting", "Requests that wait for a slot."),
    "context": ("context_tokens", "The most tokens of a prompt with its answer."),
    "pages": ("cache_pages", "Pages of the KV cache."),
    "pages_held": ("cache_pages_held", "Pages that running requests hold."),
}
_COUNTERS = {
    "prompt_tokens": "Tokens of prompts.",
    "cached_tokens": "Tokens of prompts that were found in the cache.",
    "generated_tokens": "Tokens of answers.",
    "preemptions": "Times that a request gave up its pages, to be computed again.",
    "recoveries": "Times that the model was loaded again after a failure.",
}
_WAITS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics(Collector):
    def __init__(self, service: Service) -> None:
        self._service, self.registry = service, CollectorRegistry()
        self.refusals = Counter("tgd_api_refusals", "Requests that got an error.", ["status"], registry=self.registry)
        self.first_token = Histogram(
            "tgd_api_first_token_seconds", "From a request to its first token.", buckets=_WAITS, registry=self.registry
        )
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        status = self._service.status()
        yield GaugeMetricFamily("tgd_api_up", "Whether the model takes requests.", not status.problem)
        yield GaugeMetricFamily("tgd_api_devices", "Devices that hold the model.", len(status.devices))
        for field, (name, meaning) in _GAUGES.items():
            yield GaugeMetricFamily(f"tgd_api_{name}", meaning, getattr(status, field))
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"tgd_api_{name}", meaning, getattr(status, name))
