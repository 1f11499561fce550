"""Models by name, from a small hub on the loopback."""

import contextlib

import pytest
from support.daemons import python
from support.gguf_models.files import FIXTURES, fixture
from support.hub import downloaded, settings_for, stand_in_hub

from tgd.models.sources import open_source

SHARDS = {f"Q6_K/{path.name.replace('mistral', 'Tiny-Q6_K')}": path for path in FIXTURES.glob("mistral-*")}
MODELS = {
    "Tiny-Q4_K_M.gguf": fixture("qwen2"),
    "Tiny-Q4_K_M-00001-of-00002.gguf": fixture("gpt2"),
    "Tiny-IQ4_K_M.gguf": fixture("gpt2"),
    "tiny.q4_k.gguf": fixture("qwen3"),
    "Tiny-BF16.gguf": fixture("gpt2"),
    "mmproj-F16.gguf": fixture("gpt2"),
    "Tiny-Q8_0.gguf": fixture("gpt2"),
    "Other-Q8_0.gguf": fixture("llama"),
    **SHARDS,
}
REPOSITORIES = {
    "maker/tiny-GGUF": {name: path.read_bytes() for name, path in MODELS.items()},
    "maker/plain": {"config.json": b'{"model_type": "llama"}'},
}
# The library reads its settings when it is imported, so the client is a process of its own.
CLIENT = """
import sys, tgd
from tgd.models.sources import open_source
for name in sys.stdin:
    try:
        source = open_source(name.strip())
        print(source.config()["model_type"], source.generation_config().get("model_type", ""), flush=True)
    except tgd.FormatError as error:
        print(repr(str(error)), flush=True)
"""


@pytest.fixture(scope="module")
def hub():
    with stand_in_hub(REPOSITORIES) as server:
        yield server


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("hub")


@contextlib.contextmanager
def client(hub, cache, timeout):
    with python(CLIENT, **settings_for(hub, cache, timeout)) as process:

        def ask(name):
            hub.requests.clear()
            print(name, file=process.stdin, flush=True)
            return process.stdout.readline().strip()

        yield ask


@pytest.fixture(scope="module")
def ask(hub, cache):
    with client(hub, cache, timeout=60) as ask:
        yield ask


def test_a_tag_gets_its_own_file_and_only_once(hub, ask):
    assert (ask("maker/tiny-GGUF:Q4_K_M"), downloaded(hub)) == ("qwen2", {"Tiny-Q4_K_M.gguf"})
    assert (ask("maker/tiny-GGUF:q4_k_m"), hub.requests) == ("qwen2", [])
    assert (ask("maker/tiny-GGUF:Q4_K"), downloaded(hub)) == ("qwen3", {"tiny.q4_k.gguf"})


def test_all_shards_come_and_a_download_that_was_cut_short_goes_on(hub, ask, cache):
    assert (ask("maker/tiny-GGUF:Q6_K"), downloaded(hub)) == ("llama", set(SHARDS))
    [last] = cache.rglob("*-00003-of-00003.gguf")
    last.resolve().unlink()
    last.unlink()
    assert (ask("maker/tiny-GGUF:Q6_K"), downloaded(hub)) == ("llama", {max(SHARDS)})


def test_a_name_that_is_not_one_model_is_told_what_there_is(hub, ask):
    assert "no GGUF file for F16, only for BF16, IQ4_K_M, Q4_K_M, Q6_K, Q8_0, q4_k" in ask("maker/tiny-GGUF:F16")
    assert "Other-Q8_0.gguf, Tiny-Q8_0.gguf" in ask("maker/tiny-GGUF:Q8_0")
    assert "maker/tiny-GGUF:Q4_K_M" in ask("maker/tiny-GGUF")
    assert "maker/plain has no GGUF file for Q8_0" in ask("maker/plain:Q8_0")
    assert "gave no such model" in ask("maker/absent:Q8_0")
    assert ask("maker/tiny-GGUF:Other-Q8_0.gguf") == "llama"


def test_with_a_silent_hub_what_was_downloaded_still_opens(hub, ask, cache, tmp_path, monkeypatch):
    assert (ask("maker/plain"), ask("maker/tiny-GGUF:BF16")) == ("llama llama", "gpt2")
    monkeypatch.setenv("TGD_HOME", str(tmp_path))  # which has no list of the repository's files
    hub.is_awake.clear()
    try:
        with client(hub, cache, timeout=1) as ask_silent:
            assert (ask_silent("maker/tiny-GGUF:BF16"), hub.requests) == ("gpt2", [])
            assert ask_silent("maker/plain") == "llama llama" and hub.requests
            assert "no answer in 1 s ($HF_HUB_ETAG_TIMEOUT)" in ask_silent("maker/tiny-GGUF:IQ4_K_M")
    finally:
        hub.is_awake.set()


def test_a_folder_takes_a_tag_too():
    assert open_source(f"{FIXTURES}:Q8_0").config()["model_type"] == "gpt2"
