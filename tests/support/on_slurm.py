"""The checks of the manual's Slurm recipe, which tests/test_launchers.py runs in namespaces of their own.

Each node has its own network namespace and host name, and all share one home folder. Every process ends with this one.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support.daemons import eventually
from support.manual import examples

NODES, CORES = [f"node{number}" for number in range(1, 5)], len(os.sched_getaffinity(0))
ADDRESSES = {name: f"10.98.0.{number}" for number, name in enumerate(["head", *NODES], 1)}
[RECIPE] = [example.code for example in examples("docs/operations.md") if "#SBATCH" in example.code]
# There are no GPUs in truth, so two other devices stand for them, and the daemons offer the CPU.
GPUS = "Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n"
CONFIG = """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/head.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
MpiDefault=none
MailProg=/bin/true
MessageTimeout=60
GresTypes=gpu
NodeName=node[1-4] CPUs={cores} Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
"""
TRAIN = """
import json, os, sys, numpy as np, psutil, tgd
from tgd import Tensor
devices = tgd.Cluster.of(Tensor(0).device).devices
x = np.arange(80, dtype=np.float32).reshape(40, 2)
w = Tensor([1.0, -2.0]).shard(devices).requires_grad_()
(Tensor(x).shard(devices, 0) @ w).square().sum().backward()
np.testing.assert_allclose(w.grad.numpy(), 2 * x.T @ (x @ [1, -2]))
daemons = [p for p in psutil.process_iter() if "serve" in p.cmdline() and "srun" not in p.name()]
json.dump({
    "hosts": [device.host for device in devices],
    "cores": [len(daemon.cpu_affinity()) for daemon in daemons],
    "gpus": [daemon.environ().get("CUDA_VISIBLE_DEVICES") for daemon in daemons],
}, open("report.json", "w"))
sys.exit(int(os.environ["STATUS"]))
"""


def run(*command):
    return subprocess.check_output(command, text=True)


def ip(command):
    run("ip", *command.split())


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    hosts = {"localhost": "127.0.0.1"} | ADDRESSES
    (folder / "hosts").write_text("".join(f"{address} {name}\n" for name, address in hosts.items()))
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, cores=CORES))
    (folder / "gres.conf").write_text(GPUS)
    (key := folder / "munge.key").write_bytes(os.urandom(128))
    key.chmod(0o600)
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    run("mount", "--bind", folder / "hosts", "/etc/hosts")
    run("mount", "-t", "tmpfs", "tmpfs", "/run")  # where `ip netns` keeps its names
    run("hostname", "head")
    ip("link set lo up")
    ip("link add name lan up type bridge")
    ip(f"address add {ADDRESSES['head']}/24 dev lan")
    files = [f"--{name}={folder}/munge.{name}" for name in ("pid-file", "seed-file", "log-file", "socket")]
    run("munged", "--force", f"--key-file={key}", *files)
    servers = [subprocess.Popen(["slurmctld", "-D"])]
    for node in NODES:
        ip(f"netns add {node}")
        ip(f"link add name {node} up master lan type veth peer name eth0 netns {node}")
        for command in (f"address add {ADDRESSES[node]}/24 dev eth0", "link set eth0 up", "link set lo up"):
            ip(f"-n {node} {command}")
        inside = "nsenter", f"--net=/run/netns/{node}", "unshare", "--uts"
        servers.append(subprocess.Popen([*inside, "sh", "-c", f"hostname {node} && exec slurmd -D"]))
    eventually(lambda: run("sinfo", "--noheader", "--format=%D %t") == "4 idle\n", seconds=90)
    yield
    for server in servers:
        server.kill()
        server.wait()


def leftovers():
    processes = psutil.process_iter(["cmdline"])
    return [each for each in processes if {"serve", "tgd.daemon.engine.server"} & set(each.info["cmdline"] or ())]


@pytest.mark.parametrize("status", [0, 3])
def test_the_recipe_trains_on_whole_nodes_passes_on_the_status_and_leaves_nothing(slurm, tmp_path, status):
    (tmp_path / "job.sh").write_text(RECIPE)
    (tmp_path / "train.py").write_text(TRAIN)
    (home := tmp_path / "home").mkdir()
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | {"HOME": str(home), "PATH": path, "STATUS": str(status), "TGD_HOSTS": "stale"}
    job = subprocess.run(["sbatch", "--wait", "--output=log", "job.sh"], cwd=tmp_path, env=environment, timeout=280)
    print(log := (tmp_path / "log").read_text())
    assert job.returncode == status
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["hosts"] == [f"tgd://{node}:7470" for node in NODES]
    assert (report["cores"], report["gpus"]) == ([CORES] * 4, ["0,1"] * 4)
    assert log.count("INFO stopped") == 4
    assert not [line for line in log.splitlines() if "error" in line.lower() and " CANCELLED AT " not in line]
    assert not list(home.glob(".tgd-job-*")) and not leftovers()
