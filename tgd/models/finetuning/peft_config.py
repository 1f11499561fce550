"""PEFT's adapter_config.json: which layers have an adapter, and with what rank and scale."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from tgd.runtime.errors import FormatError

T = TypeVar("T")
Rank = Annotated[int, Meta(gt=0)]

CONFIG = "adapter_config.json"
ALL_LINEAR = "all-linear"

# Notes on where an adapter came from, and details of methods that another setting has to turn on.
# PEFT itself sets `fan_in_fan_out` by the kind of layer, whatever the file says.
_WITHOUT_EFFECT = {
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision", "runtime_config"),
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
    *("fan_in_fan_out", "megatron_core", "qalora_group_size"),
}
# The others take their starting values out of the model's weights, so the adapter fits only what is left of those.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "mica", "nora", "orthogonal")


class AdapterConfig(Struct):
    """The settings that tgd follows, with PEFT's defaults."""

    peft_type: str
    task_type: str | None = None
    r: Rank = 8
    lora_alpha: float = 8
    lora_dropout: Annotated[float, Meta(ge=0, le=1)] = 0.0
    use_rslora: bool | None = None
    rank_pattern: dict[str, Rank] | None = None
    alpha_pattern: dict[str, float] | None = None
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[str] | str | None = None
    init_lora_weights: bool | str | None = True
    bias: Literal["none", "all", "lora_only"] = "none"
    modules_to_save: list[str] | None = None

    @staticmethod
    def read(settings: Mapping[str, Any], adapter: str) -> AdapterConfig:
        def refusal(key: str, reason: str) -> FormatError:
            return FormatError(f"{CONFIG} of {adapter} sets {key} to {settings.get(key)!r:.80}, {reason}")

        if settings.get("peft_type") != "LORA":
            raise refusal("peft_type", "and tgd takes only 'LORA'")
        known = {*AdapterConfig.__struct_fields__, *_WITHOUT_EFFECT}
        if unknown := [key for key, value in settings.items() if value and key not in known]:
            raise refusal(unknown[0], "which tgd cannot follow. PEFT's merge_and_unload may make a plain model of it")
        try:
            config = msgspec.convert(settings, AdapterConfig)
        except msgspec.ValidationError as error:
            raise FormatError(f"{CONFIG} of {adapter} is not usable: {error}") from None
        if config.task_type not in (None, "CAUSAL_LM"):
            raise refusal("task_type", "and tgd's models are 'CAUSAL_LM'")
        if config.init_lora_weights not in _PLAIN_STARTS:
            raise refusal(
                "init_lora_weights",
                "which changes the model's own weights. In PEFT, save it with path_initial_model_for_weight_conversion",
            )
        if isinstance(config.target_modules, str) and config.layers_to_transform is not None:
            raise refusal("layers_to_transform", "which needs target_modules to be a list")
        if not all(map(math.isfinite, (config.lora_alpha, *(config.alpha_pattern or {}).values()))):
            raise FormatError(f"{CONFIG} of {adapter} has a lora_alpha or an alpha_pattern that is not finite")
        return config

    def is_target(self, module: str) -> bool:
        """Whether the linear layer of this full name has an adapter. It can raise `re.error`."""
        targets = self.target_modules
        if is_named(module, self.exclude_modules or []) or self.is_replaced(module):
            return False
        if targets is None:  # PEFT writes out its default, so only a file that was made otherwise has this
            return is_named(module, ["q_proj", "v_proj", "c_attn"])
        if isinstance(targets, str):
            return module != "lm_head" if targets.lower() == ALL_LINEAR else is_named(module, targets)
        return module in targets or (is_named(module, targets) and self._is_in_layers(module))

    def is_replaced(self, module: str) -> bool:
        """Whether the adapter has a whole copy of this module, or of one that it is a part of."""
        return any(f".{name}." in f".{module}." for name in self.modules_to_save or ())

    def rank_and_alpha(self, module: str) -> tuple[int, float]:
        """The adapter's output is scaled by this alpha divided by this rank."""
        rank = _by_pattern(module, self.rank_pattern, self.r)
        alpha = _by_pattern(module, self.alpha_pattern, self.lora_alpha)
        return rank, alpha * math.sqrt(rank) if self.use_rslora else alpha

    def _is_in_layers(self, module: str) -> bool:
        if (layers := self.layers_to_transform) in (None, []):
            return True
        lists = [self.layers_pattern] if isinstance(self.layers_pattern, str) else self.layers_pattern
        found = (re.search(rf"(^|\.)({name or '[^.]+'})\.(?P<layer>\d+)\.", module) for name in lists or [""])
        match = next(filter(None, found), None)
        return bool(match and int(match["layer"]) in (layers if isinstance(layers, list) else [layers]))


def is_named(module: str, names: Iterable[str] | str) -> bool:
    """A list holds the last parts of names, such as `q_proj`. A string is a regular expression for a whole name."""
    if isinstance(names, str):
        return bool(re.fullmatch(names, module))
    return f".{module}".endswith(tuple(f".{name}" for name in names))


def _by_pattern(module: str, values: Mapping[str, T] | None, default: T) -> T:
    """Each key is a regular expression for the last parts of a name, and the first that fits counts."""
    fitting = (value for key, value in (values or {}).items() if re.search(rf"(^|\.)({key})$", module))
    return next(fitting, default)
