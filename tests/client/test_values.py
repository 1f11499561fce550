"""Tensors are values, whatever the runtime does with their memory."""

import copy
import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
from support.reference import assert_same, floats

import tgd
from tgd import Tensor, UOp
from tgd.compiler import Op

M = floats(6, 8)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "array",
    [
        M[::2, ::-3],
        np.asfortranarray(M),
        read_only(M.copy()),
        M.astype(">f8"),
        M.astype(">i2"),
        np.broadcast_to(M[0], (3, 8)),
        np.zeros((0, 3), np.uint8),
        np.array(3.5),
        np.float16(2),
        M > 0,
        M.astype(ml_dtypes.bfloat16),
        floats(3000, 3000).T,
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_arrays_as_people_hold_them(cluster, array):
    back = Tensor(array).numpy()
    assert (back.shape, back.dtype.name) == (array.shape, array.dtype.name)
    assert np.array_equal(back, array)


def test_a_mapped_file(cluster, tmp_path):
    np.save(tmp_path / "m.npy", M)
    assert_same(Tensor(np.load(tmp_path / "m.npy", mmap_mode="r")), M)


def test_dlpack_both_ways(cluster):
    for source in (
        torch.tensor(M).T,
        torch.tensor(M, requires_grad=True),
        torch.tensor(M).bfloat16(),
        torch.tensor(True),
    ):
        assert f"torch.{Tensor(source).dtype}" == str(source.dtype)
        assert_same(Tensor(source), source, atol=0)
    for export in (np.from_dlpack, np.asarray, torch.from_dlpack):
        assert_same(export(Tensor(M)), M)


def test_python_numbers_get_32_bits(cluster):
    made = [Tensor(data) for data in (1, 1.5, True, [[1, 2]], [1, 2.5], [], range(3), [np.float64(1)])]
    assert [str(t.dtype) for t in made] == [
        "int32",
        "float32",
        "bool",
        "int32",
        "float32",
        "float32",
        "int32",
        "float64",
    ]
    assert Tensor([2**40], dtype="int64").item() == 2**40
    assert Tensor([1], dtype=tgd.dtypes.float16).dtype == np.float16


@pytest.mark.parametrize(
    ("data", "error"),
    [([2**40], ValueError), ([[1], [1, 2]], ValueError), ("text", TypeError), ([1j], TypeError), (None, TypeError)],
)
def test_what_is_no_tensor_is_refused(cluster, data, error):
    with pytest.raises(error):
        Tensor(data)


@pytest.mark.parametrize("size", [4, 1 << 20])
def test_a_tensor_keeps_what_the_array_held(cluster, size):
    array = np.ones(size, np.int32)
    tensor = Tensor(array)
    array[:] = 2
    tensor.numpy()[:] = 3
    assert (tensor.numpy() == 1).all()


def test_what_was_derived_earlier_keeps_the_old_value(cluster):
    x = Tensor(M)
    row, double, twin, deep, flat = x[1], x * 2, x.clone(), copy.deepcopy(x), x.flatten().realize()
    x[1] = 0
    x.realize()
    x.assign(x + 1).realize()
    for old, expected in ((row, M[1]), (double, M * 2), (twin, M), (deep, M), (flat, M.ravel())):
        assert_same(old, expected)
    assert x[1].tolist() == [1] * 8


def test_updates_never_read_what_they_have_overwritten(cluster):
    square = floats(40, 40)
    a, b, c, d, e = (Tensor(square * n) for n in range(1, 6))
    a.assign(a.T)
    b[1:] = b[:-1]
    old = c.clone()
    c.assign(d + 1)
    d.assign(old + 1)
    del old
    e.assign(e @ e)
    a.realize(b, c, d, e)
    assert_same(a, square.T)
    assert_same(b, np.concatenate([square[:1], square[:-1]]) * 2)
    assert_same(c, square * 4 + 1)
    assert_same(d, square * 3 + 1)
    assert_same(e, (square * 5) @ (square * 5), atol=1e-3)


@pytest.mark.parametrize("has_reader", [False, True])
def test_writing_a_row_costs_the_row(cluster, has_reader):
    cache = Tensor.zeros(4096, 64).contiguous().realize()
    buffer, reader = cache.buffer, cache[7] + 1 if has_reader else None
    cache[7] = Tensor(M.ravel()[:1]) * 2
    assert sum(item.estimates.bytes for item in cache.schedule()) < 2000
    assert cache.buffer is buffer
    assert_same(cache[7], np.full(64, M[0, 0] * 2))
    assert reader is None or reader.tolist() == [1] * 64


def test_assigning_needs_the_same_type_shape_and_device(hosts):
    x = Tensor([1, 2])
    for error, value in (
        (TypeError, Tensor([1.0, 2.0])),
        (ValueError, Tensor([1, 2, 3])),
        (ValueError, x.to(hosts[1])),
    ):
        with pytest.raises(error):
            x.assign(value)
    with pytest.raises(TypeError):
        x += 0.5


def test_a_schedule_runs_nothing_until_it_is_run(cluster):
    x = Tensor(M)
    x += 1
    before = cluster.stats()["kernels"]
    items = x.schedule()
    assert cluster.stats()["kernels"] == before
    cluster.run(items)
    assert_same(x, M + 1)
    assert cluster.stats()["kernels"] == before + 1
    x += 1
    x.schedule()
    assert_same(x, M + 2)


def test_tensors_and_buffers_convert_both_ways(cluster):
    x = Tensor(M)
    twin = x.clone()
    x.buffer.write(M * 2)
    assert_same(Tensor.from_buffer(x.buffer, (3, 8), "float32"), M[:3] * 2)
    assert_same(twin, M)
    assert_same(Tensor(x.uop), M * 2)
    with pytest.raises(ValueError, match="more than"):
        Tensor.from_buffer(x.buffer, (7, 8), "float32")


def test_a_move_between_hosts_passes_the_client_by(cluster, hosts):
    x = Tensor(floats(512, 512), hosts[0])
    before = cluster.stats()
    moved = (x * 2).to(hosts[1]).to(hosts[2]).realize()
    after = cluster.stats()
    assert after["peer_bytes"] - before["peer_bytes"] == 2 << 20
    assert sum(after[key] - before[key] for key in ("bytes_sent", "bytes_received")) < 8000
    assert moved.device is hosts[2]
    assert_same(moved, x.numpy() * 2)


def test_new_buffers_and_scalars_cost_no_compile(cluster):
    assert_same(Tensor(M) * 2.5 + 2.5, M * 2.5 + 2.5)
    before = cluster.stats()["compiles"]
    assert_same(Tensor(M + 1) * 3.5 + 7, (M + 1) * 3.5 + 7)
    assert cluster.stats()["compiles"] == before


def test_a_chain_of_ten_thousand_operations(cluster):
    x, expected = Tensor(M), M
    for step in range(2500):
        x, expected = ((x + step % 7).T * 0.5).T, (expected + step % 7) * 0.5
    assert_same(x, expected)


def test_hundreds_of_inputs_pass_a_devices_limit_on_arguments(cluster):
    rows = floats(400, 16)
    assert_same(sum(map(Tensor, rows)), rows.sum(0), atol=1e-4)


def test_what_is_assigned_and_never_read_does_not_pile_up(cluster):
    total, used = Tensor.zeros(8), []
    for step in range(40):
        x = Tensor(M[0])
        total += x
        (x * 2).numpy()
        if step in (10, 39):
            gc.collect()
            used.append(cluster.stats()["memory_used"])
    assert used[1] <= used[0]
    assert_same(total, M[0] * 40)


def add_in_place(x, w):
    x.assign(x + w).realize()


@pytest.mark.parametrize("update", [add_in_place, tgd.jit(add_in_place)], ids=["eager", "jitted"])
def test_a_node_that_is_built_on_the_parts_of_another_holds_their_values(cluster, update):
    x, w = (Tensor([5.0]) * 2).realize(), Tensor([3.0])
    rebuilt = Tensor(UOp(x.uop.op, x.dtype, x.uop.src, x.uop.arg))
    update(x, w)
    x = x.detach()
    sources = x.uop.src
    update(x, w)
    assert [t.item() for t in (rebuilt, Tensor(sources[0]), x)] == [10, 13, 16]


def test_a_node_that_shares_the_sources_of_an_update_reads_the_old_value(cluster):
    x, w = Tensor([10.0]), Tensor([3.0])
    total = x + w
    difference = Tensor(UOp(Op.SUB, x.dtype, total.uop.src))
    x.assign(total)
    del total
    assert (x.item(), difference.item()) == (13, 7)


def test_a_move_to_its_own_device_is_the_same_tensor(hosts):
    x = Tensor([1.0], hosts[0])
    assert x.to(hosts[0]) is x and x.to(hosts[1]) is not x


def test_a_sharded_tensor_shows_its_axis(cluster, hosts):
    x, before = Tensor(M).shard(hosts, 1), cluster.stats()["kernels"]
    shown = [repr(t).rpartition(", ")[2] for t in (x, x.T * 2, x.sum(1), x.clone().realize().reshape(1, 6, 8))]
    assert shown == ["split along axis 1>", "split along axis 0>", "replicated>", "split along axis 2>"]
    assert cluster.stats()["kernels"] - before <= len(hosts)  # those that cut it up


def test_a_number_that_does_not_fit_its_tensor_is_refused(cluster):
    x = Tensor([1], dtype="int8")
    for put in (x.full_like, x.assign, lambda n: x.__setitem__(0, n), lambda n: (x > 0).where(n, x)):
        for number in (128, -129):
            with pytest.raises(ValueError, match="does not fit int8"):
                put(number)
    with pytest.raises(ValueError, match="does not fit"):
        x // (1 << 64)
    assert Tensor.full((1,), -1, dtype="uint8").item() == torch.full((1,), -1, dtype=torch.uint8).item()


def test_kernels_that_are_long_out_of_use_are_let_go(monkeypatch):
    monkeypatch.setattr("tgd.compiler.kernel_cache._MAX_KERNELS", 2)
    monkeypatch.setattr("tgd.client.lazy.plans._MAX_ENTRIES", 0)
    with tgd.local():
        programs = []
        for size in (1, 2, 1, 3, 1, 4):
            [item] = (Tensor(M[0, :size]) * 2).schedule()
            programs.append(weakref.ref(item.program))
        gc.collect()
        assert [program() is not None for program in programs] == [True, False, True, False, True, True]
