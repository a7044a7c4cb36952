"""The intermediate representation: index algebra, values, tensors and kernels."""
