"""Builds CUDA C with NVRTC, which needs no card, and keeps the results on disk."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct

from tgd.runtime import settings
from tgd.runtime.backends.cuda.driver import nvrtc
from tgd.runtime.errors import CompileError
from tgd.runtime.files.disk_cache import DiskCache

_CACHE_BYTES = 512 << 20
_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*\(([^)]*)\)")
_PARAMETER = re.compile(r"\.param\b.*?\.[bsuf](\d+)\b[^,\[]*(?:\[(\d+)\])?")


class Cubin(Struct):
    code: bytes
    kernels: dict[str, list[int]]  # the size of each one's parameters. Older drivers cannot tell


def build(source: str, architecture: str) -> Cubin:
    cache = DiskCache(settings.cache() / "cubins-1", _CACHE_BYTES)
    key = repr((nvrtc.nvrtcVersion(), architecture, source))
    if data := cache.get(key):
        return msgspec.msgpack.decode(data, type=Cubin)
    cache.put(key, msgspec.msgpack.encode(cubin := _compile(source, architecture)))
    return cubin


def _compile(source: str, architecture: str) -> Cubin:
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])

    def output(measure: Callable[..., Any], fetch: Callable[..., Any]) -> bytes:
        fetch(program, data := bytearray(measure(program)[1]))
        return bytes(data)

    try:
        options = [f"--gpu-architecture={architecture}".encode(), b"--std=c++17", b"--disable-warnings"]
        if status := nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = output(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode(errors="replace")
            raise CompileError(log.strip("\0 \n") or status.name)
        entries = _ENTRY.findall(output(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).decode(errors="replace"))
        kernels = {
            name: [int(bits) // 8 * int(count or 1) for bits, count in _PARAMETER.findall(parameters)]
            for name, parameters in entries
        }
        return Cubin(output(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), kernels)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
