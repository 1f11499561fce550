"""What GPUs' drivers do otherwise than PoCL. Each test gives PoCL that one trait."""

import math

import numpy as np
import pyopencl as cl
import pytest

import tgd
from tgd.client.kernels.trial import Trial
from tgd.client.lazy.realize import schedules
from tgd.compiler.kernel.pipeline import compile_kernel
from tgd.runtime.backends import discovery, opencl
from tgd.runtime.backends.discovery import discover
from tgd.runtime.backends.interface import Frame
from tgd.runtime.backends.opencl import platforms
from tgd.runtime.devices import OPENCL_C
from tgd.runtime.errors import DeviceError, OutOfMemory
from tgd.runtime.wire.commands import Launch

SOURCE = "__kernel void add(__global int *x, __global int *y) { x[get_global_id(0)] += y[get_global_id(0)]; }"
ADD = Launch(0, "add", [0, 1], (8,), (8,), [0, 1], [0])


@pytest.fixture(scope="module")
def offer():
    [found] = discover("opencl", cpu_devices=1).offers
    found.details["shares_memory"] = False
    return found


@pytest.fixture
def device(offer):
    return opencl.open_devices([offer])[0]


def frame_of(device):
    return Frame([device.allocate(32), device.allocate(32)], [0, 0], [32, 32], {})


@pytest.mark.parametrize("is_offered", [True, False])
def test_exact_division_is_asked_for_where_it_is_offered(device, monkeypatch, is_offered):
    monkeypatch.setattr(cl.Device, "single_fp_config", cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT * is_offered)
    program = device.build(SOURCE, OPENCL_C)._program
    options = program.get_build_info(device.queue.compute.device, cl.program_build_info.OPTIONS)
    assert ("correctly-rounded-divide-sqrt" in options) == is_offered


def test_a_driver_with_no_cache_of_its_own_gets_none_of_pyopencls(device, monkeypatch, tmp_path):
    monkeypatch.setattr("pyopencl.characterize.has_src_build_cache", lambda _: False)
    monkeypatch.setattr(cl, "_PYOPENCL_NO_CACHE", False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for _ in range(2):
        assert device.build(SOURCE, OPENCL_C).mismatch("add", [True, False]) == "argument 1 has to be a buffer"
    assert not list(tmp_path.glob("pyopencl*"))


def test_a_refused_group_names_the_kernels_limit(device, offer):
    most = offer.info.max_work_group
    step = Launch(0, "add", [0, 1], (most, 2), (most, 2), [0, 1], [0])
    with pytest.raises(DeviceError, match=rf"kernel add: it takes work-groups of up to {most} .* not \({most}, 2\)"):
        device.launch(step, {0: device.build(SOURCE, OPENCL_C)}, frame_of(device))


def test_memory_that_runs_out_at_its_first_use_runs_out_at_once(device, monkeypatch):
    def fail(*_):
        raise cl.MemoryError(
            cl._cl._ErrorRecord("clEnqueueWriteBuffer", cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, "")
        )

    monkeypatch.setattr(cl, "enqueue_copy", fail)
    with pytest.raises(OutOfMemory, match=r"cannot hold 1\.0 MiB"):
        device.allocate(1 << 20)


@pytest.mark.parametrize(("size", "offered"), [(80 << 30, 79 << 30), (2 << 30, 1792 << 20)])
def test_a_gpu_keeps_memory_for_contexts(device, monkeypatch, size, offered):
    for name, value in {"type": cl.device_type.GPU, "global_mem_size": size, "max_mem_alloc_size": size}.items():
        monkeypatch.setattr(cl.Device, name, value)
    info = platforms._describe(device.queue.compute.device)
    assert (info.kind, info.memory_total, info.max_allocation) == ("gpu", offered, offered)


def test_apples_ticks_become_nanoseconds(offer, monkeypatch):
    monkeypatch.setattr(cl.Platform, "name", "Apple")
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    [device] = opencl.open_devices([offer])
    device.set_profiling(True)
    (fence := device.launch(ADD, {0: device.build(SOURCE, OPENCL_C)}, frame_of(device))).wait()
    [[(start, end)]], [event] = device.times([fence]).intervals, fence.events
    assert end - start == pytest.approx((event.profile.end - event.profile.start) / 0.024, abs=2)  # at 24 MHz


def test_a_kernel_never_gets_a_buffer_along_with_a_part_of_it(device, offer, monkeypatch):
    given, set_arg, step = [], cl.Kernel.set_arg, offer.info.alignment
    monkeypatch.setattr(cl.Kernel, "set_arg", lambda *args: given.append(args[2]) or set_arg(*args))
    modules, memory = {0: device.build(SOURCE, OPENCL_C)}, device.allocate(2 * step)
    memory.store(0, np.ones(step // 2, np.int32).data.cast("B"))
    prepared = device.prepare([ADD], modules)
    prepared.launch(Frame([memory, device.allocate(32)], [0, 0], [32, 32], {})).wait()
    memory.store(0, np.ones(8, np.int32).data.cast("B"))
    assert given[0] is memory.buffer
    given.clear()
    device.launch(ADD, modules, Frame([memory, memory], [0, step], [32, 32], {}))
    prepared.launch(Frame([memory, memory], [0, step], [32, 32], {})).wait()
    assert len(given) == 4 and all(buffer is not memory.buffer for buffer in given)
    assert np.frombuffer(memory.load(0, 36), np.int32).tolist() == [3] * 8 + [1]


def test_a_search_goes_on_after_a_refused_launch():
    with tgd.local(backend="opencl") as cluster:
        [device], result = cluster.devices, tgd.Tensor.empty(64).realize() + 1
        [item], [schedule] = result.schedule(), schedules([result.uop])
        good = compile_kernel(schedule.kernels[0], device.info, [tgd.Opt(tgd.OptOps.LOCAL, 0, 16)])
        refused = good._replace(local_size=(32,))  # which is not the size that it was built for
        times = Trial(device, item, good, [1] * len(item.args)).measure([refused, good])
    assert times[0] == math.inf > times[1]


@pytest.mark.slow
def test_pocl_works_without_the_users_cache_folder_or_names_the_one_that_it_needs(tmp_path, monkeypatch):
    (blocker := tmp_path / "file").touch()
    monkeypatch.delenv("POCL_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(blocker))
    assert discovery.discover("opencl", cpu_devices=1).offers
    monkeypatch.setenv("TGD_HOME", str(blocker))
    with pytest.raises(DeviceError, match=f"cannot write to {blocker}/pocl"):
        discovery.discover("opencl", ["cpu"])
