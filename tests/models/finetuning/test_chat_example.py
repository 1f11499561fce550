"""examples/finetune_chat.py, on a tiny model."""

import json
import shutil

import pytest
from support.examples import load_example

import tgd

TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} </s> {% endfor %}assistant"
CHATS = [["w1 w2", "w3 w4 w5"], ["w6", "w7", "w8", "w9 w10"]]


@pytest.fixture
def files(llama, tmp_path):
    model, chats = shutil.copytree(llama, tmp_path / "model"), tmp_path / "chats.jsonl"
    (model / "chat_template.jinja").write_text(TEMPLATE)
    lines = ([{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(chat)] for chat in CHATS)
    chats.write_text(
        "".join(json.dumps({"messages": line}) + "\n" for line in lines) + "\n", "utf-8-sig", newline="\r\n"
    )
    return model, chats


def test_only_the_assistants_tokens_are_labels(files):
    example = load_example("finetune_chat")
    tokens, labels = example.as_rows(list(example.answers(tgd.models.load_tokenizer(files[0]), files[1])))
    assert tokens[0].tolist() == [2, 5, 6, 1, 3, 7, 8, 9, 1, 0, 0, 0]
    assert labels[0].tolist() == [-1] * 4 + [7, 8, 9, 1] + [-1] * 4
    assert [row[row >= 0].tolist() for row in labels[1:]] == [[11, 1], [13, 14, 1]]


@pytest.mark.slow
def test_a_resumed_run_learns_just_what_an_unbroken_one_does(files, hosts, tmp_path, capsys):
    example = load_example("finetune_chat")
    example.RATE = 0.01

    def run(name, steps):
        flags = {"model": files[0], "chats": files[1], "hosts": f"{hosts[0].host}#0,{hosts[1].host}#0", "steps": steps}
        example.main([str(tmp_path / name), "--prompt=w1 w2", *(f"--{key}={value}" for key, value in flags.items())])
        return capsys.readouterr().out.splitlines()

    unbroken = run("unbroken", 50)
    assert unbroken[-1].split()[:3] == ["w3", "w4", "w5"]
    assert run("resumed", 7)[:7] + run("resumed", 50) == unbroken
    first, second = (tmp_path / name / "adapter/adapter_model.safetensors" for name in ("unbroken", "resumed"))
    assert first.read_bytes() == second.read_bytes()
