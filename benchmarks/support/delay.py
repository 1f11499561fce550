"""A proxy on the loopback that holds all bytes back for a while, each way, as a long link does."""

import asyncio
import contextlib
import multiprocessing
import time
from collections.abc import Iterator
from functools import partial
from multiprocessing.synchronize import Event

from tgd.client.cluster.hosts import Host
from tgd.daemon.options import ENGINE_OFFSETS

_ENGINES = 4


@contextlib.contextmanager
def delayed(address: str, seconds: float, at: str) -> Iterator[str]:
    """The address of a daemon on 127.0.0.1, by way of a proxy at another address of the loopback."""
    port = Host.parse(address).address.port
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=_serve, args=(at, port, seconds, is_ready := context.Event()), daemon=True)
    process.start()
    try:
        if not is_ready.wait(60):
            raise SystemExit("the proxy did not start")
        yield address.replace("127.0.0.1", at)
    finally:
        process.kill()


def _serve(at: str, port: int, seconds: float, is_ready: Event) -> None:
    async def serve() -> None:
        for number in (port, *(port + offset for offset in ENGINE_OFFSETS[:_ENGINES])):
            await asyncio.start_server(partial(_connect, number, seconds), at, number)
        is_ready.set()
        await asyncio.Future()

    asyncio.run(serve())


async def _connect(port: int, seconds: float, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(far_writer):
            await asyncio.gather(_pump(reader, far_writer, seconds), _pump(far_reader, writer, seconds))


async def _pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, seconds: float) -> None:
    queue: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

    async def take() -> None:
        while data := await reader.read(1 << 18):
            queue.put_nowait((time.monotonic() + seconds, data))
        queue.put_nowait((0, b""))

    async def give() -> None:
        while (item := await queue.get())[1]:
            await asyncio.sleep(item[0] - time.monotonic())
            writer.write(item[1])
        writer.close()

    await asyncio.gather(take(), give())
