"""Training an adapter, against PEFT."""

import copy
import itertools

import numpy as np
import pytest
import torch
from support.adapters import FAMILIES, TOKENS, in_peft, in_transformers, logits_of, randomize
from support.models import greedy, save_tiny_model
from support.reference import assert_same

import tgd
from tgd import Tensor, nn
from tgd.models import add_lora, load, save, save_adapter

pytestmark = pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")


def loss_of(model):
    tokens = Tensor(TOKENS, model.first_device)
    return model(tokens)[:, :-1].sparse_categorical_crossentropy(tokens[:, 1:])


def assert_gradients_are_pefts(model, reference):
    weights = {name.replace(".language_model.", "."): weight for name, weight in reference.named_parameters()}
    theirs = {name: weight.requires_grad_() for name, weight in weights.items() if "lora_" in name}
    reference(torch.tensor(TOKENS), labels=torch.tensor(TOKENS)).loss.backward()
    tgd.jit(lambda: loss_of(model).backward())()
    adapted = {name: layer.adapter for name, layer in model.linears().items() if layer.adapter}
    assert len(theirs) == 2 * len(adapted)
    for name, term in adapted.items():
        for letter, factor in (("A", term.a), ("B", term.b)):
            expected = theirs[f"base_model.model.{name}.lora_{letter}.default.weight"].grad.numpy()
            assert np.linalg.norm(factor.grad.numpy() - expected) < 1e-3 * np.linalg.norm(expected), name


def test_an_adapter_starts_as_no_change_and_peft_gives_its_logits(llama, hosts, tmp_path):
    model = load(llama, hosts[:2])
    parameters = add_lora(model, rank=4, alpha=6, targets=["q_proj", "1.mlp.down_proj"])
    assert [(p.shape, p.device) for p in parameters[::2]] == [
        ((4, 32), hosts[0]),
        ((4, 32), hosts[1]),
        ((4, 64), hosts[1]),
    ]
    trainable = [tensor for tensor in nn.state.get_parameters(model) if tensor.requires_grad is not False]
    assert list(map(id, trainable)) == list(map(id, parameters))
    assert_same(logits_of(model), logits_of(in_transformers(llama)), atol=1e-3)
    randomize(parameters)
    save_adapter(model, tmp_path)
    assert_same(logits_of(model), logits_of(in_peft(llama, tmp_path)), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "split"),
    [(family, "pipeline" if family in ("mistral", "qwen3", "gemma3", "mixtral") else "tensor") for family in FAMILIES]
    + [("llama", "pipeline"), ("gpt2", "pipeline")],
)
def test_each_family_has_pefts_logits_and_gradients_and_merges(hosts, tmp_path, family, split):
    save_tiny_model(tmp_path / "base", family, **FAMILIES[family])
    model = load(tmp_path / "base", hosts[:2], split=split)
    randomize(add_lora(model, rank=4))
    save_adapter(model, tmp_path / "adapter")
    save(model, tmp_path / "merged")
    expected = logits_of(reference := in_peft(tmp_path / "base", tmp_path / "adapter"))
    assert_same(logits_of(model), expected, atol=1e-3)
    assert_same(
        logits_of(load(tmp_path / "base", hosts[:2], adapter=tmp_path / "adapter", split=split)), expected, atol=1e-3
    )
    np.testing.assert_allclose(logits_of(in_transformers(tmp_path / "merged")), expected, atol=1e-3)
    assert_gradients_are_pefts(model, reference)
    adapter = nn.state.get_parameters([layer.adapter for layer in model.linears().values()])
    assert {id(tensor) for tensor in nn.state.get_parameters(model) if tensor.grad is not None} == set(map(id, adapter))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "split"), [*itertools.product(["llama", "gpt2"], ["pipeline", "tensor"]), ("qwen3_moe", "pipeline")]
)
def test_gradients_pass_through_quantised_weights(hosts, tmp_path, family, split):
    """The reference has the weights that the blocks stand for."""
    save_tiny_model(tmp_path / "base", family, **FAMILIES[family])
    model = load(tmp_path / "base", hosts[:2], split=split, quantize="q4_0")
    save(model, tmp_path / "unpacked")
    randomize(add_lora(model, rank=4))
    save_adapter(model, tmp_path / "adapter")
    model.blocks[0].attention_norm.weight.requires_grad_()  # or the first products take activations of 8 bits
    assert_gradients_are_pefts(model, in_peft(tmp_path / "unpacked", tmp_path / "adapter"))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"split": "tensor"}, {"quantize": "q8_0"}])
def test_training_teaches_a_generator_that_was_made_before(llama, hosts, tmp_path, options):
    model = load(llama, hosts[:2], **options)
    for weight in nn.state.get_parameters(model):
        weight.requires_grad_(False)  # so that nothing but the adapter is new to the generator's graphs
    generator, [tokens] = tgd.models.Generator(model), TOKENS
    assert list(generator.generate(tokens[:2], 10)) != tokens[2:]
    Tensor.manual_seed(0)
    optimizer = nn.optim.AdamW(add_lora(model, targets=["o_proj", "up_proj", "lm_head"], dropout=0.05), lr=0.02)

    @tgd.jit
    @Tensor.train()
    def step():
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(60):
        step()
    save_adapter(model, tmp_path)
    others = model, copy.deepcopy(model), load(llama, hosts[:2], adapter=tmp_path, **options)
    for each in (generator, *map(tgd.models.Generator, others)):
        assert list(each.generate(tokens[:2], 10)) == tokens[2:]
    assert greedy(in_peft(llama, tmp_path), tokens[:2], 10) == tokens[2:]


def test_dropout_is_only_for_training(llama, hosts):
    model = load(llama, hosts[:1])
    randomize(add_lora(model, rank=4, targets="q_proj", dropout=0.5))
    term, x = model.linears()["model.layers.0.self_attn.q_proj"].adapter, np.ones((1, 12, 32), np.float32)
    assert_same(term(Tensor(x)), 4 * x @ term.a.numpy().T @ term.b.numpy().T, atol=1e-5)
    with Tensor.train():
        assert len(np.unique(term(Tensor(x)).numpy()[0], axis=0)) == 12


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"rank": 0}, "rank"),
        ({"rank": 2.5}, "rank"),
        ({"alpha": float("nan")}, "alpha"),
        ({"dropout": 1}, "dropout"),
        ({"targets": []}, "targets is empty"),
        ({"targets": ["q_proj", "c_attn"]}, "'c_attn' names no layer of this model, which has .*q_proj, k_proj"),
        ({"targets": ["proj"]}, "'proj' names no layer"),
        ({"targets": ["embed_tokens"]}, "model.embed_tokens, which cannot take an adapter"),
        ({"targets": ".*(q_proj"}, "not a regular expression"),
    ],
)
def test_a_bad_request_leaves_the_model_as_it_was(llama, hosts, tmp_path, options, words):
    model = load(llama, hosts[:1])
    with pytest.raises(ValueError, match=words):
        add_lora(model, **options)
    assert model.embedding.requires_grad is None
    with pytest.raises(ValueError, match="no adapter"):
        save_adapter(model, tmp_path)


def test_a_second_adapter_is_refused(llama, hosts):
    add_lora(model := load(llama, hosts[:1]), rank=4, targets="q_proj")
    with pytest.raises(ValueError, match="has an adapter already"):
        add_lora(model)


@pytest.mark.parametrize(
    ("target", "words"), [("down_proj", "experts.0.down_proj.*mlp.down_proj"), ("gate", "mlp.gate,")]
)
def test_experts_and_routers_are_refused_by_name(hosts, tmp_path, target, words):
    save_tiny_model(tmp_path, "qwen3_moe", **FAMILIES["qwen3_moe"])
    with pytest.raises(ValueError, match=words):
        add_lora(load(tmp_path, hosts[:1]), targets=[target])
