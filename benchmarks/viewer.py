"""The page of `tgd viz` stays responsive: a real trace of two hosts with 200,000 events, against one with 2,000."""

import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from playwright.sync_api import Page

import tgd
from benchmarks.support.harness import Result, tcp_cluster
from tests.viz.browser import CHROMIUM, chromium, viewing
from tgd import Tensor
from tgd.client.profiling import profile

LARGE, SMALL = 200_000, 2000
KERNELS, HOPS = 48, 2  # a step has a send and a receive too for each hop
# How many times as long each may take, with a hundred times the events.
LIMITS = {"open a trace of": 15, "a frame of zoom or pan (95th percentile) among": 3, "find a kernel among": 6}

# Each action is timed from its event until its pixels are drawn, the wait for the next frame included.
ACTIONS = """async () => {
    const canvas = document.querySelector("canvas"), box = canvas.getBoundingClientRect();
    const frame = () => new Promise(requestAnimationFrame);
    const timed = async (action) => {
        await frame();
        const start = performance.now();
        action();
        await frame();
        canvas.getContext("2d").getImageData(0, 0, 1, 1);  // which waits for the pixels
        return performance.now() - start;
    };
    const clientX = box.x + box.width / 3, clientY = box.y + 50, times = {zoom: [], search: []};
    for (const turn of [{deltaY: -60}, {deltaX: 40}, {deltaY: 60}]) {
        const wheel = () => canvas.dispatchEvent(new WheelEvent("wheel", {clientX, clientY, ...turn}));
        for (let count = 0; count < 40; count++) times.zoom.push(await timed(wheel));
    }
    const rows = document.querySelector(".summary tbody").rows;
    for (let count = 0; count < 10; count++) times.search.push(await timed(() => rows[count % rows.length].click()));
    return times;
}"""


def record(cluster: tgd.Cluster, path: Path, events: int) -> int:
    @tgd.jit
    def step(x: Tensor) -> Tensor:
        for hop in range(HOPS):
            for number in range(KERNELS):
                x = (x.sin() if number % 2 else x.softmax()).contiguous()
            x = x.to(cluster.devices[(hop + 1) % 2])
        return x

    x = Tensor(np.ones(256, np.float32))
    for _ in range(3):
        step(x).numpy()
    with profile(path, summary=False):
        for _ in range(events // (HOPS * (KERNELS + 2))):
            step(x).numpy()
    return sum(event["ph"] == "X" for event in json.loads(path.read_bytes())["traceEvents"])


def visit(page: Page, path: Path) -> list[float]:
    """Milliseconds to open the file, for the 95th percentile of frames, and for the median search."""
    with viewing(path) as url:
        start = time.perf_counter()
        page.goto(url)
        page.wait_for_function("() => document.querySelector('canvas')?.clientHeight", timeout=120_000)
        opened = 1e3 * (time.perf_counter() - start)
        times = page.evaluate(ACTIONS)
    return [opened, statistics.quantiles(times["zoom"], n=20)[-1], statistics.median(times["search"])]


def measure() -> Iterator[Result]:
    if not CHROMIUM:
        raise SystemExit("the viewer's benchmark needs Chromium")
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("large.json", "small.json")]
        with tcp_cluster(2) as cluster:
            many, few = (record(cluster, path, events) for path, events in zip(paths, (LARGE, SMALL)))
        assert many >= LARGE
        with chromium() as browser:
            page = browser.new_page(viewport={"width": 1600, "height": 900})
            large, small = np.median([[visit(page, path) for path in paths] for _ in range(3)], axis=0)
    for (work, limit), ours, reference in zip(LIMITS.items(), large, small):
        figures = f"{ours:.0f} ms", f"{few:,} events: {reference:.0f} ms", f"{ours / reference:.1f}×"
        yield Result(f"viewer: {work} {many:,} events", *figures, f"≤ {limit}×", bool(ours <= limit * reference))
