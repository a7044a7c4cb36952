"""Sizes that depend on data. They are traced as symbols, and then padded to their bounds."""
