"""`compiling.py tgd|tinygrad resnet|bert`: the CPU seconds that a new process takes to schedule and render a model.

Both run the very same source, from examples/, on weights that are on the device. No driver builds anything.
"""

import runpy
import sys
import time
import types
from pathlib import Path
from unittest import mock

import numpy as np
from safetensors.numpy import load_file

MODELS = {
    "resnet": ("ResNet50", [np.ones((1, 3, 224, 224), np.float32)]),
    "bert": ("Bert", [np.ones((1, 128), np.int32), np.ones((1, 128), bool)]),
}
library, example = sys.argv[1:]

if library == "tgd":
    from tgd import Tensor

    def compiled(result: Tensor) -> set[str]:
        return {item.name for item in result.schedule() if item.program}

else:
    from tinygrad import Device, Tensor
    from tinygrad.codegen import to_program
    from tinygrad.uop.ops import Ops

    renderer = Device["CL"].renderer
    renderer.compiler.compile_cached = str.encode

    def compiled(result: Tensor) -> set[str]:
        trees = [call.src[0] for call in result.schedule_linear().src]
        return {to_program(tree, renderer).key for tree in trees if tree.op is Ops.SINK}


def load(path: str, device: None) -> dict[str, Tensor]:
    return {name: Tensor(array).realize() for name, array in load_file(path).items()}


with mock.patch.dict(sys.modules, tgd=types.SimpleNamespace(Tensor=Tensor, Device=type, load=load)):
    source = runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{example}.py"))
name, arrays = MODELS[example]
result = source[name]()(*(Tensor(array).realize() for array in arrays))
start = time.process_time()
kernels = compiled(result)
print(time.process_time() - start, len(kernels))
