"""Small graphs against onnxruntime: what is captured, what is precomputed, and where it all runs."""

import gc
import os

import numpy as np
import onnx
import pytest
import torch
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store
from support.daemons import serving
from support.onnx_models import assert_agree, floats, parse, reference

import tgd.onnx
from tgd import Tensor

pytestmark = pytest.mark.usefixtures("cluster")

# As an exporter writes a layer: the weight is transposed in the graph, and the new shape is worked out from the old.
LAYERS = parse(
    """layers (float[batch, length, 32] x) => (float[batch, length, 2, 16] y) {
        first = Transpose (w0)
        second = Mul (w1, gain)
        a = MatMul (x, first)
        b = Relu (a)
        c = MatMul (b, second)
        d = MatMul (c, w2)
        sizes = Shape <end = 2> (d)
        two = Constant <value_ints = [2]> ()
        width = Shape <start = -1> (d)
        half = Div (width, two)
        shape = Concat <axis = 0> (sizes, two, half)
        y = Reshape (d, shape)
    }""",
    **{f"w{number}": floats(32, 32, seed=number) / 4 for number in range(3)},
    gain=floats(32),
)


def spent(cluster, work):
    before = cluster.stats()
    work()
    return {key: value - before[key] for key, value in cluster.stats().items()}


def test_a_call_is_one_replay_of_the_work_that_depends_on_the_inputs(cluster):
    model, expected = tgd.onnx.load(LAYERS), reference(LAYERS)
    assert repr(model.inputs) == "{'x': float32[batch, length, 32]}"
    for shape in [(1, 5), (3, 2), (0, 2)]:
        inputs = {"x": floats(*shape, 32)}
        assert_agree(model(inputs), expected(inputs))
    inputs = {"x": floats(3, 2, 32, seed=1)}
    costs = spent(cluster, lambda: assert_agree(model(inputs), expected(inputs)))
    assert (costs["kernels"], costs["compiles"], costs["messages_sent"]) == (3, 0, 1)


def test_weights_are_held_once_for_all_shapes_and_go_with_the_model(cluster):
    gc.collect()
    before = cluster.stats()["memory_used"]
    model = tgd.onnx.load(LAYERS)
    for shape in [(1, 5), (3, 2)]:
        model({"x": floats(*shape, 32)})
        assert cluster.stats()["memory_used"] - before == 3 * 32 * 32 * 4
    del model
    assert cluster.stats()["memory_used"] == before


def test_a_model_can_be_a_part_of_a_jitted_function(hosts):
    model, x = tgd.onnx.load(LAYERS), floats(3, 2, 32)
    assert_agree(tgd.jit(lambda x: model({"x": -x}))(Tensor(x, hosts[1])), reference(LAYERS)({"x": -x}))


def test_a_batch_is_shared_out_and_only_its_rows_move(cluster, hosts):
    model, expected = tgd.onnx.load(LAYERS, hosts), reference(LAYERS)
    assert model.split == "batch"
    for batch in (1, 2, 3):
        inputs = {"x": floats(batch, 5, 32)}
        assert_agree(model(inputs), expected(inputs))
    costs = spent(cluster, lambda: model(inputs))
    assert (costs["kernels"], costs["peer_bytes"], costs["messages_sent"]) == (9, 2 * inputs["x"][0].nbytes, 3)


def test_rows_that_interact_are_right_on_several_devices(hosts):
    graph = parse("g (float[n, 4] x, float[4] y) => (float[n, 4] z) { a = Softmax <axis = 0> (x) z = Add (a, y) }")
    inputs = {"x": floats(4, 4), "y": floats(4)}
    assert_agree(tgd.onnx.load(graph, hosts[:2], split="batch")(inputs), reference(graph)(inputs))


def test_a_pipeline_gives_each_device_its_own_weights(cluster, hosts):
    gc.collect()
    free, inputs = [device.memory_free for device in hosts], {"x": floats(1, 5, 32)}
    model = tgd.onnx.load(LAYERS, hosts, split="pipeline")
    assert_agree(model(inputs), reference(LAYERS)(inputs))
    assert [before - device.memory_free for before, device in zip(free, hosts)] == [32 * 32 * 4] * 3
    assert model(inputs)["y"].device is hosts[2]
    assert spent(cluster, lambda: model(inputs))["peer_bytes"] == 2 * inputs["x"].nbytes


def test_a_model_too_large_for_one_device_is_cut_by_memory():
    steps = " ".join(f"x{number + 1} = MatMul (x{number}, w{number})" for number in range(12))
    weights = {f"w{number}": floats(1024, 1024, seed=number) / 32 for number in range(12)}
    graph = parse(f"g (float[n, 1024] x0) => (float[n, 1024] x12) {{ {steps} }}", **weights)
    limited = ("--listen", "127.0.0.1:0", "--insecure", "--cpu-devices", "1", "--memory-limit")
    with serving(*limited, "44M") as (_, a), serving(*limited, "22M") as (_, b), tgd.connect(a, b) as two:
        for devices, split in [(two.devices[0], None), (two.devices, "batch")]:
            with pytest.raises(tgd.OutOfMemory, match=r"48\.0 MiB of the weights.*pipeline"):
                tgd.onnx.load(graph, devices, split=split)
        model, inputs = tgd.onnx.load(graph, two.devices), {"x0": floats(2, 1024)}
        assert model.split == "pipeline"
        assert_agree(model(inputs), reference(graph)(inputs))
        assert [(device.memory_total - device.memory_free) >> 22 for device in two.devices] == [8, 4]


def test_an_input_that_sets_a_shape_is_read_on_the_client(cluster):
    graph = parse(
        """g (float[12] x, int64[1] rows, bool negate) => (float[?, ?] y) {
            rest = Constant <value_ints = [-1]> ()
            shape = Concat <axis = 0> (rows, rest)
            table = Reshape (x, shape)
            y = If (negate) <
                then_branch = yes () => (float[?, ?] a) { a = Neg (table) },
                else_branch = no () => (float[?, ?] b) { b = Abs (table) }
            >
        }"""
    )
    model, expected = tgd.onnx.load(graph), reference(graph)
    for rows, negate in [(3, True), (4, True), (3, False), (3, True)]:
        inputs = {"x": floats(12, seed=rows), "rows": np.array([rows]), "negate": np.array(negate)}
        assert_agree(model(inputs), expected(inputs))
    assert spent(cluster, lambda: model(inputs)["y"].numpy())["messages_sent"] == 1


def test_a_shape_may_depend_on_data():
    graph = parse(
        """g (float[5, 6] x) => (float[n] y) {
            kept = Relu (x)
            found = NonZero (kept)
            places = Transpose (found)
            y = GatherND (x, places)
        }"""
    )
    model, expected = tgd.onnx.load(graph), reference(graph)
    for x in (floats(5, 6), floats(5, 6, seed=1), -abs(floats(5, 6))):
        assert_agree(model({"x": x}), expected({"x": x}))
    with pytest.raises(tgd.CaptureError, match="depends on its data"):
        tgd.jit(model)({"x": Tensor(x)})


def test_a_shape_that_a_device_works_out_from_constants_costs_no_later_wait(cluster):
    """This is how PyTorch once exported `arange`."""
    graph = parse(
        """g (int64[n] x) => (int64[1, n] y) {
            size = Shape (x)
            ones = ConstantOfShape <value = int64[1] {1}> (size)
            positions = NonZero (ones)
            y = Add (x, positions)
        }"""
    )
    model, inputs = tgd.onnx.load(graph), {"x": np.arange(100)}
    assert_agree(model(inputs), reference(graph)(inputs))
    costs = spent(cluster, lambda: model(inputs)["y"].numpy())
    assert (costs["kernels"], costs["messages_sent"]) == (1, 1)


FORMS = {
    "a folded batch norm": parse(
        """g (float[2, 3, 6, 6] x) => (float[2, 16, 3, 3] y) {
            a = Conv <auto_pad = "SAME_LOWER", strides = [2, 2]> (x, w)
            y = BatchNormalization (a, gain, bias, mean, variance)
        }""",
        w=floats(16, 3, 3, 3),
        **{name: abs(floats(16, seed=seed)) for seed, name in enumerate(["gain", "bias", "mean", "variance"])},
    ),
    "the forms of opset 11": parse(
        """g (float[2, 3, 4] x) => (float[?, ?, ?, ?, ?] y, int64[1, 3, 1] z) {
            a = Softmax (x)
            b = ReduceSum <axes = [0]> (a)
            c, d = Split <axis = 1, split = [2, 1]> (b)
            y = Unsqueeze <axes = [-1, 0]> (c)
            sizes = Shape (x)
            z = Unsqueeze <axes = [2, 0]> (sizes)
        }""",
        opset=11,
    ),
    "a function of the model's": parse(
        """g (float[4] x) => (float[4] y) { y = other.Twice <slope = 0.5> (x) }
        <domain: "other", opset_import: ["": 18]>
        Twice <slope> (a) => (c) { b = LeakyRelu <alpha: float = @slope> (a) c = Add (b, b) }"""
    ),
    "sequences, a loop and a scan": parse(
        """g (float[3, 4] x) => (float[?, 4] y, float[4] total, float[4, 3] sums) {
            rows = SplitToSequence <keepdims = 0> (x)
            count = SequenceLength (rows)
            none = SequenceEmpty ()
            zero = Constant <value_int = 0> ()
            reversed = Loop (count, "", none) <body = turn (int64 at, bool go, seq(float[4]) done)
                => (bool more, seq(float[4]) longer) {
                row = SequenceAt (rows, at)
                longer = SequenceInsert (done, row, zero)
                more = Identity (go)
            }>
            fewer = SequenceErase (reversed)
            y = ConcatFromSequence <axis = 0, new_axis = 1> (fewer)
            pair = SequenceConstruct (x, x)
            again = SequenceAt (pair, zero)
            start = SequenceAt (rows, zero)
            total, sums = Scan (start, again) <num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [1],
                body = step (float[4] old, float[4] new) => (float[4] sum, float[4] out) {
                sum = Add (old, new)
                out = Neg (sum)
            }>
        }"""
    ),
    "a loop of no turns": parse(
        """g (float[0, 4] x, float[3] s) => (float[3] t, float[?, 4] rows, int64[?] counts, float[?, ?] y,
            float[?, ?, ?] z) {
            none = Constant <value_int = 0> ()
            two = Constant <value_int = 2> ()
            no = Constant <value = bool {0}> ()
            t, rows, counts = Loop (none, "", s) <body = b (int64 at, bool go, float[3] old)
                => (bool more, float[3] new, float[4] row, int64 count) {
                row = Gather (x, at)
                new = Neg (old)
                count = Identity (at)
                more = Identity (go)
            }>
            y = Loop (two, no) <body = c (int64 at, bool go) => (bool more, float[n] row) {
                row = Gather (x, at)
                more = Identity (go)
            }>
            nothing = SequenceEmpty ()
            z = Loop (none, "") <body = d (int64 at, bool go) => (bool more, float[2, m] part) {
                part = SequenceAt (nothing, at)
                more = Identity (go)
            }>
        }"""
    ),
    "an LSTM over sequences that differ in length": parse(
        """g (float[3, 2, 4] x) => (float[3, 2, 2, 5] y, float[2, 2, 5] h, float[2, 2, 5] c) {
            y, h, c = LSTM <direction = "bidirectional", hidden_size = 5> (x, w, r, "", lengths)
        }""",
        w=floats(2, 20, 4),
        r=floats(2, 20, 5),
        lengths=np.int32([3, 2]),
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_that_the_node_tests_lack(form):
    model = tgd.onnx.load(FORMS[form])
    inputs = {name: floats(*port.shape) for name, port in model.inputs.items()}
    assert_agree(model(inputs), reference(FORMS[form])(inputs))


def test_a_scan_of_no_turns_gives_empty_outputs_of_the_shapes_that_a_turn_would():
    graph = parse(
        """g (float[n] start, float[n, ?] x, float[?, 1, 4] steps)
            => (float[n] total, int64[n, ?] sums, float[?, 1, 1, 5] y) {
            total, sums = Scan (start, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [-1],
                body = step (float[n] old, float[n] new) => (sum, out) {
                sum = Add (old, new)
                out = Cast <to = 7> (sum)
            }>
            y = RNN <hidden_size = 5> (steps, w, r)
        }""",
        w=floats(1, 5, 4),
        r=floats(1, 5, 5),
    )
    results = tgd.onnx.load(graph)({"start": floats(3), "x": floats(3, 0), "steps": floats(0, 1, 4)})
    assert_agree(results, {"total": floats(3), "sums": np.empty((3, 0), np.int64), "y": floats(0, 1, 1, 5)})


@pytest.mark.parametrize("split", [None, "batch", "pipeline"])
def test_a_gradient_passes_through_a_model_to_its_inputs(hosts, split):
    model, array = tgd.onnx.load(LAYERS, hosts[:2] if split else hosts[0], split=split), floats(2, 3, 32)
    w0, w1, w2, gain = (torch.tensor(onnx.numpy_helper.to_array(w)) for w in LAYERS.graph.initializer)
    theirs = torch.tensor(array, requires_grad=True)
    ((((theirs * 2) @ w0.T).relu() @ (w1 * gain) @ w2).square().sum() + theirs.sum()).backward()

    def step(x):
        loss = model({"x": x * 2})["y"].to(x.device).square().sum() + x.sum()
        return loss.realize().gradient(x)[0]

    for run in (step,) if split else (step, tgd.jit(step)):
        np.testing.assert_allclose(run(Tensor(array, requires_grad=True)).numpy(), theirs.grad, rtol=1e-4, atol=1e-3)


def test_an_operator_that_no_gradient_passes_through_is_named():
    graph = parse("g (float[3] x) => (float[?] y, float[3] z) { y = Unique (x) z = Mul (x, x) }")
    model, x = tgd.onnx.load(graph), Tensor([1.0, 2.0, 1.0], requires_grad=True)
    model({"x": x})["z"].sum().backward()
    assert x.grad.tolist() == [2, 4, 2]
    with pytest.raises(TypeError, match="no gradient passes through Unique 'y'"):
        model({"x": x})["y"].sum().backward()


def test_an_input_with_a_default_may_be_left_out():
    model = tgd.onnx.load(parse("g (float[2] x, float[2] w) => (float[2] y) { y = Mul (x, w) }", w=np.float32([2, 3])))
    assert list(model.inputs) == ["x"]
    assert model({"x": [1, 2]})["y"].tolist() == [2, 6]
    assert model({"x": [1, 2], "w": [5, 5]})["y"].tolist() == [5, 10]


def test_external_data_is_read_also_through_the_links_of_a_hub_cache(tmp_path):
    blobs, snapshot, inputs = tmp_path / "blobs", tmp_path / "snapshot", {"x": floats(1, 5, 32)}
    blobs.mkdir(), snapshot.mkdir()
    copy = onnx.ModelProto.FromString(LAYERS.SerializeToString())
    onnx.save(copy, blobs / "model.onnx", save_as_external_data=True, location="data", size_threshold=0)
    assert_agree(tgd.onnx.load(blobs / "model.onnx")(inputs), reference(LAYERS)(inputs))
    for name in ("model.onnx", "data"):
        (snapshot / name).symlink_to((blobs / name).rename(blobs / f"hash of {name}"))
    assert_agree(tgd.onnx.load(snapshot / "model.onnx")(inputs), reference(LAYERS)(inputs))


@pytest.mark.parametrize("shared", [["model.onnx"], ["data"], ["model.onnx", "data"]], ids="+".join)
def test_a_model_or_its_data_may_be_among_the_blobs_that_a_hub_cache_shares(tmp_path, shared):
    repository, inputs = tmp_path / "models--owner--name", {"x": floats(1, 5, 32)}
    folder = repository / "snapshots" / "revision" / "onnx"
    folder.mkdir(parents=True), (repository / "blobs").mkdir()
    copy = onnx.ModelProto.FromString(LAYERS.SerializeToString())
    onnx.save(copy, folder / "model.onnx", save_as_external_data=True, location="data", size_threshold=0)
    for name, digest in (("model.onnx", "a" * 64), ("data", "b" * 64)):
        blob = (folder / name).rename(repository / "blobs" / digest)
        (folder / name).symlink_to(os.path.relpath(blob, folder))
        if name in shared:
            size = blob.stat().st_size
            publish_blob_to_shared_store(blob_path=str(blob), xet_hash=digest, cache_dir=tmp_path, expected_size=size)
            assert blob.is_symlink()
    assert_agree(tgd.onnx.load(folder / "model.onnx")(inputs), reference(LAYERS)(inputs))
    (tmp_path / "token").write_bytes((folder / "data").read_bytes())
    (folder / "data").unlink(), (folder / "data").symlink_to(tmp_path / "token")
    with pytest.raises(tgd.FormatError, match="outside the model's folder"):
        tgd.onnx.load(folder / "model.onnx")
