"""Devices, tensors and the commands that run programs on them."""
