"""Language models, from a Hugging Face name, a folder or a GGUF file: running, fine-tuning and saving them."""

from tgd.models.decoder import Decoder
from tgd.models.finetuning.adapters import save_adapter
from tgd.models.finetuning.lora import add_lora
from tgd.models.finetuning.saving import save
from tgd.models.generation import Generator
from tgd.models.loading import load
from tgd.models.text.tokenizer import Tokenizer, load_tokenizer

__all__ = ["Decoder", "Generator", "Tokenizer", "add_lora", "load", "load_tokenizer", "save", "save_adapter"]
