"""`tgd generate`."""

from __future__ import annotations

import json
import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from tgd.cli.clusters import Hosts, Local, Profile, Timeout, opening, profiled

if TYPE_CHECKING:
    from rich.console import Console

    from tgd.client.cluster import Cluster, Device
    from tgd.models.loading import Progress


def generate(
    model: Annotated[str, Argument(help="A Hugging Face model's name, or a folder.")],
    prompt: str,
    max_tokens: Annotated[int, Option(metavar="N", min=1, help="The most tokens to add.")] = 64,
    chat: Annotated[bool, Option("--chat", help="Put the prompt in the model's chat template.")] = False,
    temperature: Annotated[float, Option(metavar="T", help="Sample, rather than take the likeliest token.")] = 0.0,
    top_k: Annotated[int | None, Option(metavar="K", help="Sample among the K likeliest tokens.")] = None,
    top_p: Annotated[float | None, Option(metavar="P", help="Sample among the likeliest that add up to P.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Make sampling repeatable.")] = None,
    split: Annotated[
        Literal["pipeline", "tensor"], Option(help="Give each device some of the layers, or a part of each layer.")
    ] = "pipeline",
    layers: Annotated[
        str | None, Option(metavar="N,N", help="The layers on each device of a pipeline. Default: by free memory.")
    ] = None,
    quantize: Annotated[
        Literal["q8_0", "q4_0"] | None, Option(help="Pack the weights in ggml's blocks of 8 or 4 bits each.")
    ] = None,
    tune: Annotated[bool, Option("--tune", help="Search for faster kernels first. Later runs use them too.")] = False,
    tune_seconds: Annotated[float, Option(metavar="S", help="How long --tune may search.")] = 60.0,
    profile: Profile = None,
    hosts: Hosts = None,
    local: Local = None,
    timeout: Timeout = 10.0,
    as_json: Annotated[bool, Option("--json", help="Print one JSON document, at the end.")] = False,
) -> None:
    """Stream text from a language model whose layers are spread over the cluster."""
    started = time.perf_counter()
    with opening(hosts, local, timeout) as opened:
        from tgd.client.kernels import tuning
        from tgd.client.tensor import Tensor
        from tgd.models.generation import Generator, Sampling, check_prompt
        from tgd.models.hub import ModelFiles
        from tgd.models.loading import load, read_model_config
        from tgd.models.text import Tokenizer

        # All that can be refused without a cluster is, before anything large is downloaded or sent.
        if not prompt:
            raise ValueError("the prompt is empty")
        Sampling(temperature, top_k, top_p).check()
        if not 0 < tune_seconds < math.inf:
            raise ValueError(f"--tune-seconds has to be a positive number, not {tune_seconds}")
        if layers is not None and not all(count.strip().isdecimal() for count in layers.split(",")):
            raise ValueError(f"--layers takes a number for each device, as in 10,20; not {layers!r}")
        counts = None if layers is None else [int(count) for count in layers.split(",")]
        files = ModelFiles(model)
        config = read_model_config(files)
        tokenizer = Tokenizer(files)
        ids, stop = tokenizer.encode(prompt, chat), tokenizer.stop_tokens()
        check_prompt(len(ids), config.context)

        cluster = opened()
        files.weights()
        weight_bytes = 0

        def progress(device: Device, sent: int, total: int) -> None:
            nonlocal weight_bytes
            show(device, sent, total)
            if sent == total:  # kernels are sent after that
                weight_bytes = cluster.stats()["bytes_sent"]

        with _progress_bars(cluster, "quantising" if quantize else "reading") as show:
            positions = len(ids) + max_tokens - 1
            loaded = load(files, split=split, layers=counts, quantize=quantize, positions=positions, progress=progress)
            generator = Generator(loaded)
            cluster.synchronize()
        if tune:
            # A rehearsal shows which kernels this very request spends its time in.
            with tuning.tune(tune_seconds), _console().status("rehearsing"):
                for _ in generator.generate(ids, max_tokens, (), temperature, top_k, top_p):
                    pass
        with _console().status("compiling"):
            generator.warm_up(len(ids) + max_tokens, temperature, top_k, top_p, tokens=min(max_tokens, 2))
        if seed is not None:
            Tensor.manual_seed(seed)
        times: list[float] = []
        tokens = []

        def timed() -> Iterator[int]:
            for token in generator.generate(ids, max_tokens, stop, temperature, top_k, top_p):
                times.append(time.perf_counter())
                tokens.append(token)
                yield token

        with profiled(profile):
            times.append(time.perf_counter())
            pieces = tokenizer.stream(ids, timed())
            text = "".join(pieces) if as_json else _echo("" if chat else prompt, pieces)

    figures = {
        "load_s": times[0] - started,
        "prefill_tok_s": len(ids) / (times[1] - times[0]),
        "decode_tok_s": (len(tokens) - 1) / (times[-1] - times[1]) if len(tokens) > 1 else 0.0,
        "weight_bytes_sent": weight_bytes,
    }
    if as_json:
        print(json.dumps({"text": text, "token_ids": tokens, **figures}))
        return
    count = len({device.host for device in cluster.devices})
    print(
        f"[{count} host{'s' * (count > 1)} | load {figures['load_s']:.1f} s, {weight_bytes / 1e6:.0f} MB "
        f"| prefill {len(ids)} tokens, {figures['prefill_tok_s']:.0f} tok/s "
        f"| decode {len(tokens)} tokens, {figures['decode_tok_s']:.1f} tok/s]",
        file=sys.stderr,
    )


def _echo(lead: str, pieces: Iterator[str]) -> str:
    written = []
    try:
        print(lead, end="", flush=True)
        for piece in pieces:
            print(piece, end="", flush=True)
            written.append(piece)
    finally:
        print(flush=True)
    return "".join(written)


def _console() -> Console:
    from rich.console import Console

    return Console(stderr=True)


@contextmanager
def _progress_bars(cluster: Cluster, before: str) -> Iterator[Progress]:
    """`before` says what goes on until the first weights are sent."""
    from rich import progress as rich

    columns = (rich.TextColumn("{task.description}", markup=False), rich.BarColumn(), rich.DownloadColumn())
    console = _console()
    with rich.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bars:
        waiting = bars.add_task(before, total=None)
        tasks = {device: bars.add_task(f"loading device {at}", total=0) for at, device in enumerate(cluster.devices)}

        def show(device: Device, sent: int, total: int) -> None:
            bars.update(waiting, visible=False)
            bars.update(tasks[device], completed=sent, total=total)

        yield show
