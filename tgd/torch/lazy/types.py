"""PyTorch's element types and devices, and tgd's."""

from __future__ import annotations

import functools

import torch

from tgd.client.cluster import Cluster, Device
from tgd.runtime import dtypes
from tgd.runtime.dtypes import DType

NAME = "tgd"
_OURS = {getattr(torch, name): dtype for name, dtype in dtypes.BY_NAME.items()}
_THEIRS = {ours: theirs for theirs, ours in _OURS.items()}


class Unsupported(NotImplementedError):
    """tgd lacks an operation, or lacks it for these arguments."""


def tgd_type(dtype: torch.dtype) -> DType:
    if (found := _OURS.get(dtype)) is None:
        raise Unsupported(f"tensors of {dtype}")
    return found


def torch_type(dtype: DType) -> torch.dtype:
    return _THEIRS[dtype]


def tgd_device(device: torch.device, cluster: Cluster) -> Device:
    if (index := device.index or 0) >= len(cluster.devices):
        raise ValueError(f"there is no {device}: {cluster} has {len(cluster.devices)}, numbered from 0")
    return cluster.devices[index]


def torch_device(device: Device) -> torch.device:
    return _numbered(device._cluster.devices.index(device))


@functools.cache
def _numbered(index: int) -> torch.device:
    return torch.device(NAME, index)
