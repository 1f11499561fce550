"""`tgd generate`, as it is typed."""

import json
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from support.daemons import assert_refused, run_tgd
from support.models import WORDS, greedy, save_tiny_model

from tgd.client.cluster.hosts import Alias, alias_path
from tgd.runtime.files import records


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, save_tiny_model(folder)


@pytest.fixture
def model(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "a model")


@pytest.fixture
def generate(hosts):
    return lambda *args, **environment: run_tgd(
        "generate", *args, "--hosts", f"{hosts[0].host}#0,{hosts[1].host}#0", **environment
    )


@pytest.mark.parametrize("split", ["pipeline", "tensor"])
def test_it_streams_text_and_closes_with_its_figures(saved, generate, hosts, split):
    result = generate(saved[0], "w1 w2", "--max-tokens", 5, "--split", split)
    assert result.stdout.split() == ["w1", "w2", *(WORDS[token] for token in greedy(saved[1], [5, 6], 5))]
    [line] = result.stderr.splitlines()
    assert "2 hosts" in line and "decode 5 tokens" in line and "cut off at the token limit: --max-tokens is 5" in line
    assert all(f"#0 ({device.name}, {device.backend})" in line for device in hosts[:2])


def test_a_piped_prompt_the_models_penalty_and_unused_hosts(model, hosts, tmp_path, monkeypatch):
    (model / "generation_config.json").write_text(json.dumps({"repetition_penalty": 5.0}))
    expected = transformers.AutoModelForCausalLM.from_pretrained(model).generate(torch.tensor([[5, 6]]), max_length=49)
    monkeypatch.setenv("TGD_HOME", str(tmp_path))
    for name, device in zip(("first", "spare"), hosts):
        records.write(alias_path(name), Alias(address=device.host))
    flags = "--hosts", f"{hosts[0].host}#0", "--temperature", 0, "--top-p", 0.5, "--json"
    result = run_tgd("generate", model, "-", *flags, input="\ufeffw1 w2\r\n", TGD_HOME=str(tmp_path))
    report = json.loads(result.stdout)
    assert (report["token_ids"], report["finish_reason"]) == (expected[0, 2:].tolist(), "context")
    assert [(device["host"], device["index"]) for device in report["devices"]] == [(hosts[0].host, 0)]
    assert "not using the added host spare." in result.stderr and "no token ends the text" in result.stderr


def test_a_terminal_is_shown_each_wait_and_how_far_it_is(model, hosts):
    flags = "--hosts", f"{hosts[0].host}#0", "--quantize", "q8_0", "--max-tokens", 1
    shown = run_tgd("generate", model, "w1", *flags, FORCE_COLOR="1", TERM="xterm", COLUMNS="100").stderr
    for pattern in ("quantising.* [0-9.]+/[0-9.]+ MB", "sending weights to host0#0", "kernels for the prompt.* 0/2"):
        assert re.search(pattern, shown), shown
    assert "?" not in re.sub(r"\x1b\[\?", "", shown)


def test_a_search_and_a_profile_leave_the_tokens_as_they_are(saved, generate, tmp_path):
    flags = ("--tune", "--tune-seconds", 1, "--profile", tmp_path / "trace.json", "--json")
    result = generate(saved[0], "w1 w2", "--max-tokens", 5, *flags, TGD_HOME=str(tmp_path))
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["token_ids"] == greedy(saved[1], [5, 6], 5)
    assert "The bottleneck" in result.stderr and any((tmp_path / "cache" / "tuning").iterdir())
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len({event["pid"] for event in events if event.get("cat") == "kernel"}) == 2
    marks = [event["name"] for event in events if event.get("cat") == "mark"]
    assert marks == ["prompt 1", *(f"token {number}" for number in range(1, 6))]


def test_a_seed_makes_sampling_repeatable(saved, generate):
    def sample(seed):
        result = generate(saved[0], "w1", "--temperature", 2, "--seed", seed, "--max-tokens", 8, "--json")
        return json.loads(result.stdout)["token_ids"]

    assert sample(1) == sample(1) != sample(2)


def test_a_bad_request_is_named(model, generate):
    assert_refused(generate(model, ""), "empty")
    assert_refused(generate(model, "  "), "empty")
    assert_refused(generate(model, "-", input="w1 " * 2000), "4800 characters", "48 tokens")
    assert_refused(generate(model, "w1 " * 49, "--json"), "49 tokens", "48")
    assert_refused(generate(model, "w1", "--chat"), "no chat template")
    assert_refused(generate(model, "w1", "--temperature", -1), "temperature")
    assert_refused(generate(model, "w1", "--local", 1), "not both")
    assert_refused(generate(model / "absent", "w1"), "neither a folder")
    assert_refused(generate("nobody/no-such-model", "w1", HF_HUB_OFFLINE="1"), "nobody/no-such-model")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "bert"}, "'bert'"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ({"hidden_size": 64}, "embed_tokens"),
        ({"num_hidden_layers": 4}, "layers.3"),
    ],
)
def test_an_unsupported_or_inconsistent_model_is_named(model, generate, change, words):
    config = model / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert_refused(generate(model, "w1"), words)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_damaged_or_missing_file_is_named(model, generate, name):
    (model / name).write_bytes((model / name).read_bytes()[:-20])
    assert_refused(generate(model, "w1"), name, "damaged")
    (model / name).unlink()
    assert_refused(generate(model, "w1"), f"has no {name}")


def test_an_absent_daemon_and_a_missing_driver_are_named(model, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        assert_refused(run_tgd("generate", model, "w1", "--hosts", address, "--timeout", 0.3), address)
    result = run_tgd(
        "generate", model, "w1", TGD_HOSTS="", TGD_BACKEND="opencl", OCL_ICD_VENDORS=str(tmp_path), POCL_DEVICES="none"
    )
    assert_refused(result, "OpenCL", "pocl-opencl-icd")


def test_the_schedule_example():
    script = Path(__file__).parents[2] / "examples/schedule_two_hosts.py"
    assert "[14. 16. 18. 20.]" in subprocess.check_output([sys.executable, script], text=True)
