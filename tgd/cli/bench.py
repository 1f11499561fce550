"""`tgd bench`."""

import importlib.util
import json
from pathlib import Path
from typing import Annotated

from typer import Option

from tgd.cli.clusters import Hosts, Local, Profile, Timeout, open_cluster_with_progress, profiled
from tgd.cli.progress import Bars
from tgd.runtime.devices import parse_bytes


def bench(
    hosts: Hosts = None,
    local: Local = None,
    max_size: Annotated[
        str, Option(metavar="SIZE", help="Of copies and collectives. Less is also less compute.")
    ] = "64M",
    plot: Annotated[Path | None, Option(metavar="FILE", help="Also draw the results, as .png, .svg or .pdf.")] = None,
    profile: Profile = None,
    timeout: Timeout = 10.0,
    as_json: Annotated[bool, Option("--json", help="Print one JSON document rather than tables.")] = False,
) -> None:
    """Measure a cluster: latency, copies, collectives, matmul, and how training scales."""
    from tgd.bench import report

    size = parse_bytes(max_size)
    if plot and not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib: install it, or tgd's extra `plot`")
    if plot and (plot.suffix.lower() not in (".png", ".svg", ".pdf") or not plot.parent.is_dir()):
        raise ValueError(f"cannot draw to {plot}: it has to be a .png, .svg or .pdf in a folder that exists")
    with open_cluster_with_progress(hosts, local, timeout) as cluster, profiled(profile), Bars() as bars:
        results = report.measure(cluster, size, bars.report)
    if as_json:
        print(json.dumps(results))
    else:
        report.show(results)
    if plot:
        report.plot(results, plot)
