"""A name server that does not answer holds up nothing but the host that it is asked for."""

import socket
import subprocess
import threading

import pytest
from support.daemons import serving

import tgd
from tgd import Tensor
from tgd.client.cluster.hosts import Host
from tgd.client.cluster.status import fetch_status
from tgd.runtime.backends.cpu.toolchain import THIS_MACHINE, ZIG

# In the C library's place, since that is whom ZeroMQ would ask. No query leaves this machine.
RESOLVER = """
void *dlsym(void *, const char *);
int strcmp(const char *, const char *), pause(void);
int getaddrinfo(const char *name, const char *service, const void *hints, void *found) {
  while (name && !strcmp(name, "silent.invalid")) pause();
  return ((__typeof__(&getaddrinfo))dlsym((void *)-1, "getaddrinfo"))(name, service, hints, found);
}
"""


@pytest.fixture(scope="module")
def daemons(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resolver")
    (folder / "resolver.c").write_text(RESOLVER)
    flags = "-shared", "-fPIC", "-nostdlib", "-fno-sanitize=all", "resolver.c", "-o", "resolver.so"
    subprocess.run([ZIG, "cc", *THIS_MACHINE, *flags], cwd=folder, check=True)
    flags = "--listen", "127.0.0.1:0", "--insecure", "--cpu-devices", "1", "--advertise"
    with (
        serving(*flags, "localhost", LD_PRELOAD=str(folder / "resolver.so")) as (_, first),
        serving(*flags, "silent.invalid") as (_, second),
    ):
        yield first, second


def test_an_engine_that_cannot_look_a_peer_up_is_dialled_by_it(daemons):
    with tgd.connect(*daemons) as cluster:
        a, b = cluster.devices
        assert Tensor([1, 2], a).to(b).tolist() == [1, 2]


def test_a_client_looks_names_up_side_by_side_and_within_its_timeout(daemons, monkeypatch):
    real, over = socket.getaddrinfo, threading.Event()

    def look_up(name, *args, **options):
        if name.endswith(".invalid"):
            over.wait(None if name == "silent.invalid" else 0)
            raise socket.gaierror(socket.EAI_NONAME, "not known")
        return real(name, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    try:
        names = "silent.invalid", "unknown.invalid", daemons[0].replace("127.0.0.1", "localhost")
        silent, unknown, found = fetch_status(list(map(Host.parse, names)), 1.5)
    finally:
        over.set()
    assert "the look-up of its name has not ended in 1.5 s" in str(silent)
    assert "unknown.invalid:7470 cannot be dialled: not known" in str(unknown)
    assert len(found.devices) == 1
