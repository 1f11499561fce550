"""A Llama whose weights are drawn on its device. They cost what trained ones do, and need no file."""

import tgd
from tgd import Tensor
from tgd.models.families import read_family
from tgd.models.formats import BLOCK, FORMATS
from tgd.nn.state import get_parameters, repack

_KEYS = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
LLAMA_8B = dict(zip(_KEYS, (128_256, 4096, 14_336, 32, 32)), num_key_value_heads=8, max_position_embeddings=8192)


def matrices(settings: dict[str, int]) -> dict[str, tuple[int, int]]:
    vocabulary, width, inner, layers, heads = (settings[key] for key in _KEYS)
    keys = width // heads * settings["num_key_value_heads"]
    block = {f"self_attn.{x}_proj": (keys if x in "kv" else width, width) for x in "qkvo"}
    block |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
    shapes = {f"layers.{layer}.{name}": shape for layer in range(layers) for name, shape in block.items()}
    return shapes | dict.fromkeys(("embed_tokens", "lm_head"), (vocabulary, width))


def random_llama(
    device: tgd.Device, settings: dict[str, int], format: str = "bf16", is_drawn: bool = True
) -> tgd.models.Decoder:
    """Unless it `is_drawn`, its weights are whatever their memory held, which does for looking at kernels."""

    def weights(shape: tuple[int, ...], low: float, high: float, dtype: object) -> Tensor:
        if not is_drawn:
            return Tensor.empty(shape, dtype=dtype, device=device)
        return Tensor.uniform(shape, low=low, high=high, device=device).cast(dtype)

    tensors = {}
    for name, (rows, columns) in matrices(settings).items():
        tensors[f"{name}.weight"] = weights((rows, columns), -0.03, 0.03, "bfloat16")
        if format in FORMATS:
            dtype, count = FORMATS[format]
            tensors[f"{name}.weight.codes"] = weights((rows, columns // BLOCK, count), dtype.min, dtype.max, dtype)
            tensors[f"{name}.weight.scales"] = weights((rows, columns // BLOCK, 1), -0.004, 0.004, "float16")
    layers = settings["num_hidden_layers"]
    for name in ("norm", *(f"layers.{n}.{x}_layernorm" for n in range(layers) for x in ("input", "post_attention"))):
        tensors[f"{name}.weight"] = weights((settings["hidden_size"],), 0.9, 1.1, "bfloat16")
    model = read_family(settings | {"model_type": "llama"}, "a random Llama").build(tensors, device, [device] * layers)
    for weight in get_parameters(model):
        weight.realize()
    repack(model)
    return model
