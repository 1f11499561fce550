"""What is particular to the CPU back end: its choice, its limits, its cache and its threads."""

import os
import re
import shutil
import sys

import numpy as np
import psutil
import pytest
from support.daemons import assert_refused, eventually, family, run_tgd, serving

import tgd
from tgd import Tensor
from tgd.runtime.backends import host

ON_LOOPBACK = "--listen", "127.0.0.1:0", "--insecure"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def exercise(device):
    x = np.arange(1 << 20, dtype=np.int32).reshape(1024, -1)
    np.testing.assert_array_equal((Tensor(x, device) % 7).sum(0).numpy(), (x % 7).sum(0))


@pytest.mark.parametrize(
    ("setting", "given", "chosen"), [("", None, "cpu"), ("opencl", None, "opencl"), ("opencl", "cpu", "cpu")]
)
def test_the_argument_chooses_and_then_the_variable(monkeypatch, setting, given, chosen):
    monkeypatch.setenv("TGD_BACKEND", setting)
    with tgd.local(backend=given) as cluster:
        [device] = cluster.devices
        assert device.backend == chosen
        assert re.search(rf"\b{chosen}\b.*\n", run_tgd("status", "--hosts", device.host, COLUMNS="200").stdout)


def test_an_unknown_back_end_is_refused():
    with pytest.raises(ValueError, match="'metal': choose from auto, cpu, cuda, opencl"):
        tgd.local(backend="metal")
    assert_refused(run_tgd("serve", "--backend", "metal"), "metal")
    assert_refused(run_tgd("serve", TGD_BACKEND="metal"), "metal")


@linux_only
def test_it_needs_no_program_and_no_driver_of_the_system_and_offers_the_cpu_once(tmp_path):
    bare = {"PATH": "", "TGD_BACKEND": "", "TGD_HOME": str(tmp_path), "POCL_DEVICES": "none"}
    with serving(*ON_LOOPBACK, "--devices", "cpu", **bare) as (daemon, address), tgd.connect(address) as cluster:
        [device] = cluster.devices
        exercise(device)
        assert not any("pocl" in each.path for engine in family(daemon.pid) for each in engine.memory_maps())
        with pytest.raises(tgd.CompileError, match=r"(?s)needs PoCL.*pocl-opencl-icd"):
            tgd.RawKernel("__kernel void one(__global int *x) { x[0] = 1; }", "one").launch(1, Tensor([0]))


def test_built_code_is_kept_and_is_made_again_when_damaged(tmp_path):
    def run():
        with serving(TGD_BACKEND="cpu", TGD_HOME=str(tmp_path)) as (_, address), tgd.connect(address) as cluster:
            exercise(cluster.devices[0])
        return {path: path.stat().st_ino for path in tmp_path.glob("cache/built-1/?/*")}

    first = run()
    assert len(first) == 3 and run() == first  # the pool, the self-test and the program
    for path, damage in zip(first, (b"", bytes(5000), next(iter(first)).read_bytes())):
        path.write_bytes(damage)
    again = run()
    assert again.keys() == first.keys() and all(path.stat().st_size not in (0, 5000) for path in again)


def test_a_cache_that_cannot_be_written_is_named(tmp_path):
    (folder := tmp_path / "cache" / "built-1").parent.mkdir()
    folder.write_text("in the way")
    assert_refused(run_tgd("serve", *ON_LOOPBACK, TGD_HOME=str(tmp_path), TGD_BACKEND=""), str(folder), "TGD_HOME")
    folder.unlink()
    with serving(TGD_HOME=str(tmp_path), TGD_BACKEND="cpu") as (_, address), tgd.connect(address) as cluster:
        cluster.synchronize()
        shutil.rmtree(folder)
        folder.write_text("in the way")
        with pytest.raises(tgd.Error, match=f"cannot write to {folder}"):
            exercise(cluster.devices[0])


@linux_only
def test_threads_keep_to_the_affinity_mask_and_sleep_when_idle():
    prefix = "taskset", "-c", str(min(os.sched_getaffinity(0)))
    with serving(prefix=prefix, TGD_BACKEND="cpu") as (daemon, address), tgd.connect(address) as cluster:
        assert cluster.devices[0].info.compute_units == 1
        exercise(cluster.devices[0])

        def states():
            threads = (psutil.Process(thread.id) for engine in family(daemon.pid) for thread in engine.threads())
            return {thread.status() for thread in threads}

        eventually(lambda: states() == {psutil.STATUS_SLEEPING})


GROUPS = {
    "version 2": ("0::/a/b\n", {"a/b/cpu.max": "max 100000", "a/cpu.max": "50000 100000", "a/b/memory.max": "4096\n"}),
    "version 1": (
        "5:cpu,cpuacct:/a\n4:memory:/hidden\n",
        {
            "cpu/a/cpu.cfs_quota_us": "100000",
            "cpu/a/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "4096",
        },
    ),
}


@pytest.mark.parametrize("version", GROUPS)
def test_a_control_group_limits_cores_and_memory(tmp_path, monkeypatch, version):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    assert (host.cores(tmp_path), host.memory(tmp_path)) == (8, psutil.virtual_memory().total)
    groups, limits = GROUPS[version]
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{n}": t for n, t in limits.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (host.cores(tmp_path), host.memory(tmp_path)) == (1, 4096)
