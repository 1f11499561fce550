import json
import os

import numpy as np
import pytest
import safetensors.torch
import torch
from support.reference import assert_same, floats

import tgd
from tgd import Tensor

pytestmark = pytest.mark.usefixtures("cluster")

TENSORS = {
    "matrix": torch.tensor(floats(5, 7)),
    "brain": torch.tensor(floats(3)).bfloat16(),
    "flags": torch.tensor([True, False, True]),
    "scalar": torch.tensor(2**40),
    "empty": torch.zeros(0, 3, dtype=torch.float16),
    'né "quoted"': torch.arange(3 << 20, dtype=torch.int32),
}


@pytest.fixture
def path(tmp_path):
    safetensors.torch.save_file(TENSORS, tmp_path / "t.safetensors", {"format": "pt"})
    return tmp_path / "t.safetensors"


def test_files_go_both_ways_with_the_safetensors_library(path):
    loaded = tgd.load(path)
    tgd.save(loaded, path)  # over the very file that they are still in
    for name, expected in TENSORS.items():
        assert_same(loaded[name], expected, atol=0)
    saved = safetensors.torch.load_file(path)
    assert saved.keys() == TENSORS.keys()
    assert all(saved[name].dtype == tensor.dtype and saved[name].equal(tensor) for name, tensor in TENSORS.items())


def test_a_tensor_stays_in_its_file_and_goes_straight_to_its_device(cluster, hosts, path):
    before = cluster.stats()
    matrix = tgd.load(path)["matrix"].to(hosts[2])
    assert cluster.stats()["bytes_sent"] == before["bytes_sent"]
    assert_same(matrix * 2, TENSORS["matrix"] * 2)
    assert cluster.stats()["peer_bytes"] == before["peer_bytes"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-5],
        lambda data: b"",
        lambda data: b"\xff" * 8 + data[8:],
        lambda data: data.replace(b"[5,7]", b"[5,8]"),
    ],
)
def test_a_damaged_file_is_named(path, damage):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(tgd.FormatError, match=path.name):
        tgd.load(path)


def test_a_file_that_changes_under_its_tensors_is_noticed(path):
    loaded = tgd.load(path)
    os.truncate(path, 1000)
    with pytest.raises(tgd.FormatError, match="changed"):
        loaded["matrix"].numpy()


@pytest.mark.parametrize("shard", ["../t.safetensors", "absent.safetensors"])
def test_an_index_cannot_name_what_is_not_beside_it(path, shard):
    index = path.parent / "inner" / "model.safetensors.index.json"
    index.parent.mkdir()
    index.write_text(json.dumps({"weight_map": {"matrix": shard}}))
    with pytest.raises(tgd.FormatError, match=index.name):
        tgd.load(index)


def test_a_save_that_fails_leaves_the_old_file(cluster, path):
    before, device = path.read_bytes(), cluster.devices[0]
    spoiled = Tensor.from_buffer(device.alloc(device.memory_total + 1), (4,), np.float32)
    with pytest.raises(tgd.OutOfMemory):
        tgd.save({"fine": Tensor([1.0]), "spoiled": spoiled}, path)
    assert path.read_bytes() == before
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pytorch_checkpoint_is_named_wherever_a_file_is_taken(tmp_path, is_zip):
    torch.save({"w": torch.ones(2)}, path := tmp_path / "model.pt", _use_new_zipfile_serialization=is_zip)
    for load in (tgd.load, tgd.onnx.load):
        with pytest.raises(tgd.FormatError, match=r"model\.pt is a PyTorch pickle.*safetensors"):
            load(path)
