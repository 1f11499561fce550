"""ONNX models written as text or exported by PyTorch, with onnxruntime as the reference."""

import warnings

import numpy as np
import onnx
import onnxruntime
import torch


def parse(text, opset=18, **weights):
    """A model from its graph in ONNX's own syntax, and its initializers."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "other": 1]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


WEIGHT = floats(16, 8)


def layer():
    """y = x @ WEIGHT, with each row scaled by its n."""
    text = """g (float[batch, 16] x, int64[batch] n) => (float[batch, 8] y) {
        a = MatMul (x, w)
        b = Cast <to = 1> (n)
        c = Transpose (a)
        d = Mul (c, b)
        y = Transpose (d)
    }"""
    return parse(text, w=WEIGHT)


def reference(model):
    """A function from a dict of inputs to a dict of outputs."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    return lambda inputs: dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs)))


def assert_agree(results, expected, atol=1e-4):
    assert list(results) == list(expected)
    for name, tensor in results.items():
        np.testing.assert_allclose(tensor.numpy(), expected[name], rtol=0, atol=atol, strict=True, err_msg=name)


class _FirstOutput(torch.nn.Module):
    def __init__(self, model, names, settings):
        super().__init__()
        self.model, self.names, self.settings = model, names, settings

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs)), **self.settings)[0]


def export(path, model, inputs, opset=None, **settings):
    """A transformers model, with any batch size and length. Given an opset, by PyTorch's older exporter."""
    axes = {name: [0] if array.ndim > 2 else [0, 1] for name, array in inputs.items()}
    if opset:
        sizes = {"dynamic_axes": {name: {axis: f"size{axis}" for axis in each} for name, each in axes.items()}}
    else:
        sizes = {"dynamic_shapes": (tuple(dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in axes.values()),)}
    wrapped, tensors = _FirstOutput(model, list(inputs), settings).eval(), tuple(map(torch.tensor, inputs.values()))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            wrapped,
            tensors,
            path,
            input_names=list(inputs),
            opset_version=opset,
            dynamo=not opset,
            verbose=False,
            **sizes,
        )
    return path
