"""Fusion: a program's tensors become kernels and the buffers between them."""
