"""The other runtimes with remote devices, where `make peers` has installed them."""

import contextlib
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from benchmarks.peers.servers import start_server
from benchmarks.support.harness import Elsewhere, peer
from benchmarks.support.shaped import Network
from benchmarks.support.workloads import PEERS

TINYGRAD, POCL, LLAMA = "tinygrad remote", "PoCL-Remote", "llama.cpp"
_HOMES = {TINYGRAD: PEERS / "tinygrad", POCL: PEERS / "pocl", LLAMA: PEERS / "llama"}
_LAST_MADE = {TINYGRAD: "installed", POCL: "installed", LLAMA: "billion-q4_0.gguf"}
_RPC_PORT = 50052
_WORKS = {TINYGRAD: ("1", "eager", "200", "upload", "download"), POCL: ("1", "200", "upload", "download")}
# Their servers admit anyone, and `pocld` listens on every interface. So each gets a network with only a loopback.
_NAMESPACES = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
_ISOLATED = [*_NAMESPACES, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def left_out() -> dict[str, str]:
    """Those that cannot run here, and why."""
    can_isolate = shutil.which("unshare") and subprocess.call([*_ISOLATED, "true"], stderr=subprocess.DEVNULL) == 0
    reasons = {} if can_isolate else dict.fromkeys((POCL, LLAMA), "`unshare` and `ip` cannot give it a private network")
    if not shutil.which("clang"):
        reasons[TINYGRAD] = "its CPU device needs clang"
    missing = (rival for rival, home in _HOMES.items() if not (home / _LAST_MADE[rival]).exists())
    return reasons | dict.fromkeys(missing, "`make peers` has not installed it")


@contextlib.contextmanager
def rivals() -> Iterator[Callable[[str], dict[str, Elsewhere]]]:
    """Gives, for the name of some work, the remote devices that can do it."""
    with contextlib.ExitStack() as stack:
        peers = {
            POCL: peer("pocl_remote", str(_HOMES[POCL]), prefix=_ISOLATED),
            TINYGRAD: peer("tinygrad_remote", PYTHONPATH=str(_HOMES[TINYGRAD])),
        }
        absent = left_out()
        started = {rival: stack.enter_context(script) for rival, script in peers.items() if rival not in absent}
        yield lambda work: {rival: works(work) for rival, works in started.items() if work in _WORKS[rival]}


@contextlib.contextmanager
def llama_cpp(file: Path, servers: int) -> Iterator[Elsewhere]:
    # By default an idle server's threads spin for long, on the cores that the other one needs.
    spinning = {"GOMP_SPINCOUNT": "10000"} if servers else {}
    home = str(_HOMES[LLAMA])
    with peer("llama", home, str(file), str(servers), prefix=_ISOLATED, PYTHONPATH=home, **spinning) as works:
        yield works(f"{file.name} in {LLAMA}")


@contextlib.contextmanager
def llama_cpp_over(network: Network, file: Path, cores: Sequence[int]) -> Iterator[Elsewhere]:
    """With an RPC server on each of the first hosts of a shaped network, which has one of these cores."""
    home, addresses = str(_HOMES[LLAMA]), network.hosts[: len(cores)]
    with contextlib.ExitStack() as stack:
        for address, core in zip(addresses, cores):
            command = f"{home}/build/bin/ggml-rpc-server", "--host", address, "--port", str(_RPC_PORT), "--threads", "1"
            with network.on(address, {core}):
                stack.callback(start_server(command, _RPC_PORT).kill)
        servers = ",".join(f"{address}:{_RPC_PORT}" for address in addresses)
        yield stack.enter_context(peer("llama", home, str(file), servers, PYTHONPATH=home))(f"{file.name} in {LLAMA}")
