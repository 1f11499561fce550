"""The kernels for attention and for quantised products, against PyTorch and gguf."""

import gguf
import numpy as np
import pytest
import torch
from support.models import attention_by_torch, save_tiny_model
from support.reference import assert_same, in_8_bits

import tgd
from tgd import Tensor, Variable
from tgd.models.attention import Cache, attend
from tgd.models.kernels.paging import PAGE, Pages
from tgd.models.matrices import Packed, Rows, pack


@pytest.fixture(scope="module", autouse=True)
def native(request):
    """A cluster whose back end has these kernels."""
    if request.config.getoption("device") and request.getfixturevalue("cluster").devices[0].backend == "cuda":
        yield request.getfixturevalue("cluster")
    else:
        with tgd.local(backend="cpu") as cluster:
            yield cluster


@pytest.mark.parametrize(
    ("batch", "heads", "shared", "size", "window"),
    [(1, 9, 3, 64, None), (2, 2, 2, 6, 150), (1, 16, 1, 80, 5), pytest.param(3, 8, 2, 128, 1, marks=pytest.mark.slow)],
)
def test_attention_in_any_pieces_is_that_of_the_whole(batch, heads, shared, size, window):
    """Where the cache is not filled it holds NaN, so nothing may read that far."""
    total, random = 300, np.random.default_rng(0)
    q, k, v = (
        random.standard_normal((batch, total + 128, count, size), np.float32) for count in (heads, shared, shared)
    )
    q[:, 200] *= 100  # whose weights underflow
    cache = Cache(*(Tensor.full((batch, shared, total, size), np.nan).contiguous().realize() for _ in "kv"))
    start, length = Variable("start", 0, total - 1), Variable("length", 1, 128)
    many = tgd.jit(lambda parts, at, count: attend(*(part[:, :count] for part in parts), at, cache, window))
    one = tgd.jit(lambda parts, at: attend(*parts, at, cache, window))
    at, results = 0, []
    for count in (0, 0, 1, 124, 0, 0, 0, 128, 0, 21, 19, 0):  # 0 is one token, by the kernels for that
        parts = [Tensor(x[:, at : at + (128 if count else 1)]) for x in (q, k, v)]
        results.append(
            (many(parts, start.bind(at), length.bind(count)) if count else one(parts, start.bind(at))).numpy()
        )
        at += count or 1
    assert_same(np.concatenate(results, 1), attention_by_torch(*(x[:, :total] for x in (q, k, v)), window), atol=1e-4)
    assert_same(cache.keys.transpose(1, 2), k[:, :total], 0, 0)


@pytest.mark.parametrize(("window", "cap"), [(None, None), (70, 3), pytest.param(1, None, marks=pytest.mark.slow)])
@pytest.mark.parametrize("by_kernels", [True, False])
def test_sequences_of_different_lengths_read_only_their_own_pages(by_kernels, window, cap, monkeypatch):
    """The third row only fills the batch. All that no sequence has written is NaN."""
    if not by_kernels:
        monkeypatch.setattr("tgd.models.attention.kernel_target", lambda *_: None)
    random, table = np.random.default_rng(0), np.array([[7, 2, 5, 1], [3, 6, 0, 0], [0, 0, 0, 0]], np.int32)
    q, k, v = (random.standard_normal((3, 260, count, 8), np.float32) * 2 for count in (4, 2, 2))
    keys, values = (Tensor.full((8, 2, PAGE, 8), np.nan).contiguous().realize() for _ in "kv")
    start, length, results = Variable("start", 0, 255), Variable("length", 1, 50), [[], []]

    @tgd.jit
    def call(parts, at, count, pages):
        return attend(*(part[:, :count] for part in parts), at, Cache(keys, values, pages=pages), window, cap=cap)

    for row, counts in enumerate([(50, 1, 50, 50, 39), (50, 11)]):
        pages = Pages(Tensor(table[row : row + 1]), Tensor([0], dtype="int32"))
        for at, count in zip(np.cumsum([0, *counts]).tolist(), counts):
            parts = [Tensor(x[row : row + 1, at : at + 50]) for x in (q, k, v)]
            results[row] += list(call(parts, start.bind(at), length.bind(count), pages).numpy()[0])
    pages = Pages(Tensor(table), Tensor([0, 129, 1 << 30], dtype="int32"))
    for at in range(190, 196):
        parts = [Tensor(x[[0, 1, 2], [at, at - 129, 0], None]) for x in (q, k, v)]
        for result, row in zip(results, call(parts, start.bind(at), 1, pages).numpy()):
            result += list(row)
    for result, whole in zip(results, attention_by_torch(q, k, v, window, cap)):
        assert_same(np.array(result), whole[: len(result)], atol=1e-4)


def test_a_token_past_the_cache_or_a_cache_of_another_shape_is_refused():
    x, cache = Tensor.ones(1, 1, 2, 8), Cache(Tensor.zeros(1, 2, 4, 8), Tensor.zeros(1, 2, 4, 8))
    for shape in ((3, 1, 2, 8), (1, 1, 4, 8), (1, 2, 2, 16)):
        with pytest.raises(ValueError, match=r"cache of shape \(1, 2, 4, 8\) does not fit"):
            attend(*[Tensor.ones(shape)] * 3, 0, cache)
    with pytest.raises(IndexError, match="out of range"):
        attend(x, x, x, 4, cache)
    with pytest.raises(IndexError, match="out of range"):
        tgd.jit(lambda at: attend(x, x, x, at, cache))(Variable("at", 0, 9).bind(4))


@pytest.mark.parametrize("requires_grad", [True, None])
def test_gradients_pass_through_a_cache(requires_grad):
    arrays = np.random.default_rng(0).standard_normal((3, 1, 5, 2, 8), np.float32)
    ours, theirs = Tensor(arrays, requires_grad=requires_grad), torch.tensor(arrays, requires_grad=True)
    cache, pieces = Cache(Tensor.zeros(1, 2, 8, 8), Tensor.zeros(1, 2, 8, 8)), (slice(0, 3), slice(3, 4), slice(4, 5))
    total = sum(attend(*ours[:, :, piece], piece.start, cache).square().sum() for piece in pieces)
    attention_by_torch(*theirs).square().sum().backward()
    assert_same(total.gradient(ours)[0], theirs.grad)


def test_a_product_of_integers_has_the_gradient_of_one_of_floats():
    weights, x = np.random.default_rng(0).standard_normal((2, 16, 32), np.float32)
    matrix = Packed(*map(Tensor, pack(weights, "q8_0")))
    exact = matrix.unpack().numpy()
    matrix.repack()
    assert_same(Rows((leaf := Tensor(x)) * 2).times(matrix).sum().gradient(leaf)[0], np.tile(2 * exact.sum(0), (16, 1)))


def test_a_repacked_matrix_follows_its_tensors():
    weights, x = np.random.default_rng(0).standard_normal((2, 16, 32), np.float32)
    matrix = Packed(*map(Tensor, pack(weights, "q4_0")))
    exact, product = matrix.unpack().numpy(), tgd.jit(lambda x: Rows(x).times(matrix))
    changes = (
        lambda: matrix.scales.assign(matrix.scales * -2),
        lambda: matrix.scales.buffer.write(matrix.scales.numpy() * np.float16(-2)),
        lambda: tgd.nn.state.load_state_dict({"s": matrix.scales}, {"s": matrix.scales * -2}),
    )
    for change in changes:
        matrix.repack()
        matrix.scales.requires_grad_(False)
        assert_same(Rows(Tensor(x)).times(matrix), in_8_bits(x) @ exact.T, atol=1e-4)
        product(Tensor(x))
        change()
        exact *= -2
        assert_same(product(Tensor(x)), x @ exact.T, atol=1e-4)


@pytest.mark.parametrize("format", ["q8_0", "q4_0"])
def test_a_product_of_integers_is_that_of_the_numbers_that_they_stand_for(format):
    random, kind = np.random.default_rng(0), gguf.GGMLQuantizationType[format.upper()]
    weights, x = random.standard_normal((50, 96), np.float32), random.standard_normal((2, 40, 96), np.float32)
    weights[0], weights[1], x[0, 0], x[0, 1], x[0, 2], x[0, 3, :32] = 1, -1, 3, -3, 0, 1e-38  # the extremes of each sum
    matrix, exact = Packed(*map(Tensor, pack(weights, format))), gguf.dequantize(gguf.quantize(weights, kind), kind)
    matrix.repack()
    assert_same(matrix[Tensor([49, 3])], exact[[49, 3]], 0, 0)
    product, rows = tgd.jit(lambda x, count: Rows(x[:, :count]).times(matrix)), Variable("rows", 1, 40)
    for count in (1, 7, 16, 40):
        assert_same(product(Tensor(x), rows.bind(count)), in_8_bits(x[:, :count]) @ exact.T, atol=1e-4)
    gains = random.standard_normal(96, np.float32)
    normed = torch.rms_norm(torch.tensor(x[1, :1]), [96], torch.tensor(gains), 0.1).numpy()
    assert_same(Rows(Tensor(x[1, :1]), Tensor(gains), 0.1).times(matrix), in_8_bits(normed) @ exact.T, atol=1e-4)
    x[0, 0, 5], x[0, 1, 5] = np.nan, np.inf
    assert np.isfinite(product(Tensor(x), rows.bind(3)).numpy()[0]).any(1).tolist() == [False, False, True]


@pytest.mark.parametrize(("format", "kernels"), [(None, {"cpu": 10, "cuda": 12}), ("q4_0", {"cpu": 12, "cuda": 14})])
def test_a_block_takes_few_kernels_for_a_token(native, tmp_path, monkeypatch, format, kernels):
    monkeypatch.setenv("TGD_HOME", str(tmp_path))
    save_tiny_model(tmp_path, hidden_size=64, intermediate_size=64, num_hidden_layers=2)
    model, x = (
        tgd.models.load(tmp_path, native.devices[:1], quantize=format),
        Tensor(np.ones((1, 1, 64), np.float32)).realize(),
    )
    counts = []
    for blocks in (model.blocks[:1], model.blocks):
        hidden = x
        for block, cache in zip(blocks, model.new_caches(48)):
            hidden = block(hidden, 3, cache)
        counts.append(len(hidden.schedule()))
    assert counts[1] - counts[0] == kernels[native.devices[0].backend]


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(2, 6, 64), (7, 35, 50), (8, 64, 96), (32, 12, 7)])
@pytest.mark.parametrize("dtype", [tgd.dtypes.bfloat16, tgd.dtypes.float32])
def test_a_batch_of_rows_times_a_matrix_of_floats(rows, outputs, inputs, dtype):
    random = np.random.default_rng(0)
    x, weights = random.standard_normal((rows, inputs), np.float32), random.standard_normal((outputs, inputs))
    matrix, exact = Tensor(weights := weights.astype(dtype.dtype)), np.float64(x) @ np.float64(weights).T
    assert_same(Rows(Tensor(x)).times(matrix), np.float32(exact), 1e-5, 1e-5)
    some = Tensor(x)[: Variable("rows", 1, rows).bind(rows - 1)]
    assert_same(Rows(some).times(matrix).sum(0), np.float32(exact[:-1].sum(0)), 1e-5, 1e-4)
