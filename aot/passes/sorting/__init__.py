"""From rankings of any values to ordinary kernels, and sorts of integer keys between them."""
