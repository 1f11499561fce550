"""Who gets in, on each of a daemon's sockets, and what an outsider sees."""

import contextlib
import json
import socket
import stat

import psutil
import pytest
from support.daemons import assert_refused, eventually, family, run_tgd, secure, serving, spinning
from support.proxy import Proxy

import tgd
from tgd import ExecItem, Tensor
from tgd.client.cluster.hosts import Host, join_token
from tgd.runtime.address import Address
from tgd.runtime.keys.invitations import Invitations
from tgd.runtime.keys.tokens import Token, new_secret
from tgd.runtime.wire import sockets
from tgd.runtime.wire.admission import FromSupervisor, Goodbye, Hello, Inquire, Relay
from tgd.runtime.wire.codec import Decoder, encode
from tgd.runtime.wire.commands import Batch, Free
from tgd.runtime.wire.stream import Knock, Packet, Switch


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with secure(tmp_path_factory.mktemp("host")) as started:
        yield started


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    """Another host, which has never heard of the first."""
    with secure(tmp_path_factory.mktemp("host")) as started:
        yield started


def answer_to(address, token, *frames):
    with sockets.dial(address, token) as connection:
        connection.send_multipart(frames)
        return connection.recv() if connection.poll(1500) else None


def refusal(daemon, frame, token=None):
    return Decoder(FromSupervisor)(answer_to(daemon.address, token or daemon.token, frame)).failure


def test_invite_add_and_revoke_as_a_user_does(daemon, tmp_path, monkeypatch):
    host = {"TGD_HOME": str(daemon.home)}
    address = run_tgd("invite", "ada", **host).stdout
    assert address.startswith(f"{daemon.address}/") and address.count("\n") == 1
    assert_refused(run_tgd("invite", "ada", **host), "tgd revoke ada")
    monkeypatch.setenv("TGD_HOME", str(tmp_path / "laptop"))
    assert run_tgd("add", "gpu1", "-", input=address).returncode == 0
    with tgd.connect(daemon.invited) as bystander, tgd.connect("gpu1#0") as cluster:
        assert (str(cluster.devices[0]), Tensor([1, 2]).tolist()) == ("gpu1#0", [1, 2])
        flag, spin = spinning(cluster.devices[0])
        cluster.run([spin])
        assert run_tgd("revoke", "ada", **host).returncode == 0
        with pytest.raises(tgd.AuthError, match="gpu1 has revoked"):
            flag.read()
        assert [client.name for client in daemon.status().clients] == ["tester"]
        assert Tensor([3], bystander.devices[0]).tolist() == [3]
    with pytest.raises(tgd.AuthError, match="revoked"):
        tgd.connect("gpu1", timeout=60)
    assert_refused(run_tgd("revoke", "ada", **host), "ada is not invited; tester is")
    for path in (*(tmp_path / "laptop").rglob("*"), daemon.invitations.key_path, *daemon.invitations.folder.iterdir()):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)


def test_each_wrong_key_is_told_apart_without_waiting_for_the_timeout(daemon, stranger):
    with serving() as (_, insecure):
        for address, reason in [
            (str(daemon.address), "admits only invited clients"),
            (join_token(daemon.address, Token(daemon.token.host_key, new_secret())), "does not admit"),
            (stranger.by(daemon.address), "is not the host that made this invitation"),
            (daemon.invited[:-1], "cut short"),
            (daemon.invited[:-9] + daemon.invited[-9:].swapcase() + "A", "mistyped"),
            (daemon.by(Address.parse(insecure)), "--insecure"),
        ]:
            with pytest.raises(tgd.AuthError, match=reason):
                tgd.connect(address, timeout=1000)
    assert "refused a key from 127.0.0.1" in daemon.log()


def test_every_tcp_socket_encrypts_and_hosts_need_no_pairing(daemon, stranger):
    text = b"plain for all to read " * 4000
    with Proxy(daemon.address, engines=8) as proxy:
        proxy.overheard = bytearray()
        with tgd.connect(daemon.by(proxy.address), stranger.invited) as cluster:
            near, far = (device.alloc(len(text)) for device in cluster.devices)
            near.write(text)
            cluster.run([ExecItem.copy(far, near)])
            assert far.read() == near.read() == text
            processes = [psutil.Process(daemon.process.pid), *family(daemon.process.pid)]
            ports = [c.laddr.port for p in processes for c in p.net_connections() if c.status == "LISTEN"]
            assert len(ports) >= 2
            assert {sockets.mechanism_at(Address("127.0.0.1", port), 5) for port in ports} == {b"CURVE"}
    assert len(proxy.overheard) > 2 * len(text)
    assert text[:21] not in proxy.overheard


def test_a_client_can_name_only_its_own_engine_and_session(daemon):
    other = daemon.invitations.invite("other")
    with tgd.connect(daemon.invited) as cluster:
        kept = Tensor([1, 2]).realize()
        connection = cluster.devices[0]._connection
        endpoint, key = connection.peer_endpoint, connection.lease.key
        engine, relay = daemon.address.at_offset(endpoint.offset), encode(Relay(sockets.public_key(endpoint.ticket)))
        knock = encode(Knock(key))
        assert answer_to(engine, endpoint.token, knock) and answer_to(daemon.address, endpoint.token, relay, knock)
        # Another client's invitation opens neither way, even if it knew the session's key.
        assert answer_to(engine, other, knock) is answer_to(daemon.address, other, relay, knock) is None
        assert "no such session" in refusal(daemon, encode(Goodbye(key)), other).text
        # A peer has the ticket, but not that key, and no invitation.
        assert refusal(daemon, encode(Hello((1, 1), 1, new_secret(), "", "")), endpoint.token).kind == "AuthError"
        with sockets.dial(engine, endpoint.token) as peer:
            free = Packet(connection.channel.stream.sent + 1, 0, Batch([Free([1])]))
            for message in (Knock(new_secret()), Switch(new_secret(), (9, 9), False, 0), free):
                peer.send(encode(message))
            assert not peer.poll(500)
        assert kept.tolist() == [1, 2]


def test_what_it_cannot_accept_leaves_it_serving(daemon):
    assert refusal(daemon, b"\xc1 not a message").kind == "ProtocolError"
    assert "past the limit" in refusal(daemon, bytes(5000)).text
    for greeting in (Hello((7, 9), 1, new_secret(), "", ""), Inquire((7, 9))):
        failure = refusal(daemon, encode(greeting))
        assert failure.kind == "ProtocolError"
        assert "versions 1 to 1, and this client 7 to 9" in failure.text
    with socket.create_connection(("127.0.0.1", daemon.address.port)) as web, contextlib.suppress(ConnectionError):
        web.sendall(b"GET / HTTP/1.1\r\n\r\n" * 100)
    assert daemon.status().is_encrypted


def test_secrets_show_nowhere(daemon, tmp_path):
    token = daemon.token.reveal()
    with tgd.connect(daemon.invited) as cluster:
        connection = cluster.devices[0]._connection
        shown = [repr((cluster, Tensor([1]), Host.parse(daemon.invited), connection.peer_endpoint))]
        shown += [
            " ".join(process.cmdline() + list(process.environ().values())) for process in family(daemon.process.pid)
        ]
        for command in (
            ["status", "--json", "--hosts", daemon.invited],
            ["status", "--hosts", f"no such/{token}"],
            ["status", "--hosts", token],
            ["status", "--hosts", f"{daemon.invited}#x"],
            ["status", daemon.invited],
            ["status", "--hosts", f"{daemon.address}:{token[:56]}\n{token[56:]}#x"],
            ["add", "gpu1", token[-55:]],
            ["add", daemon.invited, "gpu1"],
            ["invite", "x", "--address", daemon.invited],
        ):
            result = run_tgd(*command)
            assert (result.returncode == 0) == ("--json" in command)
            shown += [result.stdout, result.stderr]
    eventually(lambda: not daemon.status().clients)
    secret = json.loads(daemon.invitations.key_path.read_text())["key"]
    for text in (*shown, daemon.log()):
        assert not any(part in text for part in (token[-30:], secret[:20], repr(connection.peer_endpoint.ticket)[2:20]))


@pytest.mark.parametrize("name", ["", "../up", "a b", "a/b", ".hidden", "x" * 64, "naïve"])
def test_a_name_cannot_leave_its_folder(daemon, name):
    with pytest.raises(ValueError, match="is not a name"):
        daemon.invitations.invite(name)


def test_files_of_version_1_open_and_damaged_ones_are_named(tmp_path, monkeypatch):
    token = "AQABAgMEBQYHCAkKCwwNDg8QERITFBUWFxgZGhscHR4fICEiIyQlJicoKSorLC0uLzAxMjM0NTY3ODk6Ozw9Pj_4pAgr"
    monkeypatch.setenv("TGD_HOME", str(tmp_path))
    (tmp_path / "aliases").mkdir()
    for name, text in {"old": f'{{"version":1,"address":"tgd://gpu1:7470/{token}"}}', "new": '{"version":2}'}.items():
        (tmp_path / "aliases" / f"{name}.json").write_text(text)
    assert Host.parse("old") == Host("old", Address("gpu1", 7470), Token(bytes(range(32)), bytes(range(32, 64))))
    with pytest.raises(tgd.FormatError, match="version 2"):
        Host.parse("new")
    key = tmp_path / "host-key.json"
    key.write_text('{"version":1,"key":"AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8="}')
    assert Invitations(tmp_path).host_secret() == bytes(range(32))
    key.write_text(damaged := key.read_text()[:30])
    assert_refused(run_tgd("serve", "--listen", "127.0.0.1:0"), "host-key.json is damaged")
    assert key.read_text() == damaged
