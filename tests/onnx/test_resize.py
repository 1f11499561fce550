"""Which element Resize takes where a point falls on one, or between two, against onnxruntime."""

import numpy as np
import pytest
from support.onnx_models import assert_agree, floats, parse, reference

import tgd.onnx

pytestmark = pytest.mark.usefixtures("cluster")

ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
TRANSFORMATIONS = """half_pixel half_pixel_symmetric pytorch_half_pixel tf_half_pixel_for_nn align_corners asymmetric
tf_crop_and_resize"""
# From 42 elements, these have points that float32 and float64 put on different sides. The last keeps the size.
TARGETS = [np.int64([2, 54]), np.int64([2, 57]), np.float32([1, 1 / 3]), np.float32([1, 1.1]), np.float32([1, 1.02])]


@pytest.mark.parametrize("transformation", TRANSFORMATIONS.split())
def test_the_nearest_element_is_onnxruntimes(transformation):
    targets = TARGETS[:-1] if "crop" in transformation else TARGETS  # onnxruntime skips a crop that keeps the shape
    nodes = {
        f"{rounding}{at}": f"""Resize <coordinate_transformation_mode = "{transformation}", nearest_mode = "{rounding}">
            (x, roi, {'"", ' if target.dtype == "int64" else ""} t{at})"""
        for rounding in ROUNDINGS
        for at, target in enumerate(targets)
    }
    outputs, body = ", ".join(f"float[2, ?] {name}" for name in nodes), " ".join(map(" = ".join, nodes.items()))
    constants = {f"t{at}": target for at, target in enumerate(targets)}
    graph = parse(f"g (float[2, 42] x) => ({outputs}) {{ {body} }}", 19, roi=np.float32([0, 0.1, 1, 1.1]), **constants)
    inputs = {"x": floats(2, 42)}
    assert_agree(tgd.onnx.load(graph)(inputs), reference(graph)(inputs), atol=0)


def test_an_empty_batch_is_resized():
    text = 'g (float[0, 3] x) => (float[0, 6] y) { y = Resize <mode = "linear"> (x, "", "", sizes) }'
    assert tgd.onnx.load(parse(text, sizes=np.int64([0, 6])))({"x": floats(0, 3)})["y"].numpy().shape == (0, 6)
