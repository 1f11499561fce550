"""`tgd serve`."""

import logging
import math
import sys
from typing import Annotated

from typer import Option

import tgd
from tgd.daemon.options import Options
from tgd.runtime import backends, settings
from tgd.runtime.devices import parse_bytes

_BACKENDS = ", ".join(backends.KINDS)


def serve(
    listen: Annotated[
        str | None,
        Option(
            metavar="ADDR", help="HOST:PORT (0 for any free port) or ipc:///PATH. Default: a socket of this user's."
        ),
    ] = None,
    advertise: Annotated[
        str | None, Option(metavar="ADDR", help="The address for other hosts, if not the one that clients dial.")
    ] = None,
    insecure: Annotated[
        bool, Option("--insecure", help="No encryption, and anyone who reaches the port can run code.")
    ] = False,
    backend: Annotated[
        str | None,
        Option(metavar="NAME", help=f"{_BACKENDS}. Default: $TGD_BACKEND, or auto, the best for each device."),
    ] = None,
    devices: Annotated[
        str, Option(metavar="LIST", help="Numbers, parts of names, gpu or cpu. Default: every GPU, or else the CPU.")
    ] = "",
    cpu_devices: Annotated[int, Option(metavar="N", min=0, max=64, help="Offer the CPU, as N devices.")] = 0,
    memory_limit: Annotated[
        str | None, Option(metavar="SIZE", help="For each device, over all clients, as in 300M or 8G.")
    ] = None,
    client_memory: Annotated[
        str | None, Option(metavar="SIZE", help="The most of each device that one client may hold.")
    ] = None,
    max_clients: Annotated[int, Option(metavar="N", min=1, help="How many it serves at once.")] = 64,
    lease: Annotated[
        float, Option(metavar="SECONDS", min=0.1, help="The longest that a silent client's tensors are kept.")
    ] = 3600.0,
    drain: Annotated[
        float, Option(metavar="SECONDS", min=0, help="How long busy clients may go on after SIGTERM.")
    ] = 30.0,
    cache_size: Annotated[str, Option(metavar="SIZE", help="Of the weight cache on disk; 0 for none.")] = "20G",
    allow_folder: Annotated[
        list[str] | None,
        Option(metavar="PATH", help="Read a client's weights from this folder, if it has them. It can be repeated."),
    ] = None,
    allow_hub: Annotated[
        bool, Option("--allow-hub", help="Download a client's weights from the Hugging Face Hub, if they came from it.")
    ] = False,
    metrics: Annotated[
        str | None,
        Option(metavar="[HOST:]PORT", help="Serve Prometheus metrics, on the loopback unless HOST is given."),
    ] = None,
    owner: Annotated[int | None, Option(hidden=True)] = None,
) -> None:
    """Offer this machine's devices to clients."""
    from tgd.daemon import serve as daemon
    from tgd.daemon.logs import start_logging

    start_logging()
    if math.isnan(lease) or math.isnan(drain):
        raise ValueError("--lease and --drain take a number of seconds")
    options = Options(
        version=tgd.__version__,
        listen=listen,
        advertise=advertise,
        insecure=insecure,
        backend=backends.check_name(settings.backend() if backend is None else backend),
        devices=tuple(filter(None, map(str.strip, devices.split(",")))),
        cpu_devices=cpu_devices,
        memory_limit=None if memory_limit is None else parse_bytes(memory_limit),
        client_memory=None if client_memory is None else parse_bytes(client_memory),
        max_clients=max_clients,
        lease=lease,
        drain=drain,
        cache_size=0 if cache_size.strip() == "0" else parse_bytes(cache_size),
        folders=tuple(allow_folder or ()),
        allows_hub=allow_hub,
        metrics=metrics,
        owner=owner,
    )
    if sys.stderr.isatty():
        logging.getLogger("tgd").info("looking for devices, and trying a kernel on each")
    daemon.serve(options)
