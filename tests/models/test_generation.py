"""A Generator: the model's penalties against transformers' `generate`, and callers that overlap."""

import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest
import torch
from support.drawn_models import some
from support.models import greedy, save_tiny_model

import tgd
from tgd.models import Generator
from tgd.models.penalties import GenerationConfig
from tgd.models.sampling import Sampling

pytestmark = pytest.mark.filterwarnings("ignore:Generator.*captured anew")  # as there are many, each used briefly

PROMPT = [5, 6, 7, 5, 6]


@pytest.fixture(scope="module")
def models(cluster, tmp_path_factory):
    """Ours, and that of transformers."""
    folder = tmp_path_factory.mktemp("model")
    reference = save_tiny_model(folder, num_hidden_layers=1, max_position_embeddings=160)
    return tgd.models.load(folder, cluster.devices[:1]), reference


def assert_penalised_as_by_transformers(models, prompt, settings):
    model, reference = models
    expected = reference.generate(torch.tensor([prompt]), max_new_tokens=24, **settings)[0, len(prompt) :].tolist()
    assert list(Generator(model, settings).generate(prompt, 24, {settings["eos_token_id"]})) == expected
    return expected


def penalties(plain):
    """Each of them bites on a model that would say these tokens."""
    return {
        "repetition_penalty": [1.3, 0.5],
        "encoder_repetition_penalty": [8.0],
        "no_repeat_ngram_size": [1, 2],
        "encoder_no_repeat_ngram_size": [1, 2],
        "sequence_bias": [[[[plain[0]], -3.0], [plain[2:4], -9.0], [[plain[1], 8], 9.0]]],
        "bad_words_ids": [[[plain[5]], plain[1:3], [plain[9]]]],
        "suppress_tokens": [[plain[3], 1000]],
        "begin_suppress_tokens": [[plain[0]]],
        "min_length": [22],
        "min_new_tokens": [15],
        "forced_bos_token_id": [9],
        "forced_eos_token_id": [2],
        "exponential_decay_length_penalty": [(2, 1.5)],
    }


@pytest.mark.parametrize("seed", [*range(5), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(5, 100))])
def test_drawn_penalties_give_the_tokens_of_transformers(models, seed):
    prompt = PROMPT[: 1 if seed % 3 == 2 else None]
    plain = greedy(models[1], prompt, 24)
    settings = some(Random(seed), penalties(plain), 0.35) | {"eos_token_id": plain[9]}
    assert_penalised_as_by_transformers(models, prompt, settings)


def test_a_repetition_penalty_costs_one_replay_and_no_upload(cluster, models):
    settings = {"repetition_penalty": 2.0, "eos_token_id": 1000}
    assert assert_penalised_as_by_transformers(models, PROMPT, settings) != greedy(models[1], PROMPT, 24)
    next(tokens := Generator(models[0], settings).generate(PROMPT, 24))
    next(tokens)  # from here on, one step is on its way while the one before is read
    before = cluster.stats()["messages_sent"]
    for _ in range(10):
        next(tokens)
    assert cluster.stats()["messages_sent"] - before == 2 * 10


def test_a_repetition_penalty_has_no_host_wait_for_another(hosts, tmp_path):
    save_tiny_model(tmp_path, num_hidden_layers=2, max_position_embeddings=160)
    model = tgd.models.load(tmp_path, hosts[:2], layers=[1, 1])

    def transfers(settings):
        with tgd.profile(trace := tmp_path / "trace.json", summary=False):
            list(Generator(model, settings).generate(PROMPT, 4))
        return sum(event.get("cat") == "transfer" for event in json.loads(trace.read_text())["traceEvents"])

    assert transfers({"repetition_penalty": 2.0}) == transfers({}) > 0


def test_filters_count_only_in_sampling_where_a_top_k_of_minus_one_is_none():
    def sampling(settings, asked):
        return GenerationConfig.read(settings, 100, bool(asked.temperature)).sampling(asked)

    assert sampling({"top_k": -1, "top_p": 0.5}, Sampling(1.0)) == Sampling(1.0, None, 0.5)
    for key, value in {"top_k": -2, "top_p": 1.5, "min_p": "none"}.items():
        assert sampling({key: value}, Sampling()) == Sampling()
        with pytest.raises(tgd.FormatError, match=key):
            sampling({key: value}, Sampling(1.0))


def test_sampling_takes_a_temperature_and_then_the_models_filters(models):
    model, expected = models[0], greedy(models[1], PROMPT, 8)
    generator = Generator(model, {"do_sample": True, "temperature": 9.0, "typical_p": 0.5})
    assert list(generator.generate(PROMPT, 8, temperature=0, top_k=5, top_p=0.9)) == expected
    with pytest.raises(tgd.FormatError, match="typical_p"):
        generator.generate(PROMPT, 8, temperature=1)
    assert list(Generator(model, {"min_p": 1.0}).generate(PROMPT, 8, temperature=9)) == expected


def test_what_cannot_be_generated_is_named(models):
    for settings in ({"num_beams": 4}, {"stop_strings": "."}, {"repetition_penalty": 0}, {"bad_words_ids": [[100]]}):
        with pytest.raises(tgd.FormatError, match=next(iter(settings))):
            Generator(models[0], settings).generate(PROMPT, 1)
    for prompt in ("w1", [{"role": "user", "content": "w1"}]):
        with pytest.raises(TypeError, match=r"tokenizer\.encode"):
            Generator(models[0]).generate(prompt, 1)


def test_a_long_prompt_reports_how_far_it_is(models):
    prompt, reports = PROMPT * 30, []
    tokens = Generator(models[0]).generate(prompt, 2, report=lambda *report: reports.append(report))
    assert list(tokens) == greedy(models[1], prompt, 2)
    assert reports == [("reading the prompt", 0, 150), ("reading the prompt", 128, 150)]


@pytest.mark.parametrize("is_shared", [True, False])
def test_each_of_two_threads_gets_its_own_tokens_or_an_error(models, is_shared):
    generators, prompts = [Generator(models[0]), Generator(models[0])], [PROMPT, [9, 8, 7, 6]]
    expected = [greedy(models[1], prompt, 6) for prompt in prompts]

    def run(at):
        try:
            return list(generators[0 if is_shared else at].generate(prompts[at], 6)) == expected[at]
        except RuntimeError as error:
            assert is_shared and "another prompt" in str(error)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as pool:
            outcomes = {outcome for _ in range(40) for outcome in pool.map(run, [0, 1])}
    finally:
        sys.setswitchinterval(interval)
    assert outcomes - {None} == {True}


def test_a_signal_handler_cannot_start_a_sequence_in_the_middle_of_a_step(models):
    generator = Generator(models[0])
    before = signal.signal(signal.SIGUSR1, lambda *_: next(generator.generate(PROMPT, 1)))
    try:
        with pytest.raises(RuntimeError, match="signal handler"):
            generator.warm_up(8, report=lambda *_: signal.raise_signal(signal.SIGUSR1))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert list(generator.generate(PROMPT, 3)) == greedy(models[1], PROMPT, 3)
