"""Hosts and clients that die, freeze, restart or are told to stop."""

import contextlib
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from support.daemons import eventually, family, have_ended, python, secure, serving, spinning

import tgd
from tgd import ExecItem, Tensor

HOLDER = """
import sys, numpy as np, tgd
with tgd.connect(sys.argv[1], timeout=1.5, lease=float(sys.argv[2])) as cluster:
    x = tgd.Tensor(np.arange(1 << 20, dtype=np.int32))
    cluster.synchronize()
    print("ready", flush=True)
    input()
    try:
        print(x.numpy()[-1])
    except tgd.HostLost as error:
        print(error)
"""


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with secure(tmp_path_factory.mktemp("host")) as started:
        yield started


def holder(daemon, lease):
    client = python(HOLDER, daemon.invited, str(lease))
    assert client.stdout.readline() == "ready\n"
    return client


@pytest.mark.parametrize("blow", ["kill", "freeze", "freeze the engine"])
def test_a_lost_host_fails_every_waiter_and_nothing_else(daemon, tmp_path, blow):
    with secure(tmp_path) as victim, tgd.connect(daemon.invited, victim.invited, timeout=2) as cluster:
        a, b = cluster.devices
        safe, parts = Tensor([1, 2], a), [Tensor(np.ones(1 << 20, np.int32), device) for device in (a, b)]
        assert tgd.all_reduce(parts)[0].numpy().min() == 2
        processes = [psutil.Process(victim.process.pid), *family(victim.process.pid)]
        flag, spin = spinning(b)
        cluster.run([spin])
        totals = tgd.all_reduce([part + 1 for part in parts])  # which cannot end behind that kernel
        Tensor.realize(*totals)
        with ThreadPoolExecutor(4) as pool:
            waiters = [pool.submit(wait) for wait in (totals[0].numpy, totals[1].numpy, flag.read, cluster.synchronize)]
            for process in {"kill": processes[:1], "freeze": processes, "freeze the engine": processes[1:]}[blow]:
                process.send_signal(signal.SIGKILL if blow == "kill" else signal.SIGSTOP)
            for waiter in waiters:
                with pytest.raises(tgd.HostLost, match=str(victim.address)):
                    waiter.result(timeout=30)
        assert (safe + 1).tolist() == [2, 3]
        victim.process.kill()
        eventually(lambda: have_ended(processes))


def test_an_engine_that_freezes_as_it_starts_is_a_lost_host(tmp_path):
    with secure(tmp_path) as daemon:
        [spare] = family(daemon.process.pid)
        spare.suspend()
        with pytest.raises(tgd.HostLost):
            tgd.connect(daemon.invited, timeout=1)
        with contextlib.suppress(psutil.NoSuchProcess):
            spare.kill()  # it may have been stopped before it could tie its life to its supervisor's


def test_a_restarted_daemon_is_not_taken_for_the_old_one():
    with serving() as (first, address), tgd.connect(address, timeout=60):
        x = Tensor([1, 2]).realize()
        first.kill()
        first.wait()
        with serving("--listen", address, "--insecure"), tgd.connect(address):
            assert Tensor([3, 4]).tolist() == [3, 4]  # under the same handle, and at the same engine port
            with pytest.raises(tgd.HostLost, match="restarted"):
                x.numpy()


def test_a_long_kernel_and_an_idle_client_are_no_faults_and_a_crash_costs_only_its_client(daemon):
    with tgd.connect(daemon.invited, timeout=1.5, lease=1.5) as bystander:
        kept = Tensor([1, 2]).realize()
        bystander.run([spinning(bystander.devices[0])[1]])
        with tgd.connect(daemon.invited) as culprit:
            crash = tgd.RawKernel("__kernel void f(__global int *x, long far) { x[far] = 1; }", "f")
            crash.launch(1, Tensor([0]), np.int64(1 << 55))
            with pytest.raises(tgd.DeviceError, match=f"{daemon.address} lost this client's engine"):
                culprit.synchronize()
        time.sleep(2)
        assert kept.tolist() == [1, 2]
    status = daemon.status()
    assert (status.clients, status.totals["crashes"]) == ([], 1)


def test_a_build_that_outlasts_the_timeout_is_no_fault(daemon):
    steps = "".join(f"v = sin(v) * {number}.5f + x[{number % 7}];" for number in range(250))
    source = f"__kernel void f(__global float *x) {{ float v = {time.time() % 1}f; {steps} x[7] = v; x[0] = 5; }}"
    with tgd.connect(daemon.invited, timeout=1.5):
        tgd.RawKernel(source, "f").launch(1, x := Tensor(np.zeros(8, np.float32)))
        assert x.numpy()[0] == 5


def test_a_suspended_client_resumes_within_its_lease_and_is_told_after_it(daemon):
    with holder(daemon, 60) as patient, holder(daemon, 2) as late:
        for client in (patient, late):
            client.send_signal(signal.SIGSTOP)
        eventually(lambda: len(daemon.status().clients) == 1)
        time.sleep(0.5)
        for client in (patient, late):
            client.send_signal(signal.SIGCONT)
        assert patient.communicate("\n")[0] == f"{(1 << 20) - 1}\n"
        assert "ended the session after 2 s" in late.communicate("\n")[0]


def test_a_dead_clients_memory_returns_with_its_lease(daemon):
    with holder(daemon, 3) as client:
        eventually(lambda: daemon.status().devices[0].memory_used == 4 << 20)
        engine = psutil.Process(daemon.status().clients[0].engine)
        client.kill()
    assert daemon.status().devices[0].memory_used == 4 << 20
    eventually(lambda: daemon.status().devices[0].memory_used == 0)
    assert have_ended([engine])


def test_sigterm_lets_work_finish_and_admits_nobody(tmp_path):
    with secure(tmp_path, "--drain", "200") as daemon, tgd.connect(daemon.invited) as idle:
        with tgd.connect(daemon.invited):
            count = (Tensor([0]) + 1).realize()
            daemon.process.terminate()
            while len(daemon.status().clients) == 2:
                before = count.item()
                count = count + 1
                assert count.item() == before + 1
            with pytest.raises(tgd.HostLost, match="was shut down"):
                idle.synchronize()
            assert (count + 1).item() == before + 2
            with pytest.raises(tgd.HostLost, match="is shutting down"):
                tgd.connect(daemon.invited)
            engines = family(daemon.process.pid)
        assert daemon.process.wait(30) == 0
        assert have_ended(engines)


@pytest.mark.parametrize("drain", ["1", "200"])
def test_a_drain_ends_at_its_limit_or_at_a_second_signal(tmp_path, drain):
    with secure(tmp_path, "--drain", drain) as daemon, tgd.connect(daemon.invited) as cluster:
        flag, spin = spinning(cluster.devices[0])
        cluster.run([spin, ExecItem.copy(cluster.devices[0].alloc(4), flag)])
        daemon.process.terminate()
        if drain == "200":
            with pytest.raises(subprocess.TimeoutExpired):
                daemon.process.wait(3)
            daemon.process.terminate()
        with pytest.raises(tgd.HostLost, match="was shut down"):
            flag.read()
        assert daemon.process.wait(30) == 0
