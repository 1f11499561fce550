"""Matrix products on the CUDA back end: large ones by cuBLASLt, and those of few rows by kernels that stream."""

import numpy as np
import pytest
import torch
from support.devices import source_of
from support.reference import assert_same

import tgd
from tgd import Tensor, Variable
from tgd.runtime.devices import MATMULS

pytestmark = pytest.mark.usefixtures("cluster")


def small_integers(*shape):
    """Every type holds them, and float32 adds them up exactly."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float32)


def kinds(*tensors):
    items = Tensor.schedule(*tensors)
    return ["library" if item.program.format == MATMULS else "kernel" for item in items if item.program]


def einsum(formula):
    return lambda a, b: (Tensor if isinstance(a, Tensor) else torch).einsum(formula, a, b)


ALONE, AFTER_A_COPY = ["library"], ["kernel", "library"]
LAYOUTS = {
    "plain": (lambda a, b: a @ b, (130, 70), (70, 120), ALONE),
    "right transposed": (lambda a, b: a @ b.T, (131, 71), (121, 71), ALONE),
    "left transposed": (lambda a, b: a.T @ b, (70, 130), (70, 120), ALONE),
    "both transposed": (lambda a, b: a.T @ b.T, (70, 130), (120, 70), ALONE),
    "with itself": (lambda a, _: a @ a.T, (130, 70), (1,), ALONE),
    "slices": (lambda a, b: a[3:133, 1:71] @ b[5:, :120], (140, 80), (75, 123), ALONE),
    "batches": (lambda a, b: a @ b, (2, 3, 60, 50), (2, 3, 50, 70), ALONE),
    "one matrix for a batch": (lambda a, b: a @ b, (6, 60, 50), (50, 70), ALONE),
    "a batch for one matrix": (lambda a, b: a @ b, (60, 50), (6, 50, 70), ALONE),
    "batches that broadcast": (lambda a, b: a @ b, (3, 1, 90, 50), (1, 4, 50, 70), ALONE),
    "heads side by side": (einsum("bqhd,bkhd->bhqk"), (2, 90, 4, 32), (2, 100, 4, 32), ["library", "kernel"]),
    "two summed axes": (einsum("bti,bto->io"), (4, 30, 100), (4, 30, 90), ALONE),
    "a split sum": (lambda a, b: a @ b, (16, 20_000), (20_000, 16), ALONE),
    "every other element": (lambda a, b: a[::2, ::2] @ b, (260, 140), (70, 120), AFTER_A_COPY),
    "computed": (lambda a, b: (a + 1) @ b, (130, 70), (70, 120), AFTER_A_COPY),
    "small": (lambda a, b: a @ b, (20, 30), (30, 40), ["kernel"]),
}


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_each_layout_gives_what_pytorch_does(dtype, hosts):
    is_taken = f"{dtype} matmul" in hosts[0].info.target.features
    for name, (function, *shapes, steps) in LAYOUTS.items():
        arrays = [small_integers(*shape) for shape in shapes]
        result = function(*(Tensor(array, dtype=dtype).realize() for array in arrays))
        assert kinds(result) == steps or not is_taken, name
        expected = function(*map(torch.tensor, arrays)).to(getattr(torch, dtype))
        assert_same(result.float(), expected.float(), 0, 0, label=name)


def test_mixed_types_are_multiplied_as_float32_and_tf32_only_by_leave(hosts):
    a, b = small_integers(128, 96) * 4097, small_integers(96, 128)
    product, operands = tgd.jit(lambda a, b: a @ b), (Tensor(a), Tensor(b, dtype="bfloat16"))
    assert kinds(operands[0] @ operands[1]) == AFTER_A_COPY
    assert_same(product(*operands), a @ b, 0, 0)
    with tgd.opt_in(tensor_cores=True):
        coarse = product(*operands).numpy()
    assert_same(coarse, a @ b, 0, 1e-3 * np.abs(a @ b).max())
    assert not np.array_equal(coarse, a @ b) or "Stand-in" not in hosts[0].name  # the library may decline
    assert_same(product(*operands), a @ b, 0, 0)


def test_nothing_large_is_stored_for_the_librarys_sake(hosts):
    tall, wide, few = Tensor.empty(8192, 64), Tensor.empty(64, 8192), Tensor.empty(64, 64)
    weights = Tensor.empty(hosts[0].memory_total >> 13, 64, dtype="bfloat16")
    for result in (
        ((tall @ wide) + 1)[-1],
        (tall @ wide).diagonal(),
        weights.float()[:256] @ few,
        Tensor.empty(8192, dtype="int32").one_hot(8192).float() @ tall,
        few[:16] @ weights.T,
    ):
        assert max(item.writes[0].size for item in result.schedule()) <= result.nbytes()


def test_a_layers_gradients_are_products_too():
    arrays = small_integers(4, 40, 96), small_integers(80, 96), small_integers(4, 40, 80)
    ours, theirs = ([kind(array, requires_grad=True) for array in arrays] for kind in (Tensor, torch.tensor))
    gradients = ((ours[0] @ ours[1].T).relu() * ours[2]).sum().gradient(*ours[:2])
    ((theirs[0] @ theirs[1].T).relu() * theirs[2]).sum().backward()
    assert kinds(*gradients).count("library") == 3
    for gradient, tensor in zip(gradients, theirs):
        assert_same(gradient, tensor.grad, 0, 0)


def test_sizes_and_offsets_may_change_between_replays():
    a, b = small_integers(3, 200, 100), small_integers(3, 100, 90)
    start, rows, depth = Variable("start", 0, 71), Variable("rows", 0, 128), Variable("depth", 1, 100)

    def part(a, b, start, rows, depth):
        return (a[:, start : start + rows, :depth] @ b[:, :depth] + 1).contiguous() * 2

    assert kinds(part(Tensor(a), Tensor(b), start.bind(1), rows.bind(1), depth.bind(1)))[0] == "library"
    replay = tgd.jit(part)
    for at, count, inner in ((0, 128, 100), (71, 1, 1), (3, 0, 7), (33, 77, 99), (0, 128, 100)):
        result = replay(Tensor(a), Tensor(b), start.bind(at), rows.bind(count), depth.bind(inner))
        assert_same(result, (a[:, at : at + count, :inner] @ b[:, :inner] + 1) * 2, 0, 0)


@pytest.mark.parametrize("rows", [1, 3, 8])
def test_few_rows_stream_the_matrix_in_16_bytes_and_sum_by_shuffles(rows):
    x, weights = small_integers(rows, 512), small_integers(70, 512)
    [item] = (result := Tensor(x) @ Tensor(weights, dtype="bfloat16").T).schedule()
    source = source_of(item)
    assert source.count("*(const vec<ushort, 8> *)") == 1 and "__shfl_xor_sync" in source
    assert_same(result, x @ weights.T, 0, 0)
