"""Between text and a model's tokens."""

from tgd.models.text.tokenizer import Tokenizer, load_tokenizer

__all__ = ["Tokenizer", "load_tokenizer"]
