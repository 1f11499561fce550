"""The options that pick a language model and say how it is loaded, for each command that runs one."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from tgd.runtime.errors import Error

if TYPE_CHECKING:
    from tgd.client.cluster import Cluster, Device

Model = Annotated[str, Argument(help="A Hugging Face name, a folder, a .gguf file, or owner/repo:Q4_K_M.")]
_SPLITS = "Choose by measured speed, or give each device some of the layers, or a part of each layer."
Split = Annotated[Literal["auto", "pipeline", "tensor"], Option(help=_SPLITS)]
ServingSplit = Annotated[
    Literal["auto", "pipeline", "tensor"] | None, Option(help=f"{_SPLITS} Default: auto, or pipeline with --layers.")
]
Slots = Annotated[int, Option(metavar="N", help="How many requests run at a time.")]
CacheTokens = Annotated[
    int | None, Option(metavar="N", help="The KV cache's size, for all requests. Default: by free memory.")
]
Layers = Annotated[
    str | None, Option(metavar="N,N", help="The layers on each device of a pipeline. Default: by free memory.")
]
Quantize = Annotated[
    Literal["q8_0", "q4_0"] | None, Option(help="Pack the weights in ggml's blocks of 8 or 4 bits each.")
]
Dtype = Annotated[
    Literal["float32", "float16", "bfloat16"] | None, Option(help="Convert the weights. Default: as stored.")
]
Adapter = Annotated[
    str | None, Option(metavar="NAME", help="A LoRA adapter in PEFT's format: a Hugging Face name, or a folder.")
]
NoGenerationConfig = Annotated[
    bool, Option("--no-generation-config", help="Leave out the model's own penalties and sampling filters.")
]
Context = Annotated[
    int | None,
    Option(metavar="N", help="The most tokens of a prompt with its answer. Default: the model's, if memory allows."),
]
Temperature = Annotated[float, Option(metavar="T", help="Sample, rather than take the likeliest token.")]
TopK = Annotated[int | None, Option(metavar="K", help="Sample among the K likeliest tokens.")]
TopP = Annotated[float | None, Option(metavar="P", help="Sample among the likeliest that add up to P.")]
Seed = Annotated[int | None, Option(metavar="N", help="Make sampling repeatable.")]


def serving_split(split: str | None, layers: str | None) -> str:
    return split or ("auto" if layers is None else "pipeline")


def layer_counts(layers: str | None) -> list[int] | None:
    if layers is not None and not all(count.strip().isdecimal() for count in layers.split(",")):
        raise ValueError(f"--layers takes a number for each device, as in 10,20; not {layers!r}")
    return None if layers is None else [int(count) for count in layers.split(",")]


def device_name(cluster: Cluster, device: Device) -> str:
    """As a profile names it."""
    from tgd.client.cluster.events.host_names import short_names, shortened

    return shortened(str(device), short_names(each.host for each in cluster.devices))


def tell_of_unused_hosts(cluster: Cluster) -> None:
    from tgd.client.cluster.hosts import Host, aliases

    def address(host: str) -> object:
        with suppress(Error, ValueError, OSError):  # a damaged alias is named when it is used
            return Host.parse(host).address
        return host

    in_use = {address(device.host) for device in cluster.devices}
    if unused := [name for name in aliases() if address(name) not in in_use]:
        print(
            f"tgd: not using the added host{'s' * (len(unused) > 1)} {', '.join(unused)}. "
            "Name hosts with --hosts or $TGD_HOSTS.",
            file=sys.stderr,
        )
