import numpy as np
import pytest

import tgd
from tgd import RawKernel, Tensor

SOURCE = """
__kernel void axpy(__global float *y, __global const float *x, float a) {
  int i = get_global_id(0);
  y[i] += a * x[i];
}
__kernel void reverse(__global float *x) {
  __local float tile[4];
  int i = get_local_id(0), row = get_global_id(1);
  tile[i] = x[4 * row + i];
  barrier(CLK_LOCAL_MEM_FENCE);
  x[4 * row + i] = tile[3 - i];
}
"""
axpy, reverse = RawKernel(SOURCE, "axpy"), RawKernel(SOURCE, "reverse")


def test_it_changes_its_tensors_in_place_and_what_came_before_keeps_its_value(hosts):
    for device in hosts[:2]:
        y, x = Tensor([1.0, 2.0], device), Tensor([5.0, 10.0], device) * 2
        earlier, twin = y + 0.5, y.clone()
        axpy.launch(2, y, x, np.float32(3))
        axpy.launch((2,), y, y, np.float32(1))
        assert [t.tolist() for t in (y, x, earlier, twin)] == [[62, 124], [10, 20], [1.5, 2.5], [1, 2]]


def test_a_view_is_laid_out_first_and_groups_are_as_given(cluster):
    values = np.arange(12, dtype=np.float32).reshape(4, 3)
    x = Tensor(values).T
    reverse.launch((4, 3), x, local_size=(4, 1))
    assert np.array_equal(x.numpy(), values.T[:, ::-1])


def test_a_build_error_has_the_drivers_log_and_the_line_and_costs_nothing(cluster):
    x = Tensor([1.0])
    with pytest.raises(tgd.CompileError, match=r"(?s)for launch \(test_raw.py:\d+\).*undeclared identifier 'oops'"):
        RawKernel("__kernel void f(__global float *x) { x[0] = oops; }", "f").launch(1, x)
    with pytest.raises(tgd.CompileError, match="no kernel 'absent'"):
        RawKernel(SOURCE, "absent").launch(1, x)
    with pytest.raises(tgd.DeviceError, match="takes 3 arguments, not 1"):
        axpy.launch(1, x)
    with pytest.raises(tgd.DeviceError, match="axpy"):
        axpy.launch(1, x, x, np.float64(2))
    with pytest.raises(tgd.DeviceError, match="argument 1 has to be a buffer"):
        axpy.launch(1, x, np.float64(2), np.float32(2))
    with pytest.raises(tgd.DeviceError, match="argument 2 has to be a scalar"):
        axpy.launch(1, x, x, x)
    cluster.synchronize()
    assert x.tolist() == [1]


def test_mistakes_are_refused_at_their_line(hosts):
    x, two = Tensor([1.0, 2.0]), np.float32(2)
    with pytest.raises(TypeError, match=r"argument 2 .* is a float"):
        axpy.launch(2, x, x, 2.0)
    for elsewhere in (x.to(hosts[1]), x.shard(hosts)):
        with pytest.raises(ValueError, match="one device"):
            axpy.launch(2, x, elsewhere, two)
    with pytest.raises(ValueError, match="not a multiple"):
        axpy.launch(2, x, x, two, local_size=4)
    with pytest.raises(tgd.CaptureError, match="RawKernel"):
        tgd.jit(lambda t: axpy.launch(2, t, t, two))(x)
    assert x.tolist() == [1, 2]
