"""The source behind a real cubin, built for the CPU."""

import ctypes
import hashlib
import os
import re
import struct
import subprocess
import tempfile
from pathlib import Path

import ziglang

HEADER = Path(__file__).with_name("cuda_on_cpu.h").read_text()
_KERNEL = re.compile(r'extern "C" (?:__launch_bounds__\((\d+)\) )?__global__ void (\w+)')
_INSTRUCTIONS = {
    r'__asm__\("cvt\.f32\.f16 .*?\(x\)\);': "y = __builtin_bit_cast(_Float16, x);",
    r'__asm__\("cvt\.rn\.f16\.f32 .*?\(x\)\);': "y = __builtin_bit_cast(unsigned short, (_Float16)x);",
}


def compile_library(source, language, path, *flags):
    """An access at an address that is no multiple of its size traps. A plain char is unsigned, as on Arm hosts."""
    command = [Path(ziglang.__file__).with_name("zig"), "cc", "--target=native-linux", "-mcpu=native", "-O1", "-w"]
    command += ["-fPIC", "-shared", "-nostdlib", "-nostdinc", "-fno-stack-protector", "-fno-strict-aliasing"]
    command += ["-g0", "-funsigned-char"]
    command += ["-fno-sanitize=all", "-fsanitize=alignment", "-fsanitize-trap=alignment", *flags]
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, f"source.{language}")).write_text(source)
        subprocess.run([*command, file, "-o", path], check=True, env=os.environ | {"ZIG_GLOBAL_CACHE_DIR": folder})


def source_file(address):
    """Where the source of the cubin at this address is kept. A cubin is an ELF file that ends in a table."""
    programs, sections, _, _, *counts = struct.unpack_from("<QQIHHHHH", ctypes.string_at(address, 64), 32)
    size = max(programs + counts[0] * counts[1], sections + counts[2] * counts[3])
    return Path(os.environ["STAND_IN_SOURCES"]) / f"{hashlib.sha256(ctypes.string_at(address, size)).hexdigest()}.cu"


def keep_sources(nvrtc):
    """Has the real NVRTC leave the source of each cubin where any process can find it."""
    sources, create, fetch = {}, nvrtc.nvrtcCreateProgram, nvrtc.nvrtcGetCUBIN

    def creating(source, *args):
        status, program = create(source, *args)
        sources[int(program)] = source
        return status, program

    def fetching(program, cubin):
        status = fetch(program, cubin)
        (path := source_file(ctypes.addressof(ctypes.c_char.from_buffer(cubin)))).parent.mkdir(
            parents=True, exist_ok=True
        )
        (draft := path.with_suffix(f".{os.getpid()}")).write_bytes(sources.pop(int(program)))
        draft.replace(path)
        return status

    nvrtc.nvrtcCreateProgram, nvrtc.nvrtcGetCUBIN = creating, fetching


class Kernels:
    def __init__(self, path):
        source = path.read_text()
        found = _KERNEL.findall(source)
        self.names, self.bounds = [name for _, name in found], {name: int(most) for most, name in found if most}
        if not (library := path.with_suffix(f".{hashlib.sha256(HEADER.encode()).hexdigest()[:8]}.so")).exists():
            for pattern, replacement in _INSTRUCTIONS.items():
                source = re.sub(pattern, replacement, source)
            parts = _KERNEL.split(source)[3::3]
            exports = [f"EXPORT({name}, {int('sync' in part)})" for name, part in zip(self.names, parts)]
            flags = "-std=c++17", "-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics", "-Wno-c++11-narrowing"
            draft = library.with_suffix(f".{os.getpid()}.so")
            compile_library("\n".join([HEADER, source, *exports]), "cpp", draft, *flags)
            draft.replace(library)
        self._library = ctypes.CDLL(library)

    def sizes(self, name):
        getattr(self._library, f"measure_{name}")(sizes := (ctypes.c_long * 1024)())
        return sizes[: sizes[:].index(0)]

    def run(self, name, arguments, grid, block):
        """Returns 0, -1 if threads disagree on their barriers or shuffles, or the signal of a fault."""
        copies = [ctypes.create_string_buffer(argument, max(len(argument), 32)) for argument in arguments]
        pointers = (ctypes.c_void_p * len(copies))(*map(ctypes.addressof, copies))
        return getattr(self._library, f"run_{name}")(pointers, (ctypes.c_uint * 6)(*grid, *block))
