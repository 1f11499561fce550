"""Chooses devices and a split for a model, by measured speed, memory and links."""
