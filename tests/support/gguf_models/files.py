"""The small GGUF files that llama.cpp wrote, what it made of them, and changed copies of them."""

import functools
from pathlib import Path

import gguf
import numpy as np

FIXTURES = Path(__file__).parents[2] / "fixtures" / "gguf"
PROMPT = [1, 290, 17, 301, 5, 277, 263, 99, 310, 42, 281, 270]
TEXTS = [
    "Hello world, it's HelloWorld's turn: I'LL say don't, we've\tsaid 'twas so!!\n",
    " Voilà, déjà ÉTÉ éTé naïve straße e\u0301te\u0301 привет Мир 你好，世界。こんにちは 한국어 ქართული",
    "1 12 123 1234 12345 3.14159 x2y22 ٣٤٥٦ ²½ $100,000 <=> a_b|c `d` ~/e/\n/f",
    "🦙 ok👍🏽 👨‍👩‍👧 (ℝ) “so” ！",
    "a  b   c    d" + " " * 37 + "e \n \n\n\r\n\t\t f\u00a0\u00a0g\u3000h  ",
    "<s>a</s> b<|im_start|>user\n<tool>  c<|im_end|>\n<|endoftext|><tool",
    " ",
    "",
]


def fixture(name):
    return FIXTURES / f"{name}.gguf"


@functools.cache
def references():
    with np.load(FIXTURES / "references.npz") as arrays:
        return dict(arrays)


def joined(tokens_of_texts):
    return [token for tokens in tokens_of_texts for token in (*tokens, -1)]


@functools.cache
def contents(path):
    """The keys and the tensors, as the gguf package reads them."""
    reader = gguf.GGUFReader(path)
    keys = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return keys, {tensor.name: (np.array(tensor.data), tensor.tensor_type) for tensor in reader.tensors}


def rewritten(source, target, keys=(), tensors=()):
    """A copy with these keys, and these tensors as arrays or as (bytes, type). One that is None is left out."""
    old_keys, old_tensors = contents(source)
    keys = {key: value for key, value in (old_keys | dict(keys)).items() if value is not None}
    writer = gguf.GGUFWriter(target, keys.pop("general.architecture"))
    for key, value in keys.items():
        is_count = type(value) is int and value >= 0
        kind = ("UINT64" if value >> 32 else "UINT32") if is_count else gguf.GGUFValueType.get_type(value).name
        writer.add_key_value(key, value, gguf.GGUFValueType[kind])
    writer.data_alignment = keys.get("general.alignment", 32)
    for name, tensor in (old_tensors | dict(tensors)).items():
        if tensor is not None:
            data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
