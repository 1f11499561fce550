"""Layers, optimizers and state dicts. A model is any object that holds tensors, and is called."""

from tgd.nn import optim, state
from tgd.nn.checkpoint import load_checkpoint, save_checkpoint
from tgd.nn.layers import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, Dropout, Embedding, Linear
from tgd.nn.norms import BatchNorm, BatchNorm2d, BatchNorm3d, GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from tgd.nn.optim import clip_grad_norm_
from tgd.nn.pipeline import Pipeline
from tgd.nn.replicas import replicate

__all__ = [
    "BatchNorm",
    "BatchNorm2d",
    "BatchNorm3d",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "Dropout",
    "Embedding",
    "GroupNorm",
    "InstanceNorm",
    "LayerNorm",
    "Linear",
    "Pipeline",
    "RMSNorm",
    "clip_grad_norm_",
    "load_checkpoint",
    "optim",
    "replicate",
    "save_checkpoint",
    "state",
]
