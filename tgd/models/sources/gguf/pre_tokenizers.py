"""How each byte-level vocabulary splits text into words, before their bytes are merged.

A GGUF file only names its way, in tokenizer.ggml.pre. Where llama.cpp departs from a model's own pattern, so do these.
"""

from __future__ import annotations

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each splits the pieces that the one before has left
    takes_whole_words: bool = False  # a word that is a token is taken, whatever the merges would make of it
    adds_bos: bool = False  # unless the file says


_ENDING = r"'(?:[sSdDmMtT]|[lL][lL]|[vV][eE]|[rR][eE])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS, _ASCII_DIGITS = r"\p{N}", r"\p{N}{1,3}", "[0-9]{3}"
_EASTERN = r"[\u0800-\u9fa5\uac00-\ud7ff&&\S]+"
# The letters that had a case in Unicode 10, but for those of mathematics.
_CASED = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\u0560\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab6f"
    r"\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1df2a}]]"
)


def _by_letters(digits: str) -> tuple[str]:
    return (rf"{_ENDING}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _by_case(digits: str, ending: str = "") -> tuple[str]:
    """A capital starts a new word. To llama.cpp, letters beyond ASCII are of both cases."""
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?{_CASED}+",
    r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+",
    r"\s+\z",
    _EASTERN,
    r"\p{N}+",
)
_DEEPSEEK_V3 = (
    _DIGITS,
    r"[\u4e00-\u9fa5\u3040-\u30ff]+",
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)
_BY_NAMES = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", _ASCII_DIGITS)),
    "gpt-2 phi-2 mpt olmo jais trillion gigachat mellum a.x-4.0 exaone4 granite-docling": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": PreTokenizer((_DIGIT, _GPT2)),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2": PreTokenizer(_by_letters(_DIGITS), True, True),
    "dbrx smaug-bpe": PreTokenizer(_by_letters(_DIGITS)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo hunyuan": PreTokenizer(_by_letters(_DIGIT)),
    "tekken pixtral": PreTokenizer(_by_case(_DIGIT), True, True),
    "gpt-4o llama4 kanana2": PreTokenizer(_by_case(_DIGITS, f"(?:{_ENDING})?")),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, _ASCII_DIGITS)),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EASTERN, _DIGIT)),
    "deepseek-v3 hunyuan-dense": PreTokenizer(_DEEPSEEK_V3),
    "seed-coder": PreTokenizer((rf"{_ENDING}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}",)),
    "poro-chat bloom gpt3-finnish": PreTokenizer((words := r" ?[^(\s|.,!?…。，、।۔،)]+",)),
    "viking": PreTokenizer((words, _DIGIT)),
}
PRE_TOKENIZERS = {name: way for names, way in _BY_NAMES.items() for name in names.split()}
