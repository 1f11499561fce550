"""Builds C into shared libraries with the clang in the `ziglang` wheel, keeps them on disk, and loads them."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

import ziglang
from blake3 import blake3

from tgd.runtime import settings
from tgd.runtime.errors import CompileError
from tgd.runtime.files.atomic import make_private
from tgd.runtime.files.disk_cache import DiskCache

ZIG = Path(ziglang.__file__).with_name("zig")
THIS_MACHINE = (
    f"--target={platform.machine().replace('arm64', 'aarch64')}-{'macos' if sys.platform == 'darwin' else 'linux'}",
    "-mcpu=native",
)
# With no C library to link, a build takes milliseconds. The process has that library when the code is loaded.
_FLAGS = ("-O2", "-g0", "-w", "-fPIC", "-nostdinc", "-fno-sanitize=all", "-fomit-frame-pointer", "-fno-stack-protector")
_SEMANTICS = ("-fno-math-errno", "-ffp-contract=on", "-fno-strict-aliasing", "-fsigned-char")
_LINKING = ("-shared", "-nostdlib")
_CACHE_BYTES = 512 << 20
_BUILD_SECONDS = 600
_process = ctypes.CDLL(None)


def flags_for(machine: Sequence[str]) -> list[str]:
    # Without the first, clang splits vectors of 512 bits on the CPUs that prefer 256.
    wide = ["-mprefer-vector-width=512"] * ("x86_64" in machine[0])
    return [*machine, *wide, *_FLAGS, *_SEMANTICS]


def macros(machine: Sequence[str] = THIS_MACHINE) -> dict[str, str]:
    """What clang defines for a machine: its own version, and the CPU's instruction set."""
    with _build_folder(_cache()) as folder:
        (folder / "empty.c").touch()
        listing = _run([*flags_for(machine), "-dM", "-E", "empty.c"], folder)
    return {name: value for _, name, value in (f"{line} ".split(" ", 2) for line in listing.splitlines())}


class Toolchain:
    def __init__(self, identity: str, machine: Sequence[str] = THIS_MACHINE) -> None:
        """`identity` is from `identity_of`. Machines of different CPUs may share a cache."""
        self._flags = [*flags_for(machine), *_LINKING, *["-Wl,-undefined,dynamic_lookup"] * ("macos" in machine[0])]
        self._identity = identity
        self._cache = _cache()

    def build(self, source: str) -> bytes:
        key = "\n".join([self._identity, *self._flags, source])
        if (library := self._cache.get(key)) is None:
            with _build_folder(self._cache) as folder:
                (folder / "kernels.c").write_text(source, "utf-8")
                _run([*self._flags, "kernels.c", "-o", "kernels.so"], folder)
                library = (folder / "kernels.so").read_bytes()
            self._cache.put(key, library)
        return library

    def load(self, source: str) -> ctypes.CDLL:
        """The library is unloaded with its last reference. It is a copy, so nothing done to the cache can harm it."""
        code = self.build(source)
        with _build_folder(self._cache) as folder:
            (path := folder / "kernels.so").write_bytes(code)
            try:
                library = ctypes.CDLL(str(path))
            except OSError as error:
                raise CompileError(f"cannot load the built code: {error}") from None
        weakref.finalize(library, _process.dlclose, ctypes.c_void_p(library._handle)).atexit = False
        return library


def identity_of(defined: dict[str, str]) -> str:
    return blake3(repr((ZIG.stat().st_size, sorted(defined.items()))).encode()).hexdigest()


def _cache() -> DiskCache:
    return DiskCache(settings.cache() / "built-1", _CACHE_BYTES)


@contextlib.contextmanager
def _build_folder(cache: DiskCache) -> Iterator[Path]:
    """A new folder. It is beside the cache, since /tmp may forbid running code."""
    try:
        make_private(parent := cache.folder / "work")
        for other in parent.iterdir():  # an engine is ended by a signal, and may leave one
            with contextlib.suppress(FileNotFoundError):
                if time.time() - other.stat().st_mtime > 2 * _BUILD_SECONDS:
                    shutil.rmtree(other, ignore_errors=True)
        with tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as folder:
            yield Path(folder)
    except OSError as error:
        raise cache.unwritable(error) from None


def _run(arguments: Sequence[str], folder: Path) -> str:
    environment = os.environ | dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(folder))
    try:
        done = subprocess.run(
            [ZIG, "cc", *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            cwd=folder,
            env=environment,
            timeout=_BUILD_SECONDS,
            errors="replace",
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CompileError(f"cannot run the C compiler: {error}") from None
    if done.returncode:
        if re.search("No ?space ?left|Disk ?quota", done.stderr, re.IGNORECASE):  # in clang's words or in Zig's
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        raise CompileError(done.stderr.strip() or f"the C compiler ended with status {done.returncode}")
    return done.stdout
