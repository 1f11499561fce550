"""Operators with many attributes, in seeded random combinations, against onnxruntime."""

import random

import numpy as np
import onnx
import pytest
from support.onnx_models import assert_agree, floats, reference

import tgd.onnx

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]


def numbers(rng, count, low, high):
    return [rng.randint(low, high) for _ in range(count)]


def window(rng, rank, can_dilate=True):
    kernel = numbers(rng, rank, 2, 3)
    attributes = {"kernel_shape": kernel, "strides": numbers(rng, rank, 1, 2)}
    if (auto_pad := rng.choice(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])) != "NOTSET":
        return attributes | {"auto_pad": auto_pad}
    return attributes | {"pads": numbers(rng, 2 * rank, 0, 1), "dilations": numbers(rng, rank, 1, 1 + can_dilate)}


def conv(rng, shape):
    attributes = window(rng, len(shape) - 2) | {"group": rng.choice([1, 2, 4])}
    outputs = rng.choice([4, 32])
    return "Conv", [floats(outputs, 4 // attributes["group"], *attributes["kernel_shape"]), floats(outputs)], attributes


def conv_transpose(rng, shape):
    attributes = window(rng, len(shape) - 2) | {"group": rng.choice([1, 2])}
    if "pads" in attributes:
        attributes["output_padding"] = [rng.randrange(stride) for stride in attributes["strides"]]
    return "ConvTranspose", [floats(4, rng.choice([3, 16]), *attributes["kernel_shape"])], attributes


def pool(rng, shape):
    name = rng.choice(["MaxPool", "AveragePool"])
    attributes = window(rng, len(shape) - 2, can_dilate=name == "MaxPool")
    attributes |= {"ceil_mode": rng.randint(0, 1)} if "pads" in attributes else {}
    return name, [], attributes | ({"count_include_pad": rng.randint(0, 1)} if name == "AveragePool" else {})


def resize(rng, shape):
    attributes = {
        "mode": rng.choice(["nearest", "linear", "cubic"] if len(shape) == 4 else ["nearest"]),
        "coordinate_transformation_mode": rng.choice(
            ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
        ),
        "nearest_mode": rng.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
    }
    if rng.random() < 0.5:
        return "Resize", [None, None, np.int64([*shape[:2], *numbers(rng, len(shape) - 2, 2, 20)])], attributes
    return "Resize", [None, np.float32([1, 1, *rng.choices([0.5, 1, 1.5, 2, 4], k=len(shape) - 2)])], attributes


def pad(rng, shape):
    mode, rank = rng.choice(["constant", "reflect", "edge", "wrap"]), len(shape)
    pads = [side for _ in "ab" for side in (0, 0, *numbers(rng, rank - 2, -(mode == "constant"), 3))]
    return "Pad", [np.int64(pads), np.float32(7)], {"mode": mode}


def slices(rng, shape):
    ends = [np.int64(rng.choices([*range(-9, 10), -(2**62), 2**62], k=2)) for _ in "ab"]
    return "Slice", [*ends, np.int64([-1, 1]), np.int64(rng.choices([-2, -1, 1, 3], k=2))], {}


@pytest.mark.parametrize("make", [conv, conv_transpose, pool, resize, pad, slices])
def test_it_agrees_with_onnxruntime(make):
    for rng in map(random.Random, range(40)):
        x = floats(2, 4, *numbers(rng, rng.choice([1, 2, 2, 3]), 5, 9))
        name, constants, attributes = make(rng, x.shape)
        names = ["" if value is None else f"c{at}" for at, value in enumerate(constants)]
        ports = ([onnx.helper.make_tensor_value_info(port, onnx.TensorProto.FLOAT, None)] for port in "xy")
        stored = [onnx.numpy_helper.from_array(np.asarray(value), key) for key, value in zip(names, constants) if key]
        graph = onnx.helper.make_graph(
            [onnx.helper.make_node(name, ["x", *names], ["y"], **attributes)], "g", *ports, stored
        )
        model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 19)], ir_version=10)
        try:
            assert_agree(tgd.onnx.load(model)({"x": x}), reference(model)({"x": x}))
        except AssertionError as error:
            error.add_note(f"{x.shape} {attributes} {[c for c in constants if np.size(c) < 12]}")
            raise
