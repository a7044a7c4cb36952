"""Rules for ops that combine or order the elements along a dimension."""
