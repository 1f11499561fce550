"""The compiler's results on disk, so that a program which is run again does not compile again."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from pathlib import Path

import msgspec
from blake3 import blake3
from msgspec import Struct

from tgd import compiler, runtime
from tgd.compiler.ir.ops import Opt
from tgd.compiler.ir.uop import UOp, toposort
from tgd.compiler.kernel.pipeline import Compiled, compile_kernel
from tgd.compiler.render.printer import Function, Parameter
from tgd.compiler.tracking import is_recording
from tgd.runtime import dtypes, settings
from tgd.runtime.devices import DeviceInfo
from tgd.runtime.errors import CacheError
from tgd.runtime.expr import Expr
from tgd.runtime.files.disk_cache import DiskCache
from tgd.runtime.items import Estimates

_CACHE_BYTES = 64 << 20


class _Entry(Struct):
    function: Function
    parameters: list[tuple[int, str]]  # each one's position in the kernel's listing, and its type
    global_size: tuple[Expr, ...]
    local_size: tuple[int, ...]
    estimates: Estimates
    opts: tuple[Opt, ...]


def compile_cached(ast: UOp, info: DeviceInfo, opts: Sequence[Opt] | None = None) -> Compiled:
    """What `compile_kernel` gives. While rewrites are being recorded, they are really made."""
    key, nodes = repr((info, opts, listing(ast))), list(toposort([ast]))
    if not is_recording() and (data := load(key)):
        function, places, *rest = msgspec.structs.astuple(msgspec.msgpack.decode(data, type=_Entry))
        return Compiled(function, [Parameter(nodes[at], dtypes.BY_NAME[name]) for at, name in places], *rest)
    kernel = compile_kernel(ast, info, opts)
    places = [(nodes.index(node), dtype.name) for node, dtype in kernel.parameters]
    save(key, msgspec.msgpack.encode(_Entry(kernel.function, places, *kernel[2:])))
    return kernel


def load(key: str) -> bytes | None:
    """What this very compiler has kept."""
    return _cache().get(_version() + key)


def save(key: str, data: bytes) -> None:
    try:
        _cache().put(_version() + key, data)
    except CacheError as error:
        warnings.warn(f"{error}. Kernels will be compiled again in each run", stacklevel=1)


def listing(ast: UOp) -> list[object]:
    """All that a kernel is, in a form whose repr is the same in every process."""
    positions = {node: at for at, node in enumerate(toposort([ast]))}
    return [(node.op, node.dtype, node.arg, [positions[source] for source in node.src]) for node in positions]


def _cache() -> DiskCache:
    return DiskCache(settings.cache() / "compiled-1", _CACHE_BYTES)


@functools.cache
def _version() -> str:
    """Of the compiler's own source, since any change to that may change what it makes."""
    files = [file for package in (compiler, runtime) for file in sorted(Path(package.__path__[0]).rglob("*.py"))]
    return blake3(b"".join(file.read_bytes() for file in files)).hexdigest()
