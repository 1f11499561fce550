"""Runs a schedule as it would be compiled, built and run on another CPU, through the back end's own thread pool."""

import contextlib
import ctypes
import subprocess

import msgspec
import numpy as np

from tgd import Buffer
from tgd.client.lazy.plans import Planner
from tgd.runtime.backends.cpu import pool, toolchain
from tgd.runtime.backends.cpu.processor import target_of

_THREADS = 2
# Buffers are parts of one block of memory. Each launch has its arguments and then its grid among the job's values.
_HARNESS = """
int pthread_create(void *, void *, void *(*)(void *), void *);
static char pool_memory[4096] LINE;
static void *work(void *thread) { pool_work((Pool *)pool_memory, (long)thread); return 0; }
void run_all(char *memory) {
  static long places[%(values)d];
  for (long at = 0; at < %(values)d; at++) places[at] = at;
  Step steps[] = {%(steps)s};
  long words[] = {0, (long)steps, sizeof steps / sizeof *steps, 0, -1, %(words)s}, thread;
  pool_open((Pool *)pool_memory, %(threads)d, 1);
  for (long n = 0; n < %(threads)d; n++) pthread_create(&thread, 0, work, (void *)n);
  pool_submit((Pool *)pool_memory, (Job *)words);
  pool_wait((Pool *)pool_memory, 1);
}
long read(int, void *, unsigned long);
int main(void) {
  static char memory[%(size)d] LINE;
  for (long at = 0; at < sizeof memory;) at += read(0, memory + at, sizeof memory - at);
  run_all(memory);
  for (long at = 0; at < sizeof memory;) at += write(1, memory + at, sizeof memory - at);
}
"""


@contextlib.contextmanager
def pretending(device, machine):
    """Meanwhile the device states the Target of that machine. Only what has no special instructions may run on it."""
    info, planner = device.info, Planner.of(device)
    device.info = msgspec.structs.replace(info, native=target_of(toolchain.macros(machine), 512 << 10))
    try:
        yield device.info.target
    finally:
        device.info = info
        planner._kernel_cache.clear()
        planner._plans.clear()


class Harness:
    def __init__(self, items, prologue=""):
        self.places, size, steps, words, externals = {}, 0, [], [], {}
        for buffer in {each.base or each: None for item in items for each in (*item.reads, *item.writes)}:
            self.places[buffer], size = size, size + buffer.size + -buffer.size % 128
        for item in items:
            if item.program:
                externals[f"extern struct {{ Kernel *run; long work; }} kernel_{item.name};"] = None
                kernel, args, grid = f"kernel_{item.name}.run, kernel_{item.name}.work", item.args, item.global_size
            else:
                kernel, args = "copy_piece, 1", (*item.writes, *item.reads, np.int64(item.size))
                grid = (-(-item.size // pool.COPY_PIECE),)
            steps.append(f"{{{kernel}, places + {len(words)}, {len(words) + len(args)}}}")
            words += [*map(self._word, args), *map(str, (*grid, 1, 1)[:3])]
        fields = {"values": len(words), "steps": ", ".join(steps), "words": ", ".join(words), "size": size}
        [program] = {item.program for item in items if item.program}
        main = "\n".join([pool.SOURCE, *externals, _HARNESS % (fields | {"threads": _THREADS})])
        self.sources = {"kernels.c": prologue + program.source, "main.c": main}
        self.memory = np.zeros(size, np.uint8)
        for buffer, place in self.places.items():
            buffer.read_into(self.memory[place : place + buffer.size])

    def _word(self, arg):
        if isinstance(arg, Buffer):
            return f"(long)(memory + {self.places[arg.base or arg] + arg.offset})"
        return f"{int.from_bytes(arg.tobytes(), 'little')}ul"

    def run(self, machine, folder, emulator=None):
        """Leaves the results in the items' buffers. Without an emulator, this CPU has to have the instructions."""
        for name, source in self.sources.items():
            (folder / name).write_text(source)
        linking = ["-static", "-Wl,-z,stack-size=4194304"] if emulator else ["-shared", "-nostdlib"]
        command = [toolchain.ZIG, "cc", *toolchain.flags_for(machine), *linking, *self.sources, "-o", "built"]
        subprocess.run(command, cwd=folder, check=True, env={"ZIG_GLOBAL_CACHE_DIR": str(folder.parent / "zig")})
        if emulator:
            done = subprocess.run(
                [*emulator, folder / "built"], input=self.memory.tobytes(), stdout=subprocess.PIPE, check=True
            )
            self.memory = np.frombuffer(done.stdout, np.uint8)
        else:
            ctypes.CDLL(folder / "built").run_all(ctypes.c_void_p(self.memory.ctypes.data))
        for buffer, place in self.places.items():
            buffer.write(self.memory[place : place + buffer.size])
