"""`tgd serve`."""

import logging
from typing import Annotated

from typer import Option

from tgd.runtime.devices import parse_bytes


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
    insecure: Annotated[bool, Option("--insecure", help="Let anyone who can reach the TCP port run code.")] = False,
    devices: Annotated[
        str, Option(metavar="LIST", help="Numbers, parts of names, gpu or cpu. Default: every GPU, or else the CPU.")
    ] = "",
    cpu_devices: Annotated[int, Option(metavar="N", min=0, max=64, help="Offer the CPU, as N devices.")] = 0,
    memory_limit: Annotated[
        str | None, Option(metavar="SIZE", help="For each device, over all clients, as in 300M or 8G.")
    ] = None,
    lease: Annotated[
        float, Option(metavar="SECONDS", min=0.1, help="The longest that a silent client's tensors are kept.")
    ] = 3600.0,
    owner: Annotated[int | None, Option(hidden=True)] = None,
) -> None:
    """Offer this machine's devices to clients."""
    from tgd.daemon import serve as daemon

    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("tgd").setLevel(logging.INFO)
    picks = tuple(filter(None, map(str.strip, devices.split(","))))
    limit = None if memory_limit is None else parse_bytes(memory_limit)
    daemon.serve(daemon.Options(listen, advertise, insecure, picks, cpu_devices, limit, lease, owner))
