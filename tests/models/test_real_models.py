"""Published models against transformers in float32. The first run downloads about 800 MB."""

import json

import pytest
import torch
import transformers
from support.daemons import assert_refused, run_tgd, serving
from support.models import greedy

import tgd
from tgd.models.hub import ModelFiles
from tgd.models.text.tokenizer import Tokenizer

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
STORY = " ".join(
    f"On day {day}, the ship sailed {day * 7 % 31} miles to the {side}."
    for day, side in enumerate(["north", "east"] * 9)
)
PROMPTS = ["The capital of France is", "def fibonacci(n):\n", "Ünïcödé costs 5 € in 東京, and", "A", STORY]


@pytest.fixture(scope="module", params=[SMOL, pytest.param(GPT2, marks=pytest.mark.slow)])
def reference(request):
    """A model's name, and each prompt's tokens with the 32 that follow."""
    model = transformers.AutoModelForCausalLM.from_pretrained(request.param, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(request.param)
    prompts = [tokenizer.encode(prompt) for prompt in PROMPTS]
    assert len(prompts[-1]) > 200
    return request.param, [(prompt, greedy(model, prompt, 32)) for prompt in prompts]


@pytest.mark.parametrize("count", [2, *(pytest.param(count, marks=pytest.mark.slow) for count in (1, 3))])
def test_greedy_tokens_are_those_of_transformers(cluster, hosts, reference, count):
    name, cases = reference
    free = [device.memory_free for device in hosts[:count]]
    model = tgd.models.load(name, hosts[:count])
    taken = sum(free) - sum(device.memory_free for device in hosts[:count])
    assert taken < 1.01 * ModelFiles(name).weights().stat().st_size
    assert [[block.device for block in model.blocks].count(d) for d in hosts[:count]] == [
        len(model.blocks) // count
    ] * count
    generator, compiles = tgd.models.Generator(model), []
    for prompt, expected in cases:
        assert list(generator.generate(prompt, 32)) == expected
        compiles.append(cluster.stats()["compiles"])
    assert len(set(compiles)) == 1, "a prompt of a new length was compiled for"

    tokens = generator.generate(cases[0][0], 32)
    next(tokens), next(tokens)  # from here on, one step is on its way while the one before is read
    before = cluster.stats()
    assert [next(tokens) for _ in range(20)] == cases[0][1][2:22]
    spent = {key: (value - before[key]) / 20 for key, value in cluster.stats().items()}
    activation = 4 * model.embedding.shape[1]
    assert (spent["compiles"], spent["messages_sent"]) == (0, count)
    assert spent["peer_bytes"] == (count * activation if count > 1 else 0)
    assert spent["bytes_sent"] + spent["bytes_received"] < activation / 2


@pytest.mark.slow
def test_a_tensor_split_gives_the_same_tokens(cluster, hosts, reference):
    """SmolLM2's 3 key heads go on 2 hosts, and GPT-2's 12 on 5 devices of 3 hosts."""
    name, cases = reference
    before = cluster.stats()
    model = tgd.models.load(name, hosts[:2] if name == SMOL else cluster.devices[:5], split="tensor")
    loaded = cluster.stats()
    assert loaded["memory_used"] - before["memory_used"] < 1.01 * ModelFiles(name).weights().stat().st_size
    forwarded = 0 if name == SMOL else 2 * 1024 * 768 * 4  # GPT-2's table of positions, to the two other hosts
    assert 0 <= loaded["peer_bytes"] - before["peer_bytes"] - forwarded < 1000
    generator = tgd.models.Generator(model)
    for prompt, expected in (cases[0], cases[-1]):
        assert list(generator.generate(prompt, 32)) == expected


def test_gpt2_runs_on_three_daemons_that_hold_it_only_together():
    limited = ("--listen", "127.0.0.1:0", "--insecure", "--memory-limit", "300M")
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2, dtype=torch.float32)
    expected = greedy(model, transformers.AutoTokenizer.from_pretrained(GPT2).encode(STORY), 8)
    with serving(*limited) as (_, a), serving(*limited) as (_, b), serving(*limited) as (_, c):
        result = run_tgd("generate", GPT2, STORY, "--hosts", f"{a},{b},{c}", "--max-tokens", 8, "--json")
        assert json.loads(result.stdout)["token_ids"] == expected
        assert_refused(
            run_tgd("generate", GPT2, "A", "--hosts", f"{a},{b},{c}", "--layers", "12,0,0"), a, "would have to hold"
        )
        with tgd.connect(a, b, c) as three:
            taken = three.devices[0].alloc(190 << 20)  # which leaves it too little for the embedding
            model = tgd.models.load(GPT2)
            assert model.device is three.devices[1]
            assert [block.device for block in model.blocks].count(taken.device) <= 2
        with tgd.connect(a) as one:
            with pytest.raises(tgd.OutOfMemory, match=r"needs \d+\.\d MiB .* 300\.0 MiB free"):
                tgd.models.load(GPT2)
            assert one.stats()["bytes_sent"] < 1000


def test_text_is_cut_into_the_same_tokens_and_streams_whole_characters(reference):
    name, cases = reference
    tokenizer = Tokenizer(ModelFiles(name))
    for text, (ids, _) in zip(PROMPTS, cases):
        assert tokenizer.encode(text) == ids
        assert "".join(tokenizer.stream(cases[0][0], ids)) == text


def test_a_downloaded_model_is_read_without_asking_the_hub_for_what_it_lacks(monkeypatch):
    expected, asked = tgd.models.load_tokenizer(SMOL).encode("Hi", as_chat=True), []
    monkeypatch.setattr("huggingface_hub.list_repo_files", asked.append)
    assert tgd.models.load_tokenizer(SMOL).encode("Hi", as_chat=True) == expected
    assert not asked


def test_the_command_chats_as_transformers_does():
    question = "What is {{ 6 * 7 }}?"
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)[
        "input_ids"
    ]
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    expected = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=24)[0, len(prompt) :].tolist()
    report = json.loads(
        run_tgd("generate", SMOL, question, "--chat", "--max-tokens", 24, "--local", 2, "--json").stdout
    )
    assert report["token_ids"] == expected
    assert report["text"] == tokenizer.decode(expected, skip_special_tokens=True)
    assert 269e6 < report["weight_bytes_sent"] < 270e6
    assert all(report[key] > 0 for key in ("load_s", "prefill_tok_s", "decode_tok_s"))
