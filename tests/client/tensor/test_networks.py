import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.reference import Case, agrees_with_torch, assert_same, floats, integers

from tgd import Tensor


def matmul(*shapes):
    return Case([floats(*shape) for shape in shapes], lambda a, b: a @ b, atol=1e-4)


def einsum(formula, *shapes):
    inputs = [floats(*shape) for shape in shapes]
    return Case(inputs, lambda *xs: Tensor.einsum(formula, *xs), lambda *xs: torch.einsum(formula, *xs))


test_products = agrees_with_torch(
    {
        "awkward sizes": matmul((37, 23), (23, 71)),
        "vectors": matmul((5,), (5,)),
        "vector and matrices": matmul((5,), (2, 5, 3)),
        "matrices and vector": matmul((2, 3, 5), (5,)),
        "batches broadcast": matmul((2, 1, 3, 4), (3, 4, 5)),
        "nothing to add": matmul((2, 0), (0, 3)),
        "integers": Case([integers(5, 7), integers(7, 3)], lambda a, b: a @ b),
        "halves": Case([floats(4, 64, dtype=np.float16)], lambda a: a @ a.T, has_gradient=False, rtol=1e-3),
        "three operands": einsum("ij,jk,lk->li", (2, 3), (3, 4), (5, 4)),
        "dots": einsum("...ij,...j", (2, 1, 3, 4), (5, 4)),
        "trace": einsum("iij", (3, 3, 2)),
        "outer": einsum("i,j->ji", (3,), (4,)),
    }
)


def conv(x, w, name="conv", **options):
    theirs = getattr(F, f"{name}{len(x) - 2}d")
    outputs = w[0] if name == "conv" else w[1] * options.get("groups", 1)
    inputs = [floats(*x), floats(*w), floats(outputs)]
    ours = getattr(Tensor, f"{name}2d")
    return Case(inputs, lambda *xs: ours(*xs, **options), lambda *xs: theirs(*xs, **options), atol=1e-4)


def pool(name, array, *args, **options):
    theirs = getattr(F, f"{name}{array.ndim - 2}d")
    ours, indices = getattr(Tensor, f"{name}2d"), (1,) if options.get("return_indices") else ()
    return Case([array], lambda x: ours(x, *args, **options), lambda x: theirs(x, *args, **options), int32=indices)


def resize(size, mode, **options):
    return Case(
        [IMAGE], lambda x: x.interpolate(size, mode, **options), lambda x: F.interpolate(x, size, mode=mode, **options)
    )


def unpool(*args, output_size=None, **options):
    def both_ways(library):
        def run(x):
            pooled = library.max_pool2d(x, *args, **options, return_indices=True)
            return library.max_unpool2d(*pooled, *args, **options, output_size=output_size)

        return run

    return Case([IMAGE], both_ways(Tensor), both_ways(F))


IMAGE = floats(2, 2, 7, 6)
HOLES = np.float32([[[[-math.inf, -math.inf, 1], [-math.inf, math.nan, math.nan], [2, 2, 2]]]])

test_spatial = agrees_with_torch(
    {
        "conv": conv((2, 3, 6, 7), (4, 3, 3, 3), padding=1),
        "grouped conv": conv((2, 4, 9, 8), (6, 2, 3, 2), groups=2, stride=(2, 3), dilation=(2, 1), padding=(1, 2)),
        "conv in 1d": conv((2, 3, 20), (3, 1, 4), groups=3, stride=2),
        "conv in 3d": conv((1, 2, 4, 4, 5), (2, 2, 2, 3, 2), padding=1),
        "transposed": conv(
            (2, 4, 3, 4), (4, 3, 3, 2), "conv_transpose", groups=2, stride=2, padding=1, output_padding=1
        ),
        "transposed in 1d": conv((1, 2, 5), (2, 3, 2), "conv_transpose", stride=3, dilation=2, padding=3),
        "max pool with ties": pool("max_pool", IMAGE.round(), 3, 2, padding=1),
        "max pool, ceil mode": pool("max_pool", IMAGE, (2, 2), dilation=2, ceil_mode=True),
        "max pool in 1d": pool("max_pool", floats(2, 3, 9), (2,)),
        "max pool with no batch": Case([IMAGE[0]], lambda x: x.max_pool2d(2), lambda x: F.max_pool2d(x, 2)),
        "max pool's indices": pool("max_pool", HOLES, 2, 1, padding=1, return_indices=True),
        "max pool's indices, dilated": pool(
            "max_pool", IMAGE.round(), (2, 3), 2, dilation=(2, 1), ceil_mode=True, return_indices=True
        ),
        "unpool": unpool(2),
        "unpool to a size": unpool(3, 2, padding=1, output_size=(2, 2, 7, 6)),
        "average pool": pool("avg_pool", IMAGE, 2),
        "average pool, ceil mode": pool("avg_pool", IMAGE, 3, 2, padding=1, ceil_mode=True),
        "average of the inside": pool("avg_pool", IMAGE, 3, 2, padding=1, count_include_pad=False),
        "bilinear": resize((10, 4), "bilinear"),
        "aligned corners": resize((3, 11), "bilinear", align_corners=True),
        "nearest": resize((10, 4), "nearest"),
        "nearest rounds as float32": Case(
            [floats(1, 1, 26, 2)],
            lambda x: (x.interpolate((22, 82), "nearest"), x.interpolate((11, 41), "nearest-exact")),
            lambda x: (F.interpolate(x, (22, 82)), F.interpolate(x, (11, 41), mode="nearest-exact")),
        ),
        "nearest-exact": resize((9, 5), "nearest-exact"),
    }
)


def attention(q, kv, mask=None, **options):
    inputs = [floats(*q), floats(*kv), floats(*kv), *([] if mask is None else [mask])]
    return Case(
        inputs,
        lambda *xs: Tensor.scaled_dot_product_attention(*xs, **options),
        lambda *xs: F.scaled_dot_product_attention(*xs, **options),
    )


def loss(ours, theirs, *inputs, **options):
    return Case(list(inputs), lambda *xs: getattr(Tensor, ours)(*xs, **options), lambda *xs: theirs(*xs, **options))


SCORES, LABELS, CHANCES = floats(6, 5), integers(6, low=0, high=5, dtype=np.int64), floats(6, 5, low=0.05, high=0.95)
SURE, TARGETS = np.meshgrid(np.float32([0, 1, 1e-13, 1e-11, 1e-8, 1 - 2**-24]), np.float32([0, 1, 0.3]))
MASK = np.array([[True, False, True, True], [False] * 4, [True] * 4])

test_layers_and_losses = agrees_with_torch(
    {
        "layernorm": Case([IMAGE + 5], lambda x: x.layernorm((2, 3)), lambda x: F.layer_norm(x, (7, 6))),
        "rmsnorm": Case([SCORES], lambda x: x.rmsnorm(), lambda x: F.rms_norm(x, (5,), eps=1e-6)),
        "normalize": Case([SCORES], lambda x: x.normalize(), F.normalize),
        "causal, grouped": attention((2, 4, 3, 8), (2, 2, 4, 8), is_causal=True, enable_gqa=True),
        "a row that is all masked": attention((2, 3, 8), (2, 4, 8), MASK),
        "a mask that is added": attention((2, 3, 8), (2, 4, 8), floats(3, 4), scale=0.7),
        "cross entropy": loss("cross_entropy", F.cross_entropy, SCORES, LABELS),
        "smoothed, ignoring": loss(
            "cross_entropy", F.cross_entropy, SCORES, LABELS, label_smoothing=0.2, ignore_index=int(LABELS[0])
        ),
        "weighted": Case(
            [SCORES, LABELS],
            lambda x, y: x.cross_entropy(y, weight=Tensor(CHANCES[0]), label_smoothing=0.1),
            lambda x, y: F.cross_entropy(x, y, torch.tensor(CHANCES[0]), label_smoothing=0.1),
        ),
        "of probabilities": loss("cross_entropy", F.cross_entropy, SCORES, CHANCES, reduction="sum"),
        "of images": loss("cross_entropy", F.cross_entropy, IMAGE, integers(2, 7, 6, low=0, high=2, dtype=np.int64)),
        "sparse": loss("sparse_categorical_crossentropy", F.cross_entropy, SCORES, LABELS, reduction="none"),
        "nll": loss("nll_loss", F.nll_loss, SCORES, LABELS),
        "binary": loss("binary_crossentropy", F.binary_cross_entropy, CHANCES, CHANCES[::-1].copy()),
        "binary, when sure": loss("binary_crossentropy", F.binary_cross_entropy, SURE, TARGETS, reduction="none"),
        "huber, far off": loss("huber_loss", F.huber_loss, np.float32([math.inf, 1, -1, 0]), np.zeros(4, "float32")),
        "binary logits": loss("binary_crossentropy_logits", F.binary_cross_entropy_with_logits, SCORES * 60, CHANCES),
        "mse": loss("mse_loss", F.mse_loss, SCORES, CHANCES),
        "l1": loss("l1_loss", F.l1_loss, SCORES, CHANCES),
        "huber": loss("huber_loss", F.huber_loss, SCORES, CHANCES),
    }
)


def test_the_first_of_a_pools_equals_takes_the_gradient_of_a_tensor_that_did_not_ask_for_one(cluster):
    x = Tensor.ones(1, 2, 4)
    [gradient] = x.max_pool2d(2).sum().gradient(x)
    assert gradient.tolist() == [[[1, 0, 1, 0], [0] * 4]]
    values, indices = Tensor(np.int8([[[-128, -128]]])).max_pool2d(2, padding=1, return_indices=True)
    assert (values.dtype, values.tolist(), indices.tolist()) == ("int8", [[[-128, -128]]], [[[0, 1]]])


def test_a_label_that_names_no_class_shows(cluster):
    assert math.isnan(Tensor(SCORES).cross_entropy(Tensor(LABELS + 1000)).item())


def test_a_large_matmul_in_every_layout(cluster):
    a, b = floats(130, 67), floats(67, 200)
    x, y, xt, yt = (Tensor(np.ascontiguousarray(array)) for array in (a, b, a.T, b.T))
    got = [x @ y, x @ yt.T, xt.T @ y, xt.T @ yt.T]
    Tensor.realize(*got)
    for product in got:
        assert_same(product, a @ b, atol=1e-4)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x @ x,
        lambda x: x @ x[0, 0],
        lambda x: Tensor.einsum("ij,jk", x, x),
        lambda x: Tensor.einsum("ijk->i", x),
        lambda x: x[None, None].conv2d(Tensor.ones(1, 2, 1, 1)),
        lambda x: x[None, None].conv2d(Tensor.ones(1, 1, 3, 3)),
        lambda x: x.cross_entropy(Tensor([0, 1, 2])),
        lambda x: x.mse_loss(x[0]),
        lambda x: x.binary_crossentropy(x[0]),
        lambda x: x.binary_crossentropy_logits(x[0]),
        lambda x: x.max_unpool2d(x[0].int()),
        lambda x: x.max_unpool2d(x.int(), output_size=(4, 8)),
        lambda x: x.interpolate((4,), "cubic"),
    ],
)
def test_a_mistake_raises_at_its_line(cluster, mistake):
    with pytest.raises(ValueError):
        mistake(Tensor.ones(2, 3))


@pytest.mark.parametrize("labels", [np.array([True, False]), np.int32([1, 0]), np.float64([1, 0])])
def test_binary_crossentropy_takes_an_array_of_any_type_as_its_target(cluster, labels):
    expected = -(np.log(0.25) + np.log(0.5)) / 2
    loss = Tensor([0.25, 0.5]).binary_crossentropy(labels)
    assert_same(loss, np.array(expected, np.float64 if labels.dtype == np.float64 else np.float32))
