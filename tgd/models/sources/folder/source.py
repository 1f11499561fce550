"""A folder as a source."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

from tgd.client import files
from tgd.client.cluster import Device
from tgd.client.tensor import Tensor
from tgd.models.families import Family
from tgd.models.hub import ModelFiles
from tgd.models.progress import Report
from tgd.models.quantizing import quantized
from tgd.models.sources.folder.tokenizer import read_vocabulary
from tgd.models.sources.interface import Source, Vocabulary
from tgd.models.stored_weights import stored_in
from tgd.runtime.errors import FormatError

log = logging.getLogger("tgd")

_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",  # which llama.cpp's converter takes
    "chat_template.jinja",
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
)


class Folder(Source):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._files = ModelFiles(name)

    def config(self) -> dict[str, Any]:
        if not self._files.find("config.json") and self._files.find("adapter_config.json"):
            raise FormatError(f"{self.name} is an adapter, not a model: name its model, and give this as the adapter")
        return self._files.settings("config.json", is_required=True)

    def generation_config(self) -> dict[str, Any]:
        """Older models keep these settings in config.json."""
        has_own = self._files.find("generation_config.json")
        return self._files.settings("generation_config.json" if has_own else "config.json")

    def download(self) -> None:
        self._files.weights()

    def tensors(self, family: Family, device: Device, quantize: str | None, report: Report) -> dict[str, Tensor]:
        tensors = files.load(self._files.weights(), device)
        if family.tie_word_embeddings and "head" in map(family.role, tensors):
            family.tie_word_embeddings = not self._has_own_head(family)
        if quantize:
            tensors |= files.load(quantized(self._files.shards(), quantize, family.inputs_axis, report), device)
        return tensors

    def vocabulary(self) -> Vocabulary:
        return read_vocabulary(self._files)

    def chat_template(self, names: Sequence[str]) -> str | None:
        """Any in files replace all of those in tokenizer_config.json."""
        settings = self._files.settings("tokenizer_config.json")
        if settings.get("sanitize_control_tokens"):
            raise FormatError(f"tokenizer_config.json of {self.name} sets sanitize_control_tokens, which tgd cannot do")
        filenames = *(f"additional_chat_templates/{name}.jinja" for name in names), "chat_template.jinja"
        if filename := next(filter(self._files.find, filenames), None):
            if not (text := self._files.text(filename)):
                raise FormatError(f"{filename} of {self.name} is empty")
            return text
        templates = settings.get("chat_template")
        if isinstance(templates, list):
            templates = {each.get("name"): each.get("template") for each in templates if isinstance(each, dict)}
        template = next(filter(None, map(templates.get, names)), None) if isinstance(templates, dict) else templates
        return template if isinstance(template, str) else None

    def tokenizer_files(self) -> dict[str, bytes]:
        return {name: path.read_bytes() for name in _TOKENIZER_FILES if (path := self._files.find(name))}

    def stop_tokens(self) -> set[int]:
        unused = self._files.settings("config.json").get("eos_token_id")
        if unused is not None and self.generation_config().get("eos_token_id") is None:
            log.warning(
                "generation_config.json of %s has no eos_token_id, so as in transformers no token ends the text. "
                'To stop at that of config.json, add it there: "eos_token_id": %s',
                self.name,
                unused,
            )
        return super().stop_tokens()

    def _has_own_head(self, family: Family) -> bool:
        """Fine-tuning can part the output layer from the embedding, and leave the config saying that they are tied."""
        stored = {family.role(each.name): each for each in stored_in(self._files.shards())}
        return "embedding" in stored and not stored["embedding"].equals(stored["head"])
