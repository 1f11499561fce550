"""Embeds sentences with sentence-transformers/all-MiniLM-L6-v2, a BERT: `python examples/bert.py [SENTENCE ...]`.

It prints how alike the first sentence is to each other. It runs on $TGD_HOSTS if that is set, and else on this machine.
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tgd
from tgd import Tensor

MODEL, LAYERS, HEADS, MAX_TOKENS = "sentence-transformers/all-MiniLM-L6-v2", 6, 12, 256
SENTENCES = [
    "The cat sleeps on the windowsill.",
    "A kitten is having a nap by the window.",
    "The dog barks at the postman.",
    "Interest rates rose for the third time this year.",
]

Weights = dict[str, Tensor]


class Affine:
    """A linear layer or a layer norm, by the shape of its weight."""

    def __init__(self, weights: Weights, name: str) -> None:
        self.weight, self.bias = weights[f"{name}.weight"], weights[f"{name}.bias"]

    def __call__(self, x: Tensor) -> Tensor:
        if self.weight.ndim == 2:
            return x.linear(self.weight.T, self.bias)
        return x.layernorm(eps=1e-12).linear(self.weight, self.bias)


class Layer:
    def __init__(self, weights: Weights, name: str) -> None:
        self.projections = [Affine(weights, f"{name}.attention.self.{part}") for part in ("query", "key", "value")]
        self.output = Affine(weights, f"{name}.attention.output.dense")
        self.attention_norm = Affine(weights, f"{name}.attention.output.LayerNorm")
        self.up = Affine(weights, f"{name}.intermediate.dense")
        self.down = Affine(weights, f"{name}.output.dense")
        self.norm = Affine(weights, f"{name}.output.LayerNorm")

    def __call__(self, x: Tensor, mask: Tensor) -> Tensor:
        q, k, v = (project(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for project in self.projections)
        mixed = q.scaled_dot_product_attention(k, v, mask[:, None, None]).transpose(1, 2).flatten(2)
        x = self.attention_norm(x + self.output(mixed))
        return self.norm(x + self.down(self.up(x).gelu("none")))


class Bert:
    def __init__(self, device: tgd.Device | None = None) -> None:
        weights = tgd.load(hf_hub_download(MODEL, "model.safetensors"), device)
        self.words, self.positions, self.segments = (
            weights[f"embeddings.{kind}_embeddings.weight"] for kind in ("word", "position", "token_type")
        )
        self.norm = Affine(weights, "embeddings.LayerNorm")
        self.layers = [Layer(weights, f"encoder.layer.{number}") for number in range(LAYERS)]

    def hidden(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """A vector for each of the (batch, length) tokens. The mask is false where they are only padding."""
        x = self.norm(self.words[tokens] + self.positions[: tokens.shape[1]] + self.segments[0])
        for layer in self.layers:
            x = layer(x, mask)
        return x

    def __call__(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """A unit vector for each sentence, in the direction of its tokens' mean."""
        return mask.unsqueeze(-1).where(self.hidden(tokens, mask), 0).sum(1).normalize()


def tokenize(sentences: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The tokens and their mask. Lengths are rounded up, so that a few captured graphs serve all sentences."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_truncation(MAX_TOKENS)
    tokenizer.enable_padding(pad_to_multiple_of=16)
    encoded = tokenizer.encode_batch(sentences)
    return np.int32([each.ids for each in encoded]), np.bool_([each.attention_mask for each in encoded])


if __name__ == "__main__":
    sentences = sys.argv[1:] or SENTENCES
    embed = tgd.jit(Bert(), precompute=True)
    vectors = embed(*map(Tensor, tokenize(sentences))).numpy()
    for sentence, likeness in zip(sentences, vectors @ vectors[0]):
        print(f"{likeness:5.2f}  {sentence}")
