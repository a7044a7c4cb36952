"""Rules for the layers of neural networks, and their gradients."""
