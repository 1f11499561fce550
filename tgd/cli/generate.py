"""`tgd generate`."""

from __future__ import annotations

import io
import itertools
import json
import math
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tgd.cli.clusters import Hosts, Local, Profile, Timeout, opening, profiled
from tgd.cli.model_options import (
    Adapter,
    Dtype,
    Layers,
    Model,
    NoGenerationConfig,
    Quantize,
    Seed,
    Split,
    Temperature,
    TopK,
    TopP,
    device_name,
    layer_counts,
    tell_of_unused_hosts,
)
from tgd.cli.progress import Bars

if TYPE_CHECKING:
    from tgd.client.cluster import Device

_CHARACTERS_A_TOKEN = 100  # far more than any text has


def generate(
    model: Model,
    prompt: Annotated[str, Argument(help="The text to go on from, or - to read it from standard input.")],
    max_tokens: Annotated[int, Option(metavar="N", min=1, help="The most tokens to add.")] = 64,
    chat: Annotated[bool, Option("--chat", help="Put the prompt in the model's chat template.")] = False,
    temperature: Temperature = 0.0,
    top_k: TopK = None,
    top_p: TopP = None,
    seed: Seed = None,
    no_generation_config: NoGenerationConfig = False,
    split: Split = "pipeline",
    layers: Layers = None,
    quantize: Quantize = None,
    dtype: Dtype = None,
    adapter: Adapter = None,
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
        from tgd.models.families import read_family
        from tgd.models.finetuning.adapters import StoredAdapter
        from tgd.models.generation import Generator, Sampling, check_prompt
        from tgd.models.loading import load
        from tgd.models.penalties import GenerationConfig
        from tgd.models.sources import open_source
        from tgd.models.text.tokenizer import Tokenizer

        # All that can be refused without a cluster is, before anything large is downloaded or sent.
        if not prompt:
            raise ValueError("the prompt is empty")
        Sampling(temperature, top_k, top_p).check()
        if not 0 < tune_seconds < math.inf:
            raise ValueError(f"--tune-seconds has to be a positive number, not {tune_seconds}")
        counts = layer_counts(layers)
        source = open_source(model)
        config = read_family(source.config(), source.name)
        generation_config = {} if no_generation_config else source.generation_config()
        GenerationConfig.read(generation_config, config.vocab_size, bool(temperature))
        stored_adapter = None if adapter is None else StoredAdapter(adapter)
        tokenizer = Tokenizer(source)
        if prompt == "-":
            prompt = _standard_input(config.context)
        ids, stop = tokenizer.encode(prompt, chat), tokenizer.stop_tokens()
        check_prompt(len(ids), config.context)

        with Bars() as bars:
            bars.report("reaching the hosts")
            cluster = opened()
        tell_of_unused_hosts(cluster)
        source.download()
        weight_bytes = 0
        used: set[Device] = set()

        def progress(device: Device, sent: int, total: int) -> None:
            nonlocal weight_bytes
            used.add(device)
            bars.report_bytes(f"sending weights to {device_name(cluster, device)}", sent, total, row=device)
            if sent == total:  # kernels are sent after that
                weight_bytes = cluster.stats()["bytes_sent"]

        with Bars() as bars:
            bars.report("reading the model's files")
            loaded = load(
                source,
                dtype=dtype,
                adapter=stored_adapter,
                split=split,
                layers=counts,
                quantize=quantize,
                positions=len(ids) + max_tokens - 1,
                progress=progress,
                report=bars.report_bytes,
            )
            bars.report("arranging the weights on the hosts")
            cluster.synchronize()
        generator = Generator(loaded, generation_config)
        if tune:
            # A rehearsal shows which kernels this very request spends its time in.
            with tuning.tune(tune_seconds), Bars() as bars:
                bars.report("compiling kernels for a rehearsal")
                rehearsal = generator.generate(ids, max_tokens, (), temperature, top_k, top_p, report=bars.report)
                for made, _ in enumerate(rehearsal, 1):
                    bars.report("rehearsing tokens", made, max_tokens)
        with Bars() as bars:
            positions = len(ids) + max_tokens
            generator.warm_up(positions, temperature, top_k, top_p, tokens=min(max_tokens, 2), report=bars.report)
        if seed is not None:
            Tensor.manual_seed(seed)
        times: list[float] = []
        tokens: list[int] = []

        def timed() -> Iterator[int]:
            times.append(time.perf_counter())
            for token in generator.generate(ids, max_tokens, stop, temperature, top_k, top_p, report=bars.report):
                times.append(time.perf_counter())
                tokens.append(token)
                if as_json:
                    bars.report("generating tokens", len(tokens), max_tokens)
                yield token

        with profiled(profile):
            with Bars() as bars:  # which have to be gone before text is shown
                stream = timed()
                first = list(stream) if as_json else [next(stream)]
            pieces = tokenizer.stream(ids, itertools.chain(first, stream))
            text = "".join(pieces) if as_json else _echo("" if chat else prompt, pieces)

    devices = [device for device in cluster.devices if device in used]
    ending = "stop" if tokens[-1] in stop else "length" if len(tokens) == max_tokens else "context"
    figures = {
        "load_s": times[0] - started,
        "prefill_tok_s": len(ids) / (times[1] - times[0]),
        "decode_tok_s": (len(tokens) - 1) / (times[-1] - times[1]) if len(tokens) > 1 else 0.0,
        "weight_bytes_sent": weight_bytes,
    }
    if as_json:
        listed = [{key: getattr(device, key) for key in ("host", "index", "name", "backend")} for device in devices]
        print(json.dumps({"text": text, "token_ids": tokens, "finish_reason": ending, "devices": listed, **figures}))
        return
    count = len({device.host for device in devices})
    named = ", ".join(f"{device_name(cluster, device)} ({device.name}, {device.backend})" for device in devices)
    cut_off = {
        "stop": "",
        "length": f" | cut off at the token limit: --max-tokens is {max_tokens}",
        "context": f" | cut off at the token limit: the model's context of {config.context} is full",
    }
    print(
        f"[{count} host{'s' * (count > 1)} | {named} | load {figures['load_s']:.1f} s, {weight_bytes / 1e6:.0f} MB "
        f"| prefill {len(ids)} tokens, {figures['prefill_tok_s']:.0f} tok/s "
        f"| decode {len(tokens)} tokens, {figures['decode_tok_s']:.1f} tok/s{cut_off[ending]}]",
        file=sys.stderr,
    )


def _standard_input(context: int) -> str:
    """Less the newline that ends a file, which a model would take for a part of the prompt."""
    if sys.stdin is None:
        raise ValueError("the prompt is -, and standard input is closed")
    if sys.stdin.isatty():
        print("Type the prompt, and then Ctrl-D on a line of its own.", file=sys.stderr)
    limit = _CHARACTERS_A_TOKEN * context
    try:
        text = io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig").read(limit + 1).removesuffix("\n")
    except UnicodeDecodeError:
        raise ValueError("the prompt on standard input is not valid UTF-8") from None
    if len(text) >= limit:
        raise ValueError(f"the prompt has {limit} characters or more, and the model's context holds {context} tokens")
    if not text:
        raise ValueError("the prompt on standard input is empty")
    return text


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
