"""Many requests at once on real daemons, against transformers one at a time."""

import contextlib
import queue
import random
import signal
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from support.daemons import eventually, family, serving
from support.models import greedy, save_tiny_model

import tgd
from tgd.models.kernels.paging import PAGE
from tgd.models.loading import Loader
from tgd.models.sampling import Sampling, draw
from tgd.models.serving.deployment import Limits
from tgd.models.serving.picking import rate
from tgd.models.serving.requests import Request
from tgd.models.serving.service import Service, Unavailable

CONTEXT = 4 * PAGE
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 3.0, 4.0, 5.0]}


class Asked:
    def __init__(self, service, prompt, count, **settings):
        self._heard, self.tokens = queue.SimpleQueue(), []
        self.job = service.submit(Request(prompt, count, **settings), self._heard.put)

    def wait(self, count=None):
        while len(self.tokens) != count and not (self.tokens and self.tokens[-1].ending):
            if isinstance(token := self._heard.get(timeout=120), Exception):
                raise token
            self.tokens.append(token)
        return [token.id for token in self.tokens]


def crowd(count):
    """Prompts of many lengths, of which some start alike."""
    pick = random.Random(count)
    starts = [[pick.randrange(100) for _ in range(2 * PAGE + 20)] for _ in range(3)]
    return [([*pick.choice(starts)[: pick.randint(1, 2 * PAGE + 20)], n], pick.randint(1, 30)) for n in range(count)]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return folder, save_tiny_model(folder, max_position_embeddings=CONTEXT)


@pytest.fixture(scope="module")
def service(tiny):
    with Service(Loader(tiny[0]), Limits(4, cache_tokens=4096), lambda: tgd.local(2)) as service:
        yield service


def test_answers_are_the_same_in_a_crowd_and_from_the_cache_with_no_new_kernel(tiny, service):
    cases, stats = crowd(12), service._deployment.cluster.stats
    expected, compiles = [greedy(tiny[1], *case) for case in cases], stats()["compiles"]
    for _ in range(2):
        asked = [Asked(service, *case) for case in cases]
        noise = [
            Asked(service, [5], 9, sampling=Sampling(0.5 + n, n + 2, 0.9 - n / 9), presence_penalty=n) for n in (0, 1)
        ]
        assert [each.wait() for each in asked] == expected
        assert [len(each.wait()) for each in noise] == [9, 9]
    assert [each.job.cached_tokens for each in asked] == [len(prompt) - 1 for prompt, _ in cases]
    assert stats()["compiles"] == compiles
    eventually(lambda: service.status().pages_held == 0)


def test_a_seed_gives_the_same_draws_alone_and_in_a_crowd(service):
    def ask(seed):
        return Asked(service, [7, 8], 20, sampling=Sampling(2.0, top_p=0.95), seed=seed, frequency_penalty=0.5)

    alone = [ask(seed).wait() for seed in range(4)]
    assert [each.wait() for each in list(map(ask, range(4)))] == alone
    assert len(set(map(tuple, alone))) == 4


def test_penalties_biases_and_logprobs_follow_their_formulas(tiny, service):
    prompt, bias = [3, 4, 5, 6, 3], {9: 2.5, 11: -100.0}
    settings = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.7, "logit_bias": bias}
    other, asked = Asked(service, [9], 40), Asked(service, prompt, 30, logprobs=3, **settings)
    made = asked.wait()
    rows = tiny[1](torch.tensor([prompt + made])).logits[0, len(prompt) - 1 :].detach()
    for at, (token, logits) in enumerate(zip(asked.tokens, rows)):
        rated = logits.log_softmax(-1)
        assert token.logprob == pytest.approx(float(rated[token.id]), abs=1e-3)
        assert [id for id, _ in token.likeliest] == rated.topk(3).indices.tolist()
        logits[list(bias)] += torch.tensor(list(bias.values()))
        for id in {*prompt, *made[:at]}:
            logits[id] *= 1.3 if logits[id] < 0 else 1 / 1.3
        for id, count in Counter(made[:at]).items():
            logits[id] -= 0.4 + 0.7 * count
        assert token.id == int(logits.argmax())
    assert other.wait() == greedy(tiny[1], [9], 40)


@pytest.mark.parametrize(
    "sampling", [Sampling(1.0), Sampling(0.7, 5), Sampling(1.5, None, 0.6), Sampling(2.0, 30, 0.9, 0.3)]
)
def test_draws_follow_the_distribution_that_transformers_would_sample(cluster, sampling):
    logits, count = np.random.default_rng(0).normal(0, 2, (1, 77)).astype(np.float32), 500
    settings = np.array([sampling.settings((n + 0.5) / count) for n in range(count)], np.float32)
    drawn = draw(tgd.Tensor(logits.repeat(count, 0)), tgd.Tensor(settings)).numpy().ravel()
    scores = torch.tensor(logits)
    for name, value in zip(("Temperature", "TopK", "TopP", "MinP"), sampling):
        scores = getattr(transformers, f"{name}LogitsWarper")(value)(None, scores) if value else scores
    expected = scores.softmax(-1)[0].numpy()
    assert np.abs(np.bincount(drawn, minlength=77) / count - expected).max() <= 1.01 / count
    assert expected[drawn].min() > 0


@pytest.mark.parametrize(
    ("kind", "settings", "split"),
    [
        ("gemma2", {"sliding_window": PAGE // 2 + 1}, "pipeline"),
        pytest.param("llama", {}, "tensor", marks=pytest.mark.slow),
        pytest.param("qwen3_moe", {}, "pipeline", marks=pytest.mark.slow),
        pytest.param(
            "gpt2", {"n_embd": 32, "n_head": 4, "n_layer": 2, "vocab_size": 100}, "pipeline", marks=pytest.mark.slow
        ),
    ],
)
def test_requests_that_lose_their_pages_are_computed_again(tmp_path, kind, settings, split):
    model = save_tiny_model(tmp_path, kind, max_position_embeddings=CONTEXT, **settings)
    cases = [([n + 2] * (PAGE - 3), PAGE + 9) for n in range(4)] + crowd(5)
    with Service(Loader(tmp_path, split=split), Limits(4, cache_tokens=CONTEXT), lambda: tgd.local(2)) as service:
        asked = [Asked(service, *case) for case in cases]
        assert [each.wait() for each in asked] == [greedy(model, *case) for case in cases]
        assert service.status().preemptions > 0


@pytest.mark.slow
def test_long_rope_switches_for_each_request_as_it_would_alone(tmp_path):
    settings = {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 40}
    save_tiny_model(tmp_path, "phi3", max_position_embeddings=CONTEXT, **settings)
    cases = [(list(range(2, length)), 25) for length in (5, 30, 41, 42, 43, 90)]
    with tgd.local(1):
        generator = tgd.models.Generator(tgd.models.load(tmp_path))
        alone = [list(generator.generate(*case)) for case in cases]
    with Service(Loader(tmp_path), Limits(4), lambda: tgd.local(1)) as service:
        assert [each.wait() for each in [Asked(service, *case) for case in cases]] == alone


@pytest.mark.parametrize(
    ("victim", "blow", "split"),
    [
        (0, signal.SIGKILL, "pipeline"),
        (1, signal.SIGSTOP, "pipeline"),
        pytest.param(1, signal.SIGKILL, "tensor", marks=pytest.mark.slow),
    ],
)
def test_a_lost_host_costs_a_pause_and_not_the_answer(tiny, victim, blow, split):
    with contextlib.ExitStack() as stack:
        processes, addresses = zip(*(stack.enter_context(serving()) for _ in range(2)))
        service = Service(Loader(tiny[0], split=split), Limits(2), lambda: tgd.connect(*addresses, timeout=3))
        stack.enter_context(service)
        drawn = {"sampling": Sampling(1.0), "seed": 3, "presence_penalty": 1.0}
        expected = [greedy(tiny[1], [4, 5], 3 * PAGE), Asked(service, [6], 3 * PAGE, **drawn).wait()]
        doomed = [processes[victim], *family(processes[victim].pid)]
        stack.callback(lambda: [process.kill() for process in doomed if blow == signal.SIGSTOP])
        heard = []

        def strike(token):  # in the service's thread, so that the answers cannot end first
            heard.append(token)
            for process in doomed if len(heard) == 5 else ():
                process.send_signal(blow)

        service.submit(Request([4, 5], 3 * PAGE), strike)
        assert Asked(service, [6], 3 * PAGE, **drawn).wait() == expected[1]
        eventually(lambda: heard[-1].ending)
        assert [token.id for token in heard] == expected[0]
        assert (service.status().recoveries, len(service.status().devices)) == (1, 1)


def test_no_token_is_lost_if_a_host_dies_while_its_logits_are_read(tiny, monkeypatch):
    with contextlib.ExitStack() as stack:
        processes, addresses = zip(*(stack.enter_context(serving()) for _ in range(2)))
        service = stack.enter_context(Service(Loader(tiny[0]), Limits(2), lambda: tgd.connect(*addresses)))

        def rate_after_a_death(*args):
            doomed = [processes[0], *family(processes[0].pid)]
            for process in doomed:
                process.kill()
            monkeypatch.undo()
            return rate(*args)

        monkeypatch.setattr("tgd.models.serving.batcher.rate", rate_after_a_death)
        assert Asked(service, [4, 5], 9, logprobs=1).wait() == greedy(tiny[1], [4, 5], 9)
        assert service.status().recoveries == 1


def test_with_no_host_left_it_says_why_and_resumes_when_one_returns(tiny):
    with contextlib.ExitStack() as stack:
        process, address = stack.enter_context(serving())
        service = stack.enter_context(Service(Loader(tiny[0]), Limits(1), lambda: tgd.connect(address, timeout=2)))
        process.kill()
        eventually(lambda: service.status().problem)
        with pytest.raises(Unavailable, match=address.rpartition("/")[2]):
            Asked(service, [4], 3)
        stack.enter_context(serving("--listen", address, "--insecure", "--cpu-devices", "1"))
        eventually(lambda: not service.status().problem, 60)
        assert Asked(service, [4], 9).wait() == greedy(tiny[1], [4], 9)


def test_a_short_context_needs_only_its_own_memory(tmp_path):
    model = save_tiny_model(tmp_path, max_position_embeddings=4096, head_dim=256)
    with serving("--listen", "127.0.0.1:0", "--insecure", "--cpu-devices", "1", "--memory-limit", "10M") as (
        _,
        address,
    ):
        with pytest.raises(tgd.OutOfMemory, match="2048 positions"):
            Service(Loader(tmp_path), Limits(1), lambda: tgd.connect(address))
        with Service(Loader(tmp_path), Limits(1, PAGE), lambda: tgd.connect(address)) as service:
            assert Asked(service, [4, 5], 9).wait() == greedy(model, [4, 5], 9)
