"""`tgd api`."""

from __future__ import annotations

import math
import sys
from pathlib import PurePath
from typing import Annotated

from typer import Option

from tgd.cli.clusters import Hosts, Local, Timeout
from tgd.cli.model_options import (
    Adapter,
    CacheTokens,
    Context,
    Dtype,
    Layers,
    Model,
    NoGenerationConfig,
    Quantize,
    ServingSplit,
    Slots,
    layer_counts,
    serving_split,
)
from tgd.cli.serving import start_service
from tgd.runtime import settings
from tgd.runtime.address import Address

_PORT = 8000


def api(
    model: Model,
    listen: Annotated[str, Option(metavar="HOST:PORT", help="Port 0 is any free one.")] = f"127.0.0.1:{_PORT}",
    api_key: Annotated[str | None, Option(metavar="KEY", help="What clients must send. Default: $TGD_API_KEY.")] = None,
    insecure: Annotated[bool, Option("--insecure", help="Let other machines use it without a key.")] = False,
    allow_origin: Annotated[
        list[str] | None, Option(metavar="ORIGIN", help="Let web pages from there use it. It can be repeated.")
    ] = None,
    name: Annotated[str | None, Option(metavar="TEXT", help="What clients call the model. Default: MODEL.")] = None,
    slots: Slots = 8,
    queue: Annotated[int, Option(metavar="N", help="How many more may wait for a slot.")] = 256,
    context: Context = None,
    cache_tokens: CacheTokens = None,
    drain: Annotated[float, Option(metavar="SECONDS", help="How long answers may go on after SIGTERM.")] = 120.0,
    no_generation_config: NoGenerationConfig = False,
    split: ServingSplit = None,
    layers: Layers = None,
    quantize: Quantize = None,
    dtype: Dtype = None,
    adapter: Adapter = None,
    hosts: Hosts = None,
    local: Local = None,
    timeout: Timeout = 10.0,
) -> None:
    """Serve a language model with OpenAI's HTTP API."""
    from tgd.api import server
    from tgd.api.app import make_app
    from tgd.api.guards import Access
    from tgd.models.loading import Loader
    from tgd.models.serving.deployment import Limits
    from tgd.models.text.tokenizer import Tokenizer

    if not 0 <= drain < math.inf:
        raise ValueError(f"--drain has to be 0 or more seconds, not {drain}")
    origins = [origin.lower().removesuffix("/") for origin in allow_origin or ()]
    access = Access(settings.api_key() if api_key is None else api_key, origins, insecure)
    names = [name or model, model, PurePath(model).name, PurePath(model).stem]
    with server.bind(Address.parse(listen, _PORT), access) as listener:
        loader = Loader(model, dtype, adapter, serving_split(split, layers), layer_counts(layers), quantize)
        tokenizer, limits = Tokenizer(loader.source), Limits(slots, context, cache_tokens, queue)
        with start_service(loader, limits, no_generation_config, hosts, local, timeout) as service:
            status = service.status()
            sizes = f"{slots} slots | context {status.context} | cache {status.cache_tokens} tokens"
            print(f"[{names[0]} | {', '.join(status.devices)} | {sizes}]", file=sys.stderr)
            server.serve(make_app(service, tokenizer, names, access), listener, drain, service.close)
