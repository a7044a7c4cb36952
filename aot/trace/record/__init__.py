"""Records the ATen ops that a function runs on stand-in tensors, each as the IR of its rule."""
