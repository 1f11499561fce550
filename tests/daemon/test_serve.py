import os
import stat
import sys

import pytest
from support.daemons import assert_refused, family, have_ended, run_tgd, serving

import tgd
from tgd.runtime.address import Address
from tgd.runtime.wire import sockets
from tgd.runtime.wire.admission import FromSupervisor, Hello
from tgd.runtime.wire.codec import Decoder, encode
from tgd.runtime.wire.commands import Attach, Batch, Free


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
    assert os.listdir(home) == []


def test_mistakes_get_a_short_message(home):
    home.mkdir()
    (home / "notes").write_text("keep")
    assert_refused(run_tgd("serve", "--listen", "127.0.0.1:0"), "--insecure")
    assert_refused(run_tgd("serve", "--listen", "no such thing"), "not an address")
    assert_refused(run_tgd("serve", "--listen", home / "notes"), "not a socket")
    assert_refused(run_tgd("serve", "--cpu-devices", "many"), "--cpu-devices")
    assert_refused(run_tgd("serve", "--devices", "abacus", TGD_HOME=str(home)), "abacus")
    assert (home / "notes").read_text() == "keep"


@pytest.mark.skipif(sys.platform != "linux", reason="the drivers are hidden by way of the ICD loader")
def test_with_no_driver_it_says_what_to_install(home, tmp_path):
    # PoCL's wheel cannot be hidden, so it is told to offer nothing.
    result = run_tgd("serve", TGD_HOME=str(home), OCL_ICD_VENDORS=str(tmp_path), POCL_DEVICES="none")
    assert_refused(result, "no working OpenCL device", "pocl-opencl-icd")


def ask(address, frame):
    with sockets.dial(Address.parse(address)) as socket:
        socket.send(frame)
        assert socket.poll(10_000)
        return Decoder(FromSupervisor)(socket.recv())


def test_what_it_cannot_accept_leaves_it_serving():
    with serving() as (_, address), tgd.connect(address) as cluster:
        assert_refused(run_tgd("serve", "--listen", address, "--insecure"), "cannot listen")
        assert ask(address, b"\xc1 not a message").failure.kind == "ProtocolError"
        assert "versions 1 to 1, and this client 7 to 9" in ask(address, encode(Hello((7, 9), 1))).failure.text
        kept = tgd.Tensor([1, 2]).realize()
        with sockets.dial(cluster.devices[0]._link.address) as stranger:
            for frame in (b"\xc1", encode(Attach(b"wrong", "x")), encode(Batch(1, 0, [Free([1])]))):
                stranger.send(frame)
            assert not stranger.poll(300)
        assert kept.tolist() == [1, 2]
