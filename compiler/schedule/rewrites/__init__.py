"""Rewrites of a graph of tensors that come before fusion. `schedule/prepare.py` has their order."""
