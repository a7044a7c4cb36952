"""Rules for ops that move elements and compute nothing."""
