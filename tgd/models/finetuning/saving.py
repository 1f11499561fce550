"""Writes a model as a folder that transformers loads."""

from __future__ import annotations

import functools
import itertools
import math
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tgd.client.files import Entry
from tgd.client.lazy.tracing import forbid_in_capture
from tgd.client.tensor import Tensor
from tgd.models.decoder import Decoder
from tgd.models.finetuning.conversion import float_type, rounded
from tgd.models.finetuning.folders import draft_folder, write_file, write_json
from tgd.models.finetuning.peft_config import CONFIG as ADAPTER_CONFIG
from tgd.models.finetuning.peft_names import is_text_part
from tgd.models.finetuning.shards import WEIGHT_FILES, write_shards
from tgd.models.formats import Array
from tgd.models.layers.low_rank import LowRank
from tgd.models.matrices import Matrix, Packed
from tgd.models.sources import open_source
from tgd.models.weights import HEAD
from tgd.runtime import dtypes
from tgd.runtime.dtypes import DType, DTypeLike
from tgd.runtime.errors import FormatError

_PIECE = 1 << 22  # weights that are read from a device at a time
_GENERATION = "generation_config.json"
_TOKENIZER_FILES = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab)\.json"
    r"|tokenizer\.model|merges\.txt|chat_template\.jinja|additional_chat_templates"
)


class _Weight(NamedTuple):
    name: str
    matrix: Matrix
    term: LowRank | None  # to merge into it
    is_transposed: bool  # stored as (inputs, outputs)

    @property
    def shape(self) -> tuple[int, ...]:
        shape = tuple(map(int, self.matrix.shape))
        return shape[::-1] if self.is_transposed and isinstance(self.matrix, Packed) else shape

    @property
    def exact_type(self) -> DType:
        return dtypes.float32 if self.term or isinstance(self.matrix, Packed) else self.matrix.dtype


def save(
    model: Decoder, folder: str | os.PathLike[str], *, dtype: DTypeLike | None = None, shard_bytes: int = 4 << 30
) -> None:
    """Writes the model, with its config, tokenizer and chat template, as a folder that transformers and tgd both load.

    An adapter is merged into the saved weights, and the model itself stays as it is. Each weight keeps its type, but
    one that is quantised or has an adapter becomes float32, so that nothing is rounded. `dtype` sets one type for all.
    The weights pass through the client a piece at a time, into files of up to `shard_bytes`.

    It replaces an earlier model in the folder only once the new one is whole. Other files there are left alone.
    """
    forbid_in_capture("saves a model")
    if not isinstance(model, Decoder):
        raise TypeError(f"save takes a model from tgd.models.load, and then a folder; not a {type(model).__name__}")
    folder, kind = Path(folder).expanduser(), float_type(dtype)
    if shard_bytes < 1:
        raise ValueError(f"shard_bytes is a positive number, not {shard_bytes}")
    if (folder / ADAPTER_CONFIG).exists():
        raise ValueError(f"{folder} holds an adapter, which transformers would add to a model there: save elsewhere")
    tokenizer = _tokenizer_files(model)
    entries = [Entry(weight.name, kind or weight.exact_type, weight.shape) for weight in _weights(model)]

    def is_outdated(name: str) -> bool:
        is_of_tokenizer = bool(tokenizer and _TOKENIZER_FILES.fullmatch(name))
        return is_of_tokenizer or name == _GENERATION or bool(WEIGHT_FILES.fullmatch(name))

    with draft_folder(folder, is_outdated) as draft:
        write_json(draft / "config.json", _config(model, entries))
        if model.generation_config != model.origin.config:  # or those settings are in config.json
            write_json(draft / _GENERATION, model.generation_config)
        for name, contents in tokenizer.items():
            write_file(draft / name, contents)
        # The weights are listed again, since a rearranged one stays on its device for as long as it is held.
        pieces = (_pieces(weight, entry.dtype) for weight, entry in zip(_weights(model), entries))
        write_shards(draft, entries, pieces, shard_bytes)


def _weights(model: Decoder) -> Iterator[_Weight]:
    layers = {f"{name}.weight": layer for name, layer in model.linears().items()}
    # An adapter on the output layer is not one on the embedding, even if the two are tied.
    untied = [(HEAD, model.head)] if model.head is model.embedding and model.lm_head.adapter else []
    for name, matrix in itertools.chain(model.stored_weights(), untied):
        layer = layers.get(name)
        term = layer.adapter if layer and isinstance(layer.adapter, LowRank) else None
        yield _Weight(name, matrix, term, bool(layer and layer.is_transposed))


def _pieces(weight: _Weight, dtype: DType) -> Iterator[Array]:
    """Runs of its rows. The client merges an adapter, which then needs neither memory nor kernels on a device."""
    matrix, (count, *others) = weight.matrix, weight.shape
    if weight.is_transposed and isinstance(matrix, Packed):
        matrix = matrix.T
    if term := weight.term:
        a, b = term.a.numpy().astype(np.float32), term.b.numpy().astype(np.float32) * np.float32(term.scale)
        left, right = (a.T, b.T) if weight.is_transposed else (b, a)
    step = max(1, _PIECE // math.prod(others))
    for first in range(0, count, step):
        end = min(first + step, count)
        if step < count:  # a tensor of indices, unlike a slice, needs no new kernel for each run
            rows = matrix[Tensor(np.arange(first, end, dtype=np.int32), matrix.device)].numpy()
        else:
            rows = (matrix.unpack() if isinstance(matrix, Packed) else matrix).numpy()
        yield rounded(rows.astype(np.float32) + left[first:end] @ right if term else rows, dtype, weight.name)


def _config(model: Decoder, entries: list[Entry]) -> dict[str, Any]:
    config = dict(model.origin.config)
    if is_text_part(config):
        architectures = config.get("architectures") or []
        tokens = {key: value for key, value in config.items() if re.fullmatch("(bos|eos|pad)_token_id", key)}
        config = tokens | config["text_config"] | {"model_type": f"{config['model_type']}_text"}
        config.pop("final_logit_softcapping", None)  # which only a model for text alone would apply
        config["architectures"] = [name.replace("ConditionalGeneration", "CausalLM") for name in architectures]
    config.pop("transformers_weights", None)
    widest = functools.reduce(dtypes.promote, (entry.dtype for entry in entries)).name
    is_tied = all(entry.name != HEAD for entry in entries)
    return config | {"dtype": widest, "torch_dtype": widest, "tie_word_embeddings": is_tied}  # the second for version 4


def _tokenizer_files(model: Decoder) -> dict[str, bytes]:
    """Trained weights are worth saving even if the place that the model came from is gone."""
    try:
        return open_source(model.origin.name).tokenizer_files()
    except (FormatError, OSError) as error:
        warnings.warn(f"the model is saved without its tokenizer: {error}", stacklevel=3)
        return {}
