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


def check(case, as_constants=False):
    for inputs, expected in case.data_sets:
        model, inputs = onnx.ModelProto.FromString(case.model.SerializeToString()), arrays(inputs)
        if as_constants:
            for port in model.graph.input:
                model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(inputs.pop(0)), port.name))
        try:
            Runner.assert_similar_outputs(arrays(expected), backend.run_model(model, inputs), case.rtol, case.atol)
        except Exception as error:
            error.add_note(case.name)
            raise


def by_operator(cases):
    found = {}
    for case in cases:
        if len(case.model.graph.node) == 1 and backend.is_compatible(case.model):
            found.setdefault(case.model.graph.node[0].op_type, []).append(case)
    return found


def test_one_case_of_each_operator(cases):
    picked = by_operator(cases)
    assert {name for name in OPERATORS.keys() - picked.keys() if "Sequence" not in name} == {"Scan"}
    for first, *_ in picked.values():
        check(first)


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
    for case in small:
        check(case, as_constants=True)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_all_pass_or_are_refused(cases):
    counts, wrong = Counter(), []
    for case in cases:
        try:
            check(case)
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
