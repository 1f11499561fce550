"""Every weight format, against the gguf package."""

import copy

import gguf
import numpy as np
import pytest
import safetensors.numpy
from support.blocks import packed, random_blocks, random_matrix, unpacked_by_gguf
from support.reference import assert_same, in_8_bits

import tgd
from tgd import Tensor, Variable
from tgd.models import file_views
from tgd.models.formats import WEIGHT_FORMATS
from tgd.models.matrices import Packed, Rows
from tgd.models.weights import Weights
from tgd.runtime.errors import FormatError


def formats(*quick):
    return [pytest.param(name, marks=[] if name in quick else [pytest.mark.slow]) for name in WEIGHT_FORMATS]


@pytest.fixture(scope="module")
def native(request):
    """A cluster whose back end multiplies integers."""
    if request.config.getoption("device") and request.getfixturevalue("cluster").devices[0].backend == "cuda":
        yield request.getfixturevalue("cluster")
    else:
        with tgd.local(backend="cpu") as cluster:
            yield cluster


def in_file(folder, **arrays):
    safetensors.numpy.save_file(arrays, folder / "arrays")
    return tgd.load(folder / "arrays")


def test_the_sizes_are_those_of_gguf():
    for name, format in WEIGHT_FORMATS.items():
        assert (format.block, format.size) == gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
        assert format.size <= len(format.scale_bytes) + len(format.code_bytes) <= 1.02 * format.size


@pytest.mark.parametrize("name", WEIGHT_FORMATS)
def test_any_bytes_unpack_to_the_same_bits(cluster, tmp_path, name):
    blocks = np.random.default_rng(0).integers(0, 256, (256, 2, WEIGHT_FORMATS[name].size), np.uint8)
    blocks[:, 0, WEIGHT_FORMATS[name].scale_bytes] = np.arange(256)[:, None]  # subnormal, huge, and not a number
    ours = Packed.of_blocks(in_file(tmp_path, blocks=blocks)["blocks"], name).unpack().numpy()
    theirs = unpacked_by_gguf(name, blocks)
    ours, theirs = (np.where(np.isnan(each), np.nan, each).view(np.uint32) for each in (ours, theirs))
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("piece", [7, 100, 1 << 20])
def test_tensors_are_rearranged_in_their_files(cluster, tmp_path, monkeypatch, piece):
    monkeypatch.setattr("tgd.runtime.files.views._PIECE", piece)
    monkeypatch.setattr("tgd.client.cluster.uploads.parts._BLOCK", 50)
    array = np.arange(4 * 6 * 5, dtype=np.int16).reshape(4, 6, 5)
    stored, order = in_file(tmp_path, a=array, b=-array), np.array([0, 2, 4, 1, 3, 5])
    both = file_views.stacked([stored["b"], stored["a"]])
    for axis, indices in ((0, range(1, 2)), (1, range(1, 3)), (2, order), (2, range(2, 5)), (3, order[:3])):
        picked = file_views.pick(both, axis, indices)
        assert not picked.schedule()
        assert_same(picked, np.take([-array, array], indices, axis), 0, 0)
    assert_same(file_views.pick(Tensor(array), 1, order), array[:, order], 0, 0)


def test_blocks_are_sliced_stacked_and_split_on_their_way_to_the_devices(hosts, tmp_path):
    exact = unpacked_by_gguf("Q4_K", blocks := random_blocks("Q4_K", 3, 6, 768))
    stored = in_file(tmp_path, all=blocks, **{f"{n}": each for n, each in enumerate(blocks)})
    weights, pair = Weights({name: Packed.of_blocks(raw, "Q4_K") for name, raw in stored.items()}, ""), tuple(hosts[:2])
    for names in ("all", ["0", "1", "2"]):
        stack = weights.stack(names, exact.shape, hosts[1], experts=range(1, 3), rows=range(2, 5))
        assert stack.device is hosts[1] and not Tensor.schedule(stack.scales, stack.codes)
        assert_same(stack.unpack(), exact[1:3, 2:5], 0, 0)
    assert_same(weights.matrix("1", (6, 768), pair, 1, 32, rows=range(3, 6)).unpack(), exact[1, 3:], 0, 0)
    with pytest.raises(FormatError, match=r"1 is Q4_K\[6, 768\], not floats of \[6, 512\]"):
        weights.matrix("1", (6, 512), hosts[0], 0)


@pytest.mark.parametrize("name", formats("Q5_0", "Q4_K", "Q6_K", "IQ4_XS"))
def test_a_product_of_integers_is_that_of_the_numbers_that_they_stand_for(native, name):
    (matrix, exact), x = random_matrix(name, 24, 512), np.random.default_rng(0).standard_normal((150, 512), np.float32)
    x[0], x[1], x[2] = 3, -3, 0  # with the first rows of the matrix, the extremes of each sum
    expected, rows = in_8_bits(x).astype(np.float64) @ exact.T, Variable("rows", 1, 150)
    close = {"rtol": 0, "atol": 2e-6 * np.abs(expected).max()}
    assert_same(Rows(Tensor(x[3:4])).times(matrix).numpy(), np.float32(expected[3:4]), **close)
    product = tgd.jit(lambda x, count: Rows(x[:count]).times(matrix))
    for count in (3, 150):
        assert_same(product(Tensor(x), rows.bind(count)).numpy(), np.float32(expected[:count]), **close)


def test_a_repacked_matrix_keeps_its_rows_its_format_and_its_gradient(native):
    (matrix, exact), x = random_matrix("Q6_K", 24, 512), Tensor(np.ones((3, 512), np.float32))
    assert_same(matrix[Tensor([23, 3])], exact[[23, 3]], 0, 0)
    assert_same(Rows(x * 2).times(matrix).sum().gradient(x)[0], np.tile(2 * exact.sum(0), (3, 1)), atol=1e-4)
    assert copy.deepcopy(matrix).format is matrix.format


def chosen_by_numpy(x, stack, chosen):
    padded = np.concatenate([stack, np.zeros_like(stack[:1])])
    return np.einsum("...oi,...i->...o", padded[np.where((chosen < 0) | (chosen >= len(stack)), -1, chosen)], x)


@pytest.mark.parametrize("name", ["F16", *formats("Q4_K")])
def test_a_product_with_chosen_matrices_reads_no_other(native, name):
    """The matrix that no row chooses is full of NaN."""
    random, blocks = np.random.default_rng(0), random_blocks(name.replace("F16", "Q8_0"), 5, 32, 256)
    if name == "F16":
        exact, rounded = np.float16(unpacked_by_gguf("Q8_0", blocks)), lambda x: x
        exact[0] = np.nan
        stack, exact = Tensor(exact), np.float32(exact)
    else:
        blocks[0] = 255
        stack, exact, rounded = packed(name, blocks), unpacked_by_gguf(name, blocks), in_8_bits
        stack.repack()
    x = random.standard_normal((1, 40, 3, 256), np.float32)
    chosen = np.int32([[random.permutation([-1, 1, 2, 3, 4, 9])[:3] for _ in range(40)]])
    chosen[0, 0] = 4, -1, 1
    many = tgd.jit(lambda x, chosen, count: Rows(x[:, :count]).times_chosen(stack, chosen[:, :count]))
    for rows in (x, x[:, :, :1]):
        expected = chosen_by_numpy(rounded(rows), exact, chosen)
        close = {"atol": 1e-5 * np.abs(expected).max()}
        assert_same(Rows(Tensor(rows[:, :1])).times_chosen(stack, Tensor(chosen[:, :1])), expected[:, :1], **close)
        for count in (40, 2):
            product = many(Tensor(rows), Tensor(chosen), Variable("tokens", 1, 40).bind(count))
            assert_same(product, expected[:, :count], **close)


@pytest.mark.parametrize(("tokens", "slots"), [(2, 1), (7, 1), (7, 2)])
def test_gradients_pass_through_chosen_matrices(native, tokens, slots):
    (stack, exact), random = random_matrix("Q5_0", 4, 16, 32), np.random.default_rng(0)
    x = random.standard_normal((tokens, slots, 32), np.float32)
    chosen = np.int32([random.permutation([-1, 0, 1, 2, 3])[:2] for _ in range(tokens)])
    leaf = Tensor(x, requires_grad=True)
    product = Rows(leaf).times_chosen(stack, Tensor(chosen))
    each = chosen_by_numpy(np.ones(16, np.float32), exact.transpose(0, 2, 1), chosen)
    assert_same(product.sum().gradient(leaf)[0], each.sum(1, keepdims=True) if slots == 1 else each, atol=1e-5)
    assert_same(product, chosen_by_numpy(x, exact, chosen), atol=1e-5)
