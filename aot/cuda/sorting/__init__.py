"""Sorts of integer keys: a bitonic network in each tile, then merges of runs."""
