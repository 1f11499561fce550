"""Published models, with no change but the device."""

import copy

import pytest
import torch
import transformers
from support.torch_models import assert_close, assert_same, moved

import tgd

TEXT = "translate English to German: The capital of France is"


def _generated(model, inputs):
    return model.generate(**inputs, max_new_tokens=8, do_sample=False)


def test_a_tiny_llama_generates_across_hosts_and_is_saved(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=3, tie_word_embeddings=True, **sizes)
    model, tokens = transformers.LlamaForCausalLM(config), torch.randint(3, 64, (1, 4))
    settings = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(tokens, **settings)
    spread = tgd.torch.distribute(copy.deepcopy(model), [0, 2])
    assert_close(spread.generate(tokens.to(spread.device), **settings).logits, expected.logits)
    spread.save_pretrained(tmp_path)
    assert_close(transformers.LlamaForCausalLM.from_pretrained(tmp_path).state_dict(), model.state_dict(), 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "google-t5/t5-small"])
def test_text_is_generated(name):
    kind = transformers.AutoModelForSeq2SeqLM if "t5" in name else transformers.AutoModelForCausalLM
    inputs = dict(transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt"))
    assert_same(_generated, kind.from_pretrained(name, dtype=torch.float32), inputs)


@pytest.mark.slow
def test_whisper_transcribes():
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    assert_same(_generated, model, {"input_features": torch.randn(1, 80, 3000)})


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-uncased", "google/vit-base-patch16-224", "microsoft/resnet-50"]
)
@torch.no_grad()
def test_an_encoder_gives_the_cpus_values_and_so_does_its_compiled_form(name):
    if "bert" in name:
        model, tokenizer = (
            transformers.AutoModel.from_pretrained(name),
            transformers.AutoTokenizer.from_pretrained(name),
        )
        inputs = dict(tokenizer([TEXT, "Paris"], padding=True, return_tensors="pt"))
    else:
        model = transformers.AutoModelForImageClassification.from_pretrained(name)
        inputs = {"pixel_values": torch.rand(1, 3, 224, 224)}
    assert_same(lambda model, inputs: model(**inputs)[0], model, inputs, tolerance=1e-4)
    assert_close(torch.compile(model, backend="tgd")(**inputs)[0], model(**inputs)[0], 1e-4)


@pytest.mark.slow
def test_distilbert_is_fine_tuned():
    """It has no dropout here, since the CPU draws other numbers."""
    name, rates = (
        "distilbert/distilbert-base-uncased",
        dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), 0),
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, **rates).train()
    texts = ["a wonderful film", "dull, and far too long", "I loved it", "awful"]
    batch = dict(transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt"))

    def fine_tune(model):
        optimizer, losses = torch.optim.AdamW(model.parameters(), 5e-5), []
        schedule = transformers.get_linear_schedule_with_warmup(optimizer, 1, 8)
        for _ in range(6):
            loss = model(**moved(batch | {"labels": torch.tensor([1, 0, 1, 0])}, model.device)).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step(), schedule.step(), optimizer.zero_grad()
            losses.append(loss.item())
        assert losses[-1] < 0.9 * losses[0]
        return losses

    assert_same(fine_tune, model, tolerance=1e-4)
