"""Language models: the Llama family and GPT-2, from a Hugging Face name or a folder."""

from tgd.models.decoder import Decoder
from tgd.models.generation import Generator
from tgd.models.loading import load
from tgd.models.text.tokenizer import Tokenizer, load_tokenizer

__all__ = ["Decoder", "Generator", "Tokenizer", "load", "load_tokenizer"]
