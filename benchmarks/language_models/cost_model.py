"""The planner's model of a token's cost, against what up to 64 daemons count while they decode.

A few cores cannot time such a cluster, but its messages and bytes are the same on any machine. The links are not
measured, so the planner and the client both take them for gigabit Ethernet. The planner also takes a message to cost
the same in any cluster. That is checked on a tensor split of a model so small that messages are most of the work.
"""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import tgd
from benchmarks.many_hosts import cpu_seconds, wait_until_idle
from benchmarks.support.harness import Result, at_most, daemons, duration
from benchmarks.support.random_gguf import Shape, write_random_gguf
from tgd.client.cluster.hosts import Host
from tgd.client.cluster.routes import ETHERNET
from tgd.client.cluster.status import fetch_status
from tgd.models import Generator
from tgd.models.planning.costs import CostModel, Traffic
from tgd.models.planning.planner import layout_of, workload_of
from tgd.runtime.errors import Error
from tgd.runtime.wire.reconnection import TICK

COUNTS = 4, 16, 64
SHAPES = {
    "tensor": Shape(width=2048, inner=2048, layers=2, heads=64, key_heads=64),
    "pipeline": Shape(width=256, inner=256, layers=64, heads=4, key_heads=4),
}
SHORT, LONG = 4, 24  # tokens. The difference of two sequences leaves out the prompt
TOLERANCE = 0.05


class Counts(NamedTuple):
    """The daemons' CPU time, and what they send each other."""

    seconds: float
    messages: float
    bytes: float


def totals(hosts: dict[str, int]) -> Counts:
    seconds = cpu_seconds(list(hosts.values()))
    time.sleep(10 * TICK)  # for each engine to tell its daemon
    messages = size = 0
    for status in fetch_status(list(map(Host.parse, hosts)), 60):
        if isinstance(status, Error):
            raise status
        messages, size = messages + status.totals["peer_messages"], size + status.totals["peer_bytes"]
    return Counts(seconds, messages, size)


def against_model(work: str, counted: float, expected: float) -> Result:
    error = expected / counted - 1
    figures = f"{counted:,.0f}", f"the planner's estimate: {expected:,.0f}", f"{error:+.1%}"
    return Result(work, *figures, f"± {TOLERANCE:.0%}", abs(error) <= TOLERANCE)


def token_costs(cluster: tgd.Cluster, hosts: dict[str, int], file: Path, split: str) -> tuple[Counts, Traffic]:
    """As counted, and as the planner expects."""
    count = len(hosts)
    layers = [SHAPES[split].layers // count] * count if split == "pipeline" else None
    generator = Generator(model := tgd.models.load(file, cluster.devices[:count], split=split, layers=layers))
    readings = []
    for tokens in (SHORT, SHORT, LONG):
        assert len(list(generator.generate([1], tokens))) == tokens
        cluster.synchronize()
        readings.append(totals(hosts))
    counted = Counts(*((c - b - (b - a)) / (LONG - SHORT) for a, b, c in zip(*readings)))
    return counted, CostModel(workload_of(model, 1), {}, lambda *_: ETHERNET).traffic(layout_of(model))


def compare(cluster: tgd.Cluster, hosts: dict[str, int], file: Path, split: str) -> Iterator[Result]:
    each = {}  # seconds for a message
    for count in COUNTS:
        counted, expected = token_costs(cluster, dict(list(hosts.items())[:count]), file, split)
        work, each[count], few = f"{count} hosts, {split} split", counted.seconds / counted.messages, COUNTS[0]
        yield against_model(f"{work}, messages for a token", counted.messages, expected.messages)
        yield against_model(f"{work}, bytes for a token", counted.bytes, expected.bytes)
        if split == "tensor" and count > few:
            figures = duration(each[count]), f"{few} hosts: {duration(each[few])}"
            yield at_most(f"{work}, daemons' CPU time for each message", *figures, each[count] / each[few], None)


def measure() -> Iterator[Result]:
    with tempfile.TemporaryDirectory(dir="build") as folder, daemons(max(COUNTS)) as started:
        files = {split: write_random_gguf(Path(folder, f"{split}.gguf"), SHAPES[split], "Q4_0") for split in SHAPES}
        with tgd.connect(*(f"{address}#0" for address in started), timeout=300, lease=600) as cluster:
            wait_until_idle(list(started.values()))
            for split, file in files.items():
                yield from compare(cluster, started, file, split)
