import os
import shutil
import stat
import sys
from pathlib import Path

import psutil
import pytest
from support.daemons import assert_refused, family, have_ended, run_tgd, secure, serving

import tgd

VENDORS = sorted(Path("/etc/OpenCL/vendors").glob("pocl*.icd"))


@pytest.fixture
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("h") / "tgd"


def test_by_default_it_listens_on_a_private_socket_and_stops_cleanly(home):
    with serving("--devices", "cpu", TGD_HOME=str(home)) as (daemon, address):
        assert address == f"ipc://{home}/daemon.sock"
        with tgd.connect(address) as cluster:
            assert cluster.devices[0].kind == "cpu"
            assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (home, *home.iterdir()))
            assert_refused(run_tgd("serve", TGD_HOME=str(home)), "another daemon")
            engines = family(daemon.pid)
            daemon.terminate()
            assert daemon.wait() == 0
            with pytest.raises(tgd.HostLost, match="shut down"):
                cluster.synchronize()
    assert have_ended(engines)
    assert set(os.listdir(home)) <= {"cache"}


def test_mistakes_get_a_short_message(home):
    home.mkdir()
    (home / "notes").write_text("keep")
    assert_refused(run_tgd("serve", "--cache-size", "plenty"), "not a size")
    assert_refused(run_tgd("serve", "--listen", "no such thing"), "not an address")
    assert_refused(run_tgd("serve", "--listen", home / "notes"), "not a socket")
    assert_refused(run_tgd("serve", "--cpu-devices", "many"), "--cpu-devices")
    assert_refused(run_tgd("serve", "--devices", "abacus", TGD_HOME=str(home)), "abacus")
    assert (home / "notes").read_text() == "keep"


def test_a_device_that_is_named_twice_is_offered_in_halves():
    with (
        serving("--listen", "127.0.0.1:0", "--insecure", "--devices", "cpu,cpu") as (_, address),
        tgd.connect(address) as own,
    ):
        first, second = own.devices
        assert first.memory_total == second.memory_total <= psutil.virtual_memory().total // 2
        assert ((tgd.Tensor([1, 2], first) * 2).to(second) + 1).tolist() == [3, 5]


@pytest.mark.skipif(sys.platform != "linux", reason="the drivers are hidden by way of the ICD loader")
def test_with_no_driver_it_says_what_to_install(home, tmp_path):
    # PoCL's wheel cannot be hidden, so it is told to offer nothing.
    result = run_tgd(
        "serve", "--backend=opencl", TGD_HOME=str(home), OCL_ICD_VENDORS=str(tmp_path), POCL_DEVICES="none"
    )
    assert_refused(result, "no working device for the opencl back end", "pocl-opencl-icd")


@pytest.mark.skipif(not VENDORS, reason="PoCL is not installed for the ICD loader")
def test_a_driver_that_is_registered_twice_is_listed_once(home, tmp_path):
    lists = []
    for name in ("first.icd", "second.icd"):
        shutil.copy(VENDORS[0], tmp_path / name)
        lists.append(run_tgd("serve", "--devices", "abacus", TGD_HOME=str(home), OCL_ICD_VENDORS=str(tmp_path)).stderr)
    assert "listed here: 0: " in lists[0]
    assert lists[1] == lists[0]


def test_a_taken_port_is_refused_and_its_neighbour_is_left_free():
    with serving() as (_, address), tgd.connect(address):
        assert_refused(run_tgd("serve", "--listen", address, "--insecure"), "cannot listen")
        host, _, port = address.rpartition(":")
        with serving("--listen", f"{host}:{int(port) + 1}", "--insecure") as (_, neighbour), tgd.connect(neighbour):
            assert tgd.Tensor([1]).tolist() == [1]


@pytest.mark.parametrize("listen", ["[::1]:0", "localhost:0"])
def test_addresses_work_as_people_type_them(tmp_path, listen):
    with secure(tmp_path, listen=listen) as daemon:
        port, token = daemon.address.port, daemon.token.reveal()
        place = f"{listen[:-2]}:{port}"
        for typed in (f" tgd://{place}/{token}\n", f"{place}/{token[:50]}\n  {token[50:]}/ # 0\r\n"):
            with tgd.connect(typed) as cluster:
                assert tgd.Tensor([7]).tolist() == [7]
                assert cluster.devices[0].host == f"tgd://{place}"


@pytest.mark.parametrize("size", ["lots", "0", "-1G", "3X"])
def test_a_bad_size_is_refused(size):
    assert_refused(run_tgd("serve", f"--memory-limit={size}"), "not a size")
