"""A host reads weights from the folders that its operator has allowed, or from the hub, and from nowhere else."""

import os
import shutil

import numpy as np
import pytest
import safetensors.numpy
from blake3 import blake3
from support.daemons import assert_refused, run_tgd, serving
from support.gguf_models.files import FIXTURES
from support.hub import COMMIT, downloaded, settings_for, stand_in_hub

import tgd
from tgd.daemon import host_files
from tgd.daemon.host_files import HostFiles
from tgd.models.file_views import pick, stacked
from tgd.runtime.errors import ProtocolError
from tgd.runtime.files.views import OpenFile
from tgd.runtime.wire.codec import Decoder, encode
from tgd.runtime.wire.commands import Locate
from tgd.runtime.wire.locating import location_of
from tgd.runtime.wire.locations import File, HubFile, Pick, Slice, Stack

FLAGS = "--listen", "127.0.0.1:0", "--insecure", "--cpu-devices", "2", "--cache-size", "0"
ARRAY = np.random.default_rng(0).standard_normal((1500, 1000), np.float32)
WEIGHTS = safetensors.numpy.save({"w": ARRAY})
DATA = bytes(range(256)) * 40


def written(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def linked(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))
    return path


def share_sent(address, path, place=lambda tensor, devices: tensor):
    with tgd.connect(address) as cluster:
        tensor = place(tgd.load(path)["w"], cluster.devices).realize()
        sent = cluster.stats()["bytes_sent"]
        np.testing.assert_array_equal(tensor.numpy(), ARRAY)
    return sent / ARRAY.nbytes


@pytest.fixture(scope="module")
def hub():
    with stand_in_hub({"maker/tiny": {"w.safetensors": WEIGHTS, "other.safetensors": WEIGHTS[::-1]}}) as server:
        yield server


@pytest.fixture(scope="module")
def reader(tmp_path_factory, hub):
    """A daemon that is allowed one folder, and not the hub."""
    folder = tmp_path_factory.mktemp("allowed")
    with serving(*FLAGS, "--allow-folder", folder, **settings_for(hub, tmp_path_factory.mktemp("hub"))) as (_, address):
        yield address, folder


@pytest.fixture
def host(reader):
    yield reader
    for entry in reader[1].iterdir():
        shutil.rmtree(entry)


def as_from_the_hub(folder, name="w.safetensors"):
    return written(folder / "models--maker--tiny" / "snapshots" / COMMIT / name, WEIGHTS)


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_a_host_reads_its_own_copy_under_any_name_however_it_is_split(host, tmp_path, axis):
    written(host[1] / "deep" / "down" / "renamed", WEIGHTS)
    written(host[1] / "deep" / "same-size", WEIGHTS[::-1])
    path = written(tmp_path / "w.safetensors", WEIGHTS)
    assert share_sent(host[0], path, lambda tensor, devices: tensor.shard(devices, axis)) < 0.001


def test_only_the_pieces_that_differ_on_the_host_are_sent(host, tmp_path):
    damaged = bytearray(WEIGHTS)
    damaged[1_500_000] ^= 1
    copy, path = written(host[1] / "model" / "w.safetensors", damaged), written(tmp_path / "w.safetensors", WEIGHTS)
    assert OpenFile(copy).fingerprint == OpenFile(path).fingerprint
    assert share_sent(host[0], path) == pytest.approx((1 << 20) / ARRAY.nbytes, abs=0.001)


def test_all_is_sent_if_the_file_is_outside_and_the_hub_is_not_allowed(host, hub, tmp_path):
    hub.requests.clear()
    path = as_from_the_hub(tmp_path)
    linked(host[1] / "model" / path.name, path)
    assert share_sent(host[0], path) > 1
    assert hub.requests == []


def test_a_host_stacks_and_reorders_tensors_of_several_files(host, tmp_path):
    order = np.arange(1500).reshape(-1, 50, 2).swapaxes(1, 2).ravel()
    files = {"plus": WEIGHTS, "minus": safetensors.numpy.save({"w": -ARRAY})}
    for name, data in files.items():
        written(host[1] / "model" / name, data)
    with tgd.connect(host[0]) as cluster:
        both = stacked([tgd.load(written(tmp_path / name, data))["w"] for name, data in files.items()])
        tensor = pick(both, 1, order).shard(cluster.devices, 2, [300, 700]).realize()
        assert cluster.stats()["bytes_sent"] < 0.005 * ARRAY.nbytes
        np.testing.assert_array_equal(tensor.numpy(), np.stack([ARRAY, -ARRAY])[:, order])


def test_a_gguf_model_is_read_and_rearranged_by_its_host(host):
    path = FIXTURES / "wide-Q4_K_M.gguf"

    def load():
        with tgd.connect(host[0]) as cluster:
            model = tgd.models.load(path, cluster.devices[:1])
            sent = cluster.stats()["bytes_sent"]
            return sent, model(tgd.Tensor([[5, 6, 7]])).numpy()

    sent, expected = load()
    written(host[1] / "models" / path.name, path.read_bytes())
    less, logits = load()
    np.testing.assert_array_equal(logits, expected)
    assert sent - less > 0.75 * path.stat().st_size


def test_a_host_that_may_use_the_hub_downloads_once_and_is_sent_what_the_hub_lacks(hub, tmp_path):
    environment = settings_for(hub, tmp_path / "hf") | {"TGD_HOME": str(tmp_path / "home")}
    with serving(*FLAGS, "--allow-hub", **environment) as (_, address):
        for name, is_sent, fetched in (
            ("w.safetensors", False, {"w.safetensors"}),
            ("w.safetensors", False, set()),
            ("absent.safetensors", True, set()),
            ("other.safetensors", True, {"other.safetensors"}),
        ):
            hub.requests.clear()
            share = share_sent(address, as_from_the_hub(tmp_path, name))
            assert (share > 1 if is_sent else share < 0.001) and downloaded(hub) == fetched


def test_a_silent_hub_is_asked_once_and_the_weights_are_sent(hub, tmp_path):
    environment = settings_for(hub, tmp_path / "hf", timeout=1) | {"TGD_HOME": str(tmp_path / "home")}
    hub.requests.clear()
    hub.is_awake.clear()
    try:
        with serving(*FLAGS, "--allow-hub", **environment) as (_, address):
            assert share_sent(address, as_from_the_hub(tmp_path)) > 1
    finally:
        hub.is_awake.set()
    assert len(hub.requests) == 1


def test_links_to_a_snapshot_or_to_its_file_still_say_where_it_came_from(tmp_path):
    repository = tmp_path / "hub" / "models--a--b"
    file = linked(repository / "snapshots" / COMMIT / "model.gguf", written(repository / "blobs" / "1234", DATA))
    by_folder = linked(tmp_path / "folder", file.parent) / file.name
    for path in (file, by_folder, linked(tmp_path / "one", file), linked(tmp_path / "models" / "two", by_folder)):
        assert location_of(OpenFile(path)).origin == HubFile("a/b", COMMIT, "model.gguf")
    assert location_of(OpenFile(written(tmp_path / "plain", DATA))).origin is None


def test_the_log_names_a_download_that_is_damaged(tmp_path, monkeypatch, caplog):
    damaged = written(tmp_path / "blob", DATA[:-1])
    monkeypatch.setattr(host_files, "download", lambda *_: damaged)
    location = location_of(OpenFile(written(tmp_path / "models--a--b" / "snapshots" / COMMIT / "file", DATA)))
    assert HostFiles([], str(tmp_path)).get(location, 0, 8, blake3(DATA[:8]).digest()) is None
    assert f"{damaged} is not what the client has" in caplog.text


def finds(folder, copy):
    """Whether a host that is allowed this folder can read what a client has in that file."""
    files = HostFiles([str(folder.resolve())])
    return files.get(location_of(OpenFile(copy)), 5, 100, blake3(DATA[5:105]).digest()) == DATA[5:105]


def test_no_link_leads_out_of_an_allowed_folder(tmp_path):
    secret, allowed = written(tmp_path / "private" / "blobs" / "secret", DATA), tmp_path / "allowed"
    linked(allowed / "file", secret)
    linked(allowed / "folder", secret.parent)
    linked(allowed / "loop", allowed / "loop")
    linked(allowed / "models--a--b" / "blobs", secret.parent)
    linked(allowed / "models--a--b" / "snapshots" / COMMIT / "file", allowed / "models--a--b" / "blobs" / "secret")
    os.mkfifo(allowed / "pipe")
    assert not any(finds(folder, secret) for folder in (allowed, allowed / "models--a--b" / "snapshots"))
    assert finds(secret.parent, secret)


@pytest.mark.parametrize("is_shared", [False, True])
def test_any_level_of_a_hugging_face_cache_can_be_allowed(tmp_path, is_shared):
    repository = tmp_path / "hub" / "models--a--b"
    blob = repository / "blobs" / "1234"
    linked(blob, written(tmp_path / "hub" / "blobs" / "ab" / "abcd", DATA)) if is_shared else written(blob, DATA)
    file = linked(repository / "snapshots" / COMMIT / "model.gguf", blob)
    assert all(finds(folder, file) for folder in file.parents[:4])
    (empty := repository / "snapshots" / "other").mkdir()
    assert not finds(empty, file)


@pytest.mark.parametrize("denied", ["first", "inner", "allowed"])
def test_the_log_names_what_the_daemon_may_not_open(tmp_path, monkeypatch, caplog, denied):
    def open_as_another_user(name, *args, real=os.open, **options):
        if os.path.basename(name) == denied:
            raise PermissionError(13, "Permission denied", name)
        return real(name, *args, **options)

    copy = written(tmp_path / "copy", DATA)
    written(tmp_path / "allowed" / "inner" / "first", DATA)
    monkeypatch.setattr(os, "open", open_as_another_user)
    assert not finds(tmp_path / "allowed", copy)
    assert "Permission denied" in caplog.text and f"{denied}'" in caplog.text


def test_a_file_that_fails_to_read_does_not_hide_a_sound_copy(tmp_path, monkeypatch, caplog):
    def read(descriptor, *args, real=os.pread):
        if os.path.samestat(os.fstat(descriptor), failing.stat()):
            raise OSError(5, "Input/output error")
        return real(descriptor, *args)

    failing = written(tmp_path / "failing", DATA)
    monkeypatch.setattr(os, "pread", read)
    assert finds(tmp_path, written(tmp_path / "inner" / "sound", DATA))
    assert f"cannot read {failing}" in caplog.text


def test_a_search_ends_at_its_limit_and_says_so(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(host_files, "MAX_ENTRIES", 1)
    written(tmp_path / "first", b"")
    assert not finds(tmp_path, written(tmp_path / "inner" / "second", DATA))
    assert "only the first 1 files" in caplog.text


@pytest.mark.parametrize(
    "origin",
    [
        ("../b", COMMIT, "f"),
        ("a/b", "..", "f"),
        ("a/b", COMMIT, "../../f"),
        ("a/b", COMMIT, "/f"),
    ],
)
def test_a_bad_name_on_the_hub_is_never_asked_for(tmp_path, monkeypatch, caplog, origin):
    asked = []
    monkeypatch.setattr(host_files, "download", lambda *names: asked.append(names))
    assert HostFiles([], str(tmp_path)).get(File(1, bytes(32), HubFile(*origin)), 0, 1, bytes(32)) is None
    assert not asked and "not the name of a file" in caplog.text


def test_a_location_that_does_not_fit_its_file_is_a_miss_and_a_malformed_one_is_refused(tmp_path):
    file = location_of(OpenFile(written(tmp_path / "file", DATA)))
    for location in (Slice(file, 1 << 61, 8), Pick(file, 1 << 40, 1 << 20, [(1 << 39, 2)]), Stack([], 4)):
        assert HostFiles([str(tmp_path)]).get(location, 0, 8, blake3(DATA[:8]).digest()) is None
    sound = encode(Locate(1, Pick(file, 100, 1, [(98, 2)])))
    assert Decoder(Locate)(sound).location.runs == [(98, 2)]
    with pytest.raises(ProtocolError, match="past the end of a row"):
        Decoder(Locate)(sound[:-1] + b"\x03")


def test_a_folder_that_is_not_there_stops_the_daemon(tmp_path):
    assert_refused(run_tgd("serve", *FLAGS, "--allow-folder", tmp_path / "absent"), "--allow-folder", "absent")
