"""From a PyTorch function to programs in the IR."""
