"""The real NVRTC, for cards that are not there.

`python -m support.building FOLDER` builds the CUDA C that the stand-in has left there for the other architectures.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cuda.bindings import nvrtc

ARCHITECTURES = ("sm_75", "sm_80", "sm_89", "sm_90")


def build_log(source, architecture):
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])
    options = [f"--gpu-architecture={architecture}".encode(), b"--std=c++17", b"--ptxas-options=--verbose"]
    [status] = nvrtc.nvrtcCompileProgram(program, len(options), options)
    nvrtc.nvrtcGetProgramLog(program, log := bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1]))
    nvrtc.nvrtcDestroyProgram(program)
    assert not status, f"for {architecture}: {log.decode()}"
    return log.decode()


if __name__ == "__main__":
    sources = [path.read_text() for path in Path(sys.argv[1]).glob("*.cu")]
    assert sources, "the stand-in has run no kernel"
    # Tensor cores' instructions are picked for a card's generation, and the stand-in's is 80.
    jobs = [
        (text, name)
        for text in sources
        for name in ARCHITECTURES
        if name > "sm_80" or (name < "sm_80" and "mma.sync" not in text)
    ]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(build_log, *zip(*jobs)))
    print(f"{len(sources)} programs build for {', '.join(ARCHITECTURES)}")
