"""Models, files and inputs that are wrong."""

import random

import numpy as np
import pytest
from support.onnx_models import WEIGHT, floats, layer, parse

import tgd.onnx
from tgd import FormatError, Tensor

pytestmark = pytest.mark.usefixtures("cluster")


def test_all_that_is_missing_is_listed_at_once():
    graph = parse(
        """g (float[2, 2] x, bool c, string s) => (float y) {
            a = Det (x)
            b = other.Magic (a)
            d = If (c) <then_branch = t () => (float e) { e = RandomNormalLike (b) },
                        else_branch = f () => (float g) { g = Det (x) }>
            h, i = MaxPool <kernel_shape = [1]> (d)
            j = Cast <to = 17> (h)
            y = Resize <mode = "area"> (j)
        }""",
        opset=19,
    )
    with pytest.raises(FormatError) as refusal:
        tgd.onnx.load(graph)
    assert str(refusal.value).partition(": ")[2].split(", ") == [
        "Cast to the type float8e4m3fn",
        "Det",
        "MaxPool with more than one output",
        "RandomNormalLike",
        "Resize with mode=area",
        "other.Magic",
        "the type string",
    ]


@pytest.mark.parametrize(("opset", "words"), [(9, "Softmax at opset 9.*version_converter"), (99, "opset 99.* 11 to")])
def test_an_opset_out_of_range_is_named(opset, words):
    with pytest.raises(FormatError, match=words):
        tgd.onnx.load(parse("g (float[2] x) => (float[2] y) { y = Softmax (x) }", opset))


def test_a_wrong_input_gets_the_expected_one():
    model, x, n = tgd.onnx.load(layer()), floats(2, 16), np.int64([1, 2])
    for inputs, error, words in [
        ({"X": x, "n": n}, ValueError, r"no input 'X'; it takes x: float32\[batch, 16\], n: int64\[batch\]"),
        ({"x": x}, ValueError, r"'n' is missing.*n: int64\[batch\]"),
        ({"x": x.T, "n": n}, ValueError, r"'x' has to be float32\[batch, 16\], not float32\[16, 2\]"),
        ({"x": Tensor(x[0]), "n": n}, ValueError, r"not float32\[16\]"),
        ({"x": x.astype("float64"), "n": n}, TypeError, r"float32\[batch, 16\], not float64"),
        ({"x": x, "n": [0.5, 1]}, TypeError, r"int64\[batch\], not float32"),
        ({"x": x, "n": [1, 2, 3]}, ValueError, "batch is 2 in 'x' and 3 in 'n'.*Mul 'd'"),
        ({"x": x, "n": [[1], 2]}, ValueError, r"'n' has to be int64\[batch\]"),
        ({"x": x, "n": [2**63]}, ValueError, r"'n' has to be int64\[batch\]"),
        (x, TypeError, "a dict of inputs"),
    ]:
        with pytest.raises(error, match=words):
            model(inputs)
    result = model({"n": [1, 2], "x": np.asfortranarray(x).astype(">f4")})["y"]
    np.testing.assert_allclose(result.numpy(), x @ WEIGHT * n[:, None], atol=1e-5)
    assert model({"x": x[:0], "n": []})["y"].shape == (0, 8)


def test_an_endless_loop_ends():
    text = """g () => (float y) { x = Constant <value_float = 1.0> ()
        y = Loop ("", "", x) <body = b (int64 i, bool c, float a) => (bool c, float a) {}> }"""
    with pytest.raises(FormatError, match="Loop 'y' for more than 10000 turns"):
        tgd.onnx.load(parse(text))({})


def test_a_damaged_file_is_named(tmp_path):
    path, whole = tmp_path / "broken.onnx", layer().SerializeToString()
    short, loose, bare = layer(), layer(), layer()
    short.graph.initializer[0].raw_data = bytes(100)
    loose.graph.node[0].input[0] = "nothing"
    del bare.graph.node[1].attribute[:]
    for data in (b"", b"version https://git-lfs", whole[:200], *(m.SerializeToString() for m in (short, loose, bare))):
        path.write_bytes(data)
        with pytest.raises(FormatError, match=r"broken\.onnx is damaged"):
            tgd.onnx.load(path)


def test_no_changed_byte_gets_an_error_of_another_kind(tmp_path):
    path, whole, rng = tmp_path / "changed.onnx", layer().SerializeToString(), random.Random(0)
    structure = [at for at in range(len(whole)) if not 0 <= at - whole.index(WEIGHT.tobytes()) < WEIGHT.nbytes]
    refused = 0
    for at in structure * 4:
        path.write_bytes(whole[:at] + rng.randbytes(1) + whole[at + 1 :])
        try:
            tgd.onnx.load(path)
        except FormatError as error:
            assert "changed.onnx" in str(error)
            refused += 1
    assert refused > 2 * len(structure)


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ({"location": "../secret"}, r"'\.\./secret', which is outside"),
        ({"location": "{folder}/secret"}, "secret', which is outside"),
        ({"location": "link"}, "'link', which is outside"),
        ({"location": "absent"}, "'absent', which is missing"),
        ({"location": "data", "offset": "4"}, "'data', which is cut short"),
        ({"location": "data", "offset": "-1"}, "damaged"),
        ({"location": "data", "length": "8"}, "damaged"),
    ],
)
def test_external_data_has_to_be_whole_and_in_the_models_folder(tmp_path, entries, words):
    (folder := tmp_path / "model").mkdir()
    for path in (tmp_path / "secret", folder / "data"):
        WEIGHT.tofile(path)
    (folder / "link").symlink_to(tmp_path / "secret")
    model = layer()
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=value.format(folder=tmp_path))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(FormatError, match=rf"model\.onnx .*{words}"):
        tgd.onnx.load(folder / "model.onnx")
    with pytest.raises(FormatError, match="load it by its path"):
        tgd.onnx.load(model)
