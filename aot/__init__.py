"""aotwheel compiles plain PyTorch functions into a wheel of CPU and GPU kernels."""
