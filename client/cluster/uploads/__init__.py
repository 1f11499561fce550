"""Loads tensors from files onto devices: all hosts at once, and only what a host cannot get for itself."""

from tgd.client.cluster.uploads.parts import OnSent, Upload
from tgd.client.cluster.uploads.sending import send_all

__all__ = ["OnSent", "Upload", "send_all"]
