"""What every back end has to do. Its kernels come from the compiler, for the Target that its device states."""

import itertools
import os
import select
import time

import msgspec
import numpy as np
import pytest

from tgd import UOp, Variable, dtypes
from tgd.compiler.ir.ops import Op, Param
from tgd.compiler.kernel.pipeline import compile_kernel
from tgd.compiler.render.printer import program_source
from tgd.runtime import backends, settings
from tgd.runtime.backends.discovery import discover
from tgd.runtime.backends.interface import Frame
from tgd.runtime.devices import OPENCL_C
from tgd.runtime.errors import CompileError, DeviceError, OutOfMemory
from tgd.runtime.expr import Apply, Var
from tgd.runtime.items import Symbol
from tgd.runtime.wire.commands import Copy, Launch

MOST = 1 << 20  # elements
COUNT = Variable("count", 0, MOST)
BY_HAND = """__kernel void reverse(__global int *x) {
  __local int shared[8];
  shared[get_local_id(0)] = x[get_global_id(0)];
  barrier(CLK_LOCAL_MEM_FENCE);
  x[get_global_id(0)] = shared[7 - get_local_id(0)];
}"""


class Bench:
    """A device, with program 0 for `out = 3 * x + number` over `count` elements, and program 1 in OpenCL C."""

    def __init__(self, offer):
        self.info = offer.info
        [self.device] = backends.load(offer.info.backend).open_devices([offer])
        out, x = (UOp(Op.PARAM, dtypes.int32, (), Param(at, MOST)) for at in range(2))
        each, number = UOp.range(COUNT, 0), UOp(Op.SCALAR, dtypes.int32, (), 0)
        self.kernel = compile_kernel(out.load(each).store(x.load(each) * 3 + number).end(each).sink(), offer.info)
        function = self.kernel.function
        self.modules = {0: self.device.build(program_source([function]), function.format)}
        self.modules[1] = self.device.build(BY_HAND, OPENCL_C)

    def step(self, out, x, number=None):
        given = Symbol(Var("number"), "int32") if number is None else np.int32(number).tobytes()
        kinds = {Op.SCALAR: given, Op.VARIABLE: Symbol(COUNT.to_expr(), "int32")}
        args = [out, x, *(kinds[node.op] for node, _ in self.kernel.parameters[2:])]
        return Launch(0, self.kernel.function.name, args, self.kernel.global_size, self.kernel.local_size, [x], [out])

    def frame(self, *arrays, offset=0, **values):
        memories = [self.device.allocate(offset + array.nbytes) for array in arrays]
        for memory, array in zip(memories, arrays):
            memory.store(offset, array.data.cast("B"))
        return Frame(memories, [offset] * len(arrays), [array.nbytes for array in arrays], values)

    def run(self, step, frame):
        self.device.launch(step, self.modules, frame).wait()


def contents(frame):
    places = zip(frame.memories, frame.offsets, frame.sizes)
    return [np.frombuffer(bytes(memory.load(offset, size)), np.int32) for memory, offset, size in places]


def numbers(count, seed=0):
    return np.random.default_rng(seed).integers(-99, 99, count, np.int32)


@pytest.fixture(scope="module")
def offers(request):
    """Those of the CPU, or else the one that is named."""
    word = request.config.getoption("device")
    names = [settings.backend()] if word else [name for name, kinds in backends.KINDS.items() if "cpu" in kinds]
    found = {(offer := discover(name, [word or "cpu"]).offers[0]).info.backend: offer for name in names}
    if opencl := found.get("opencl"):
        # A CPU's driver works on host memory. Told not to, it takes the paths of a GPU's.
        apart = opencl.details | {"shares_memory": False}
        found["opencl, with memory of its own"] = msgspec.structs.replace(opencl, details=apart)
    return found


@pytest.fixture(scope="module", params=[*backends.KINDS, "opencl, with memory of its own"])
def bench(request, offers):
    if request.param not in offers:
        pytest.skip("another kind of device, or another back end, was asked for")
    return Bench(offers[request.param])


def test_a_device_takes_the_format_of_its_target_and_opencl_c(bench):
    assert {bench.info.target.format, OPENCL_C} <= set(bench.info.formats)
    assert bench.kernel.function.format == bench.info.target.format


@pytest.mark.parametrize("count", [0, 1, 37, MOST])
def test_a_launch_writes_just_its_elements_of_a_view(bench, count):
    old, x = numbers(MOST, 1), numbers(MOST)
    bench.run(bench.step(0, 1, 7), frame := bench.frame(old, x, offset=bench.info.alignment, count=count))
    np.testing.assert_array_equal(contents(frame), [np.where(np.arange(MOST) < count, 3 * x + 7, old), x])


def test_prepared_steps_run_in_order_on_each_new_frame(bench):
    reverse = Launch(1, "reverse", [1], (Var("count"),), (8,), [1], [1])
    steps = [bench.step(1, 0), reverse, Copy(2, 1, Apply("*", Var("count"), 4)), bench.step(0, 2, -5)]
    runs = [(count, numbers(MOST, count)) for count in (8, MOST, 0, 4096, MOST - 8)]
    frames = [bench.frame(x, x, x, count=count, number=count % 7) for count, x in runs]
    for step in steps:
        bench.run(step, bench.frame(*[numbers(8)] * 3, count=8, number=0))
    executable, fences = bench.device.prepare(steps, bench.modules), []
    executable.bind(frames[1])  # which is not the next
    for at, frame in enumerate(frames):
        if at % 2:
            executable.bind(frame)
        fences.append(executable.launch(frame))
    bench.device.flush().wait()
    assert all(fence.is_done() for fence in fences)
    for (count, x), frame in zip(runs, frames):
        middle = (3 * x[:count] + count % 7).reshape(-1, 8)[:, ::-1].ravel()
        expected = [np.concatenate([part, x[count:]]) for part in (3 * middle - 5, middle, middle)]
        np.testing.assert_array_equal(contents(frame), expected)


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_fence_signals_its_end(bench, has_ended):
    frame, (read, write) = bench.frame(numbers(MOST, 1), x := numbers(MOST), count=MOST), os.pipe2(os.O_NONBLOCK)
    fence = [bench.device.launch(bench.step(0, 1, number), bench.modules, frame) for number in range(20)][-1]
    bench.device.flush()
    if has_ended:
        fence.wait()
    fence.signal(write)
    assert select.select([read], [], [], 30)[0] and fence.is_done()
    np.testing.assert_array_equal(contents(frame)[0], 3 * x + 19)
    os.close(read), os.close(write)


def test_each_step_is_timed_on_the_hosts_clock(bench):
    reverse = Launch(1, "reverse", [1], (8,), (8,), [1], [1])
    steps, frame = (
        [bench.step(1, 0, 1), reverse, Copy(0, 1, 0), Copy(0, 1, 4 * MOST)],
        bench.frame(*[numbers(MOST)] * 2, count=MOST),
    )
    for step in steps:
        bench.run(step, frame)
    bench.device.set_profiling(True)
    start = time.monotonic_ns()
    fence = bench.device.prepare(steps, bench.modules).launch(frame)
    bench.device.flush().wait()
    end, ([intervals], slack) = time.monotonic_ns(), bench.device.times([fence])
    bench.device.set_profiling(False)
    assert [interval is None for interval in intervals] == [False, False, True, False]
    moments = [start, *(moment for interval in intervals if interval for moment in interval), end]
    assert all(earlier <= later + slack for earlier, later in itertools.pairwise(moments))
    assert intervals[0][0] < intervals[0][1]


def test_mistakes_are_tgds_own_errors_and_leave_the_device_working(bench):
    step, frame = bench.step(0, 1, 2), bench.frame(numbers(8), x := numbers(8, 1), count=8)
    for format in bench.info.formats:
        with pytest.raises(CompileError, match="no_such_name"):
            bench.device.build("int f(void) { return no_such_name; }", format)
    with pytest.raises(CompileError, match="absent"):
        bench.run(msgspec.structs.replace(step, name="absent"), frame)
    for args in (step.args[:-1], [*step.args, 0], [bytes(4), *step.args[1:]], [0, 1, 0, 0], [0, 1, bytes(2), bytes(2)]):
        with pytest.raises(DeviceError, match=step.name):
            bench.run(msgspec.structs.replace(step, args=args), frame)
    with pytest.raises(OutOfMemory):
        bench.device.allocate(1 << 55)
    bench.run(step, frame)
    np.testing.assert_array_equal(contents(frame)[0], 3 * x + 2)


def test_data_moves_between_every_kind_of_memory(offers):
    devices = [backends.load(offer.info.backend).open_devices([offer])[0] for offer in offers.values()]
    data = np.random.default_rng(0).bytes(17 << 20)
    for first, second in itertools.product(devices, repeat=2):
        source, target = first.allocate(len(data) + 8), second.allocate(len(data) + 8)
        source.store(3, memoryview(data))
        target.copy_from(5, source, 3, len(data))
        assert bytes(target.load(5, len(data))) == data
