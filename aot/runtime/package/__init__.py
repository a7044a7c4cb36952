"""Files that are copied into each built package, beside its generated ones."""
