"""Whatever tgd cannot write, it names, and what was there stays."""

import contextlib
import os
import re
import resource

import numpy as np
import pytest

import tgd
from tgd import Tensor
from tgd.cli.admission import add
from tgd.cli.run import _write as write_output
from tgd.runtime.keys.invitations import Invitations


@contextlib.contextmanager
def full_disk():
    """A limit on the size of files fails a write in the same way, and takes no root."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def trace(path):
    with tgd.profile(path, summary=False):
        pass


WRITERS = {
    "state.safetensors": lambda path: tgd.save({"x": Tensor([1])}, path),
    "trace.json": trace,
    "output.npy": lambda path: write_output(path, np.zeros(1 << 16)),
    "aliases/gpu.json": lambda path: add("gpu", "gpu1"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_full_disk_is_named_and_leaves_the_old_file(cluster, tmp_path, monkeypatch, name):
    monkeypatch.setenv("TGD_HOME", str(tmp_path))
    WRITERS[name](path := tmp_path / name)
    before = path.read_bytes()
    with pytest.raises(OSError, match=re.escape(str(path))), full_disk():
        WRITERS[name](path)
    assert (path.read_bytes(), os.listdir(path.parent)) == (before, [path.name])


def test_a_key_or_a_recording_that_does_not_fit_is_named(tmp_path):
    with pytest.raises(OSError, match=r"host-key\.json"), full_disk():
        Invitations(tmp_path).invite("ada")
    with pytest.raises(OSError, match=r"rewrites\.json"), full_disk(), tgd.record_rewrites(tmp_path / "rewrites.json"):
        pass


def test_a_file_in_the_place_of_a_folder_is_named(tmp_path):
    (blocker := tmp_path / "invitations").touch()
    with pytest.raises(NotADirectoryError, match=re.escape(f"'{blocker}'")):
        Invitations(tmp_path).invite("ada")
    with pytest.raises(NotADirectoryError, match=r"invitations/state\.safetensors"):
        tgd.save({}, blocker / "state.safetensors")
