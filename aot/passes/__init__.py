"""Rewrites of programs and kernels that fusion and both back ends draw on."""
