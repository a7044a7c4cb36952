"""Matrix products, convolutions and attention, on tensor cores."""
