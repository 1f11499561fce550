"""Classifies images with microsoft/resnet-50: `python examples/resnet.py PICTURE ...`.

Needs `pip install pillow`. It runs on $TGD_HOSTS if that is set, and else on this machine.
"""

import json
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image

import tgd
from tgd import Tensor

MODEL, SIDE, MARGIN = "microsoft/resnet-50", 224, 16
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])

Weights = dict[str, Tensor]


class ConvNorm:
    """A convolution and the batch norm after it, which at inference only scales the filters and adds a bias."""

    def __init__(self, weights: Weights, name: str, stride: int = 1) -> None:
        self.filters, self.stride = weights[f"{name}.convolution.weight"], stride
        self.gain, self.bias, self.mean, self.variance = (
            weights[f"{name}.normalization.{part}"] for part in ("weight", "bias", "running_mean", "running_var")
        )

    def __call__(self, x: Tensor) -> Tensor:
        scale = self.gain * (self.variance + 1e-5).rsqrt()
        filters, bias = self.filters * scale.reshape(-1, 1, 1, 1), self.bias - self.mean * scale
        return x.conv2d(filters, bias, stride=self.stride, padding=filters.shape[-1] // 2)


class Bottleneck:
    def __init__(self, weights: Weights, name: str, stride: int, is_first: bool) -> None:
        self.narrow = ConvNorm(weights, f"{name}.layer.0")
        self.mix = ConvNorm(weights, f"{name}.layer.1", stride)
        self.widen = ConvNorm(weights, f"{name}.layer.2")
        self.shortcut = ConvNorm(weights, f"{name}.shortcut", stride) if is_first else None

    def __call__(self, x: Tensor) -> Tensor:
        return (self.widen(self.mix(self.narrow(x).relu()).relu()) + (self.shortcut(x) if self.shortcut else x)).relu()


class ResNet50:
    def __init__(self, device: tgd.Device | None = None) -> None:
        weights = tgd.load(hf_hub_download(MODEL, "model.safetensors"), device)
        self.stem = ConvNorm(weights, "resnet.embedder.embedder", stride=2)
        self.blocks = [
            Bottleneck(weights, f"resnet.encoder.stages.{stage}.layers.{n}", 2 if stage and not n else 1, not n)
            for stage, depth in enumerate((3, 4, 6, 3))
            for n in range(depth)
        ]
        self.weight, self.bias = weights["classifier.1.weight"], weights["classifier.1.bias"]

    def __call__(self, images: Tensor) -> Tensor:
        """The logits of ImageNet's 1,000 classes, for images of (batch, 3, height, width)."""
        x = self.stem(images).relu().max_pool2d(3, stride=2, padding=1)
        return x.sequential(self.blocks).mean((2, 3)).linear(self.weight.T, self.bias)


def preprocess(image: Image.Image) -> np.ndarray:
    """The middle of the image, as (3, 224, 224) with the statistics that the model was trained on."""
    width, height = (size * (SIDE + 2 * MARGIN) // min(image.size) for size in image.size)
    pixels = np.asarray(image.convert("RGB").resize((width, height), Image.Resampling.BICUBIC))
    top, left = (height - SIDE) // 2, (width - SIDE) // 2
    return ((pixels[top : top + SIDE, left : left + SIDE] / np.float32(255) - MEAN) / DEVIATION).transpose(2, 0, 1)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    labels = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_bytes())["id2label"]
    model = ResNet50()
    classify = tgd.jit(lambda images: model(images).softmax(), precompute=True)  # folds and packs the weights once
    for path in sys.argv[1:]:
        [chances] = classify(Tensor(preprocess(Image.open(path))[None])).numpy()
        print(path)
        for label in np.argsort(-chances)[:3]:
            print(f"  {chances[label]:6.1%}  {labels[str(label)]}")
