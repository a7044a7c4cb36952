"""The CPU back end: a plan becomes C++ for one tier."""
