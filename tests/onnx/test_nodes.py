"""The node tests that the onnx package ships. Each passes at its own tolerance, or is refused."""

import re
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner
from support.onnx_models import floats

import tgd
from tgd.onnx import backend
from tgd.onnx.operators import ARITHMETIC, OPERATORS, Where
from tgd.onnx.operators.__main__ import table

pytestmark = pytest.mark.usefixtures("cluster")

DOCS = Path(__file__).parents[2] / "docs"
MOVING = {"Concat", "Expand", "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind="node")


def arrays(values):
    return [onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value for value in values]


def assert_passes(case, outputs, expected):
    try:
        Runner.assert_similar_outputs(arrays(expected), outputs, case.rtol, case.atol)
    except AssertionError as error:
        error.add_note(case.name)
        raise


def check_as_one_graph(cases, as_constants=False):
    """One program for all of their kernels builds several times as fast as a program for each."""

    def outputs(case):
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        inputs = dict(zip((port.name for port in model.graph.input), map(np.asarray, arrays(case.data_sets[0][0]))))
        if as_constants:
            model.graph.initializer.extend(map(onnx.numpy_helper.from_array, inputs.values(), inputs))
        return list(tgd.onnx.load(model)({} if as_constants else inputs).values())

    for case, tensors in zip(cases, tgd.jit(lambda: list(map(outputs, cases)))(), strict=True):
        assert_passes(case, [tensor.numpy() for tensor in tensors], case.data_sets[0][1])


def by_operator(cases):
    found = {}
    for case in cases:
        if len(case.model.graph.node) == 1 and backend.is_compatible(case.model):
            found.setdefault(case.model.graph.node[0].op_type, []).append(case)
    return found


def test_one_case_of_each_operator(cases):
    picked = by_operator(cases)
    assert {name for name in OPERATORS.keys() - picked.keys() if "Sequence" not in name} == {"Scan"}
    check_as_one_graph([first for first, *_ in picked.values()])


def test_shape_arithmetic_on_the_client(cases):
    """Where all of its inputs are small constants, such an operator runs there."""
    picked = by_operator(cases)
    small = [
        case
        for name in sorted(ARITHMETIC | MOVING)
        for case in picked[name]
        if all(np.size(array) <= 64 for array in arrays([*case.data_sets[0][0], *case.data_sets[0][1]]))
    ]
    assert len(small) > 300
    check_as_one_graph(small, as_constants=True)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_all_pass_or_are_refused(cases):
    counts, wrong = Counter(), []
    for case in cases:
        try:
            for inputs, expected in case.data_sets:
                assert_passes(case, backend.run_model(case.model, arrays(inputs)), expected)
        except tgd.FormatError as error:
            assert re.search("does not support|cannot run", str(error))
            counts["refused"] += 1
        except Exception as error:
            wrong.append(f"{case.name}: {error}")
        else:
            operator = OPERATORS.get(case.model.graph.node[-1].op_type)
            counts["by a client's operator" if operator and operator.where is Where.CLIENT else "by others"] += 1
    passed = counts.total() - counts["refused"]
    print(f"\n{passed} of {len(cases)} node tests pass; {dict(counts)}; {len(wrong)} wrong")
    assert not wrong
    assert passed >= 1000
    assert f"{passed:,} of the {len(cases):,}" in (DOCS / "onnx.md").read_text()


def test_the_table_of_operators_is_up_to_date():
    assert (DOCS / "operators.md").read_text() == "\n".join(table()) + "\n"


def test_the_backend_has_the_standard_interface(cases):
    assert backend.supports_device("CPU") and not backend.supports_device("CUDA")
    x = floats(3, 4)
    results = backend.run_node(onnx.helper.make_node("Sub", ["x", "y"], ["z"]), [x, 3 * x], opset_version=13)
    np.testing.assert_allclose(results["z"], -2 * x, rtol=1e-6)
    [case] = (case for case in cases if case.name == "test_neg_example")
    prepared, x = backend.prepare(case.model), floats(2)
    for inputs in (x, [x], {"x": x}):
        np.testing.assert_array_equal(prepared.run(inputs)[0], -x)
    with pytest.raises(ValueError, match="takes 1 inputs"):
        prepared.run([x, x])
    with pytest.raises(ValueError, match="TPU"):
        backend.prepare(case.model, "TPU")
