"""Reductions over sliding windows, in time that does not grow with the window."""
