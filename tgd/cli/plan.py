"""`tgd plan`."""

from __future__ import annotations

import json
from typing import Annotated

from typer import Option

from tgd.cli import model_options as options
from tgd.cli.clusters import Hosts, Local, Timeout, open_cluster_with_progress
from tgd.cli.progress import Bars


def plan(
    model: options.Model,
    slots: Annotated[
        int, Option(metavar="N", help="How many requests run at a time: 1 in `tgd chat`, and 8 in `tgd api`.")
    ] = 1,
    context: options.Context = None,
    cache_tokens: options.CacheTokens = None,
    quantize: options.Quantize = None,
    dtype: options.Dtype = None,
    adapter: options.Adapter = None,
    measure: Annotated[bool, Option("--measure", help="Forget all earlier measurements, and measure again.")] = False,
    hosts: Hosts = None,
    local: Local = None,
    timeout: Timeout = 10.0,
    as_json: Annotated[bool, Option("--json", help="Print one JSON document rather than tables.")] = False,
) -> None:
    """Show where `--split auto` puts a language model, why, and how fast it should be."""
    from tgd.cli.plan_report import describe, show
    from tgd.client.cluster.measurements import forget_all
    from tgd.models.loading import Loader
    from tgd.models.serving.deployment import Limits

    loader, limits = Loader(model, dtype, adapter, "auto", None, quantize), Limits(slots, context, cache_tokens)
    limits.check(loader.config.context)
    with open_cluster_with_progress(hosts, local, timeout) as cluster:
        options.tell_of_unused_hosts(cluster)
        loader.source.download()
        if measure:
            forget_all()
        with Bars() as bars:
            made = loader.plan(cluster.devices, limits.least_room(loader.config.context), bars.report, measure)
        description = describe(model, made, cluster)
    if as_json:
        print(json.dumps(description))
    else:
        show(description)
