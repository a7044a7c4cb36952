"""Prints the loop IR as Triton."""
